"""What packing did to a run's training images, and the same for the images that it is given later.

`exif_rotate=` turns photos upright and `resize=` shrinks or stretches them. A folder, or a pack
that was made without those options, would otherwise show the model other pixels than it learnt on.
"""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader

from forebay._system.limits import cpu_share
from forebay.data.codecs.image import ImageCodec, UnpackedImageCodec
from forebay.data.codecs.preparing import prepare_image
from forebay.data.dataset import Dataset, as_own
from forebay.errors import UsageError
from forebay.loader.loader import Loader
from forebay.loader.view import view_of
from forebay.media import images


def decoding_of(data: Dataset | None) -> dict[str, Any]:
    """The entries for `model.json`. There are none for images that were packed as they are."""
    if data is None:
        return {}
    stores = getattr(data._store, "holders", [data._store])
    sizes = {tuple(s.manifest.source.resize) if hasattr(s, "manifest") else () for s in stores}
    found = {
        "exif_rotate": any(field.exif_rotate for field in data._store.spec.fields),
        "resize": list(sizes.pop()) if len(sizes) == 1 else [],
    }
    return {name: value for name, value in found.items() if value}


def decoding_of_loaders(train_loader: Any, eval_loader: Any) -> dict[str, Any]:
    """A caller who evaluates on images that were not resized alike does not rely on that size."""
    trained, evaluated = (decoding_of(own_data(each)) for each in (train_loader, eval_loader))
    if eval_loader is not None and evaluated.get("resize") != trained.get("resize"):
        trained.pop("resize", None)
    return trained


def own_data(loader: Any) -> Dataset | None:
    return as_own(getattr(loader, "dataset", None))


class AsPacked:
    """A dataset's samples, with each image as the training pack would have stored it."""

    def __init__(self, data: Dataset, rotate: bool, resize: images.Resize) -> None:
        self._data, self._rotate, self._resize = data, rotate, resize
        self.classes, self.key = data.classes, data.key

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, index: int) -> Any:
        store, row = self._data._store, self._data._row(index)
        try:
            record = store.read(row)
            return store.spec.sample([self._value(codec, row, record) for codec in store.codecs])
        except images.BadMediaError as problem:
            raise store.bad(row, problem) from None

    def _value(self, codec: Any, row: int, record: Any) -> Any:
        if not _is_image(codec):
            return codec.value(row, record)
        file = codec.member(row, record) if isinstance(codec, ImageCodec) else record
        if self._resize:
            file = images.as_array(prepare_image(bytes(file), self._resize, self._rotate).data)
        return images.decode(file, self._rotate)


def _is_image(codec: Any) -> bool:
    return isinstance(codec, ImageCodec | UnpackedImageCodec)


def as_trained(data: Dataset, card: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a `Loader` that gives these samples as the run's training pack would."""
    own = decoding_of(data)
    wanted = {name: card[name] for name in ("exif_rotate", "resize") if card.get(name)}
    lacking = {name: value for name, value in wanted.items() if own.get(name) != value}
    pictures = [codec for codec in data._store.codecs if codec.field.role.has_pixels]
    if not (lacking and pictures):
        return {"data": data}
    sides = wanted.get("resize", [None])
    resize = sides[0] if len(sides) == 1 else tuple(sides)
    # An image that packing has resized has lost its EXIF orientation.
    if not all(map(_is_image, pictures)) or ("exif_rotate" in lacking and "resize" in own):
        options = wanted | ({"resize": resize} if resize else {})
        raise UsageError(
            f"The run was trained on data packed with "
            f"{' and '.join(f'{name}={value}' for name, value in options.items())}, and "
            f"{data._store.path} was not.\nPack it in the same way."
        )
    rotate = "exif_rotate" in wanted or "exif_rotate" in own
    samples = AsPacked(data, rotate, resize if "resize" in lacking else None)
    return {"data": samples, "workers": cpu_share()}


def loader_as_trained(
    loader: Any, card: Mapping[str, Any]
) -> contextlib.AbstractContextManager[Any]:
    """The caller's loader, or one like it if its images are not yet as training's were."""
    data = own_data(loader) if isinstance(loader, Loader | DataLoader) else None
    if data is None or (samples := as_trained(data, card)["data"]) is data:
        return contextlib.nullcontext(loader)
    if view := view_of(loader):  # Only forebay's own datasets are shuffled in blocks.
        return view.copy(data=samples, shuffle=bool(view.arguments["shuffle"]))
    changed = copy.copy(loader)
    vars(changed).update(dataset=samples, _iterator=None)
    return contextlib.nullcontext(changed)
