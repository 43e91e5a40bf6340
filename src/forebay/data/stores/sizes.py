"""The sizes of a store's samples, from its index. `rows` are some of the samples, or `None`."""

import numpy as np

from forebay._system.arrays import Array
from forebay.data.codecs.protocol import PixelCodec
from forebay.data.inference import with_first_raster, with_named_rasters
from forebay.data.spec import Role
from forebay.data.stores.concat import Concat
from forebay.data.stores.protocol import Store
from forebay.data.stores.token_fields import TokenFields, has_tokens
from forebay.errors import UsageError


def picture_codec(store: Store) -> PixelCodec | None:
    """The codec of the sample's image or video, or else of its first field with pixels."""
    paths = store.spec.paths
    fields = with_first_raster(with_named_rasters(dict(zip(paths, store.spec.fields, strict=True))))
    codecs = {p: c for p, c in zip(paths, store.codecs, strict=True) if isinstance(c, PixelCodec)}
    first = min(codecs, key=lambda path: fields[path].role is not Role.IMAGE, default=None)
    return None if first is None else codecs[first]


def picture_sizes(store: Store, rows: Array | slice | None) -> Array:
    """The heights and widths of the samples as they load, as N×2 int64."""
    if (codec := picture_codec(store)) is None:
        raise UsageError(
            f"The samples {store.origin} have no image, video or input_ids whose size the index "
            "knows.\nPack images as fb.Image, and text with tokenizer=."
        )
    if (sizes := codec.sizes(slice(None) if rows is None else rows)) is None:
        raise UsageError(
            f"The sizes of the images {store.origin} are not known, since a folder has no index.\n"
            "Pack the folder with fb.pack."
        )
    return sizes


def sample_sizes(store: Store, rows: Array | None) -> Array:
    """The sizes of pictures if the samples have any, and else their numbers of tokens."""
    if has_tokens(store.spec) and picture_codec(store) is None:
        return TokenFields(store).lengths(rows).astype(np.int64)
    if window := (store.holders[0] if isinstance(store, Concat) else store).window_tokens:
        return np.full(len(store if rows is None else rows), window, np.int64)
    return picture_sizes(store, rows)
