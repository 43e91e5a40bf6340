"""Repeats on new images the rotation and resizing that packing applied to the training images.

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
from forebay.data.codecs.tiled_pictures import TiledImageCodec
from forebay.data.dataset import Dataset, as_dataset
from forebay.data.spec import Role
from forebay.errors import UsageError
from forebay.loader.loader import Loader
from forebay.loader.view import view_of
from forebay.media import images

_IMAGE_CODECS = ImageCodec, TiledImageCodec, UnpackedImageCodec


def decoding_of(data: Dataset | None) -> dict[str, Any]:
    """Return the packing options for `model.json`. Data without images has none."""
    if data is None:
        return {}
    stores = getattr(data._store, "holders", [data._store])
    sizes = {tuple(s.manifest.source.resize) if hasattr(s, "manifest") else () for s in stores}
    pictures = [field for field in data._store.spec.fields if field.role is Role.IMAGE]
    options: dict[str, Any] = {}
    if pictures:
        options["exif_rotate"] = any(field.exif_rotate for field in pictures)
    if len(sizes) == 1 and (size := sizes.pop()):
        options["resize"] = list(size)
    return options


def decoding_of_loaders(train_loader: Any, eval_loader: Any) -> dict[str, Any]:
    """Return the training options, without `resize` if the evaluation data has another size."""
    trained, evaluated = (decoding_of(dataset_of(one)) for one in (train_loader, eval_loader))
    if eval_loader is not None and evaluated.get("resize") != trained.get("resize"):
        trained.pop("resize", None)
    return trained


def dataset_of(loader: Any) -> Dataset | None:
    return as_dataset(getattr(loader, "dataset", None))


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
        if not isinstance(codec, _IMAGE_CODECS):
            return codec.value(row, record)
        file = record if isinstance(codec, UnpackedImageCodec) else codec.member(row, record)
        if self._resize:
            file = images.as_array(prepare_image(bytes(file), self._resize, self._rotate).data)
        elif isinstance(codec, UnpackedImageCodec):
            return images.decode_source(file, self._rotate)
        return images.decode(file, self._rotate)


def as_trained(data: Dataset, card: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `Loader` arguments that decode `data` as the run's training pack was decoded."""
    packed = decoding_of(data)
    wanted = {name: card[name] for name in ("exif_rotate", "resize") if name in card}
    if not data._store.is_packed:
        # A run that records no orientation was trained on pixels as they are stored.
        wanted.setdefault("exif_rotate", False)
    lacking = {name: value for name, value in wanted.items() if packed.get(name) != value}
    codecs = [codec for codec in data._store.codecs if codec.field.role.has_pixels]
    if not (lacking and codecs):
        return {"data": data}
    sides = wanted.get("resize", [None])
    resize = sides[0] if len(sides) == 1 else tuple(sides)
    # An image that packing has resized has lost its EXIF orientation.
    are_images = all(isinstance(codec, _IMAGE_CODECS) for codec in codecs)
    if not are_images or ("exif_rotate" in lacking and "resize" in packed):
        options = wanted | ({"resize": resize} if resize else {})
        raise UsageError(
            f"The run was trained on data packed with "
            f"{' and '.join(f'{name}={value}' for name, value in options.items())}, and "
            f"{data._store.path} was not.\nPack it in the same way."
        )
    rotate = wanted.get("exif_rotate", packed.get("exif_rotate", False))
    samples = AsPacked(data, rotate, resize if "resize" in lacking else None)
    return {"data": samples, "workers": cpu_share()}


def loader_as_trained(
    loader: Any, card: Mapping[str, Any]
) -> contextlib.AbstractContextManager[Any]:
    """Return the loader, or a copy of it that decodes images as in training."""
    data = dataset_of(loader) if isinstance(loader, Loader | DataLoader) else None
    if data is None or (samples := as_trained(data, card)["data"]) is data:
        return contextlib.nullcontext(loader)
    if view := view_of(loader):  # Only forebay's own datasets are shuffled in blocks.
        return view.copy(data=samples, shuffle=bool(view.arguments["shuffle"]))
    changed = copy.copy(loader)
    vars(changed).update(dataset=samples, _iterator=None)
    return contextlib.nullcontext(changed)
