"""Compile the transform for the kind of data, and pick the recipe that loads it fastest."""

from typing import Any

from forebay.data.spec import Role
from forebay.data.stores.protocol import Store
from forebay.data.stores.rows import RowPack
from forebay.loader.clip_recipe import ClipRecipe
from forebay.loader.foreign_recipe import ForeignRecipe
from forebay.loader.image_recipe import ImageRecipe
from forebay.loader.output import Output
from forebay.loader.row_recipe import RowRecipe
from forebay.loader.store_recipe import StoreRecipe
from forebay.loader.views_recipe import ClipViews, ImageViews
from forebay.transforms._plan import Plans
from forebay.transforms._segment import Video


def choose_recipe(
    dataset: Any, store: Store | None, transform: Any, output: Output | None
) -> StoreRecipe | ForeignRecipe:
    if store is None:
        return ForeignRecipe(dataset, Plans(transform, decodes=False))
    if store.spec.is_labelled_image:
        plans = Plans(transform, decodes=True)
        if plans.has_views:
            return ImageViews(store, plans)
        if output and output.streams and (scaling := plans.each[0].leave_scaling()) is not None:
            output.normalise_on_device(scaling)
        return ImageRecipe(store, plans)
    if (field := store.spec.fields[0]).timed:
        plans = Plans(transform, decodes=True, video=Video(field.shape[0], field.role is Role.FLOW))
        return ClipViews(store, plans) if plans.has_views else ClipRecipe(store, plans)
    plans = Plans(transform, decodes=False)
    is_plain = not (plans.has_views or plans.each[0].rest)
    return (
        RowRecipe(store, plans)
        if isinstance(store, RowPack) and is_plain
        else StoreRecipe(store, plans)
    )
