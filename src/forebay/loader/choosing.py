"""Compile the transform for the kind of data, and pick the recipe that loads it fastest."""

from typing import Any

from forebay.data.store import Store
from forebay.loader.clip_recipe import ClipRecipe
from forebay.loader.foreign_recipe import ForeignRecipe
from forebay.loader.image_recipe import ImageRecipe
from forebay.loader.row_recipe import RowRecipe
from forebay.loader.store_recipe import StoreRecipe
from forebay.transforms._plan import Plan
from forebay.transforms._segment import Video


def choose_recipe(dataset: Any, store: Store | None, transform: Any) -> StoreRecipe | ForeignRecipe:
    if store is None:
        return ForeignRecipe(dataset, Plan(transform, decodes=False))
    field = store.fields[0]
    if field.type == "image":
        return ImageRecipe(store, Plan(transform, decodes=True))
    if field.is_video:
        video = Video(field.shape[0], field.type == "flow")
        return ClipRecipe(store, Plan(transform, decodes=True, video=video))
    plan = Plan(transform, decodes=False)
    return RowRecipe(store, plan) if store.rows and not plan.rest else StoreRecipe(store, plan)
