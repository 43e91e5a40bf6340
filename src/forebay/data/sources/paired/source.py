"""A folder of images and a folder of masks, as `masks=` gives them."""

import os
from typing import Any

import numpy as np
import xxhash

from forebay._system.terminal import count, some
from forebay.data import marks, split_names
from forebay.data.codecs.image import ImageCodec
from forebay.data.codecs.mask import MaskCodec
from forebay.data.files.refusal import not_in_place
from forebay.data.labels import UNLABELLED
from forebay.data.sources import raster_values
from forebay.data.sources.fields import FieldSource, InFile
from forebay.data.sources.in_place import in_folders
from forebay.data.sources.listing import Listing, Source
from forebay.data.sources.options import Options
from forebay.data.sources.paired.masks import MaskCheck
from forebay.data.sources.paired.names import (
    PATTERN_HINT,
    Picture,
    Pictures,
    kept_apart,
    list_pictures,
    pair_up,
)
from forebay.data.spec import Spec
from forebay.data.strings import Strings
from forebay.errors import DataError, UsageError
from forebay.media.images import BadMediaError

_ABSENT = Picture("", "", 0, 0)
_PALETTES_SAMPLED = 16


def from_masks(source: Any, options: Options, storage: Any) -> Source | None:
    if options.masks is None:
        return None
    options.allow("A folder of images with masks", "masks", "split", "resize", "exif_rotate")
    if not all(isinstance(path, str | os.PathLike) for path in (source, options.masks)):
        raise UsageError("masks is the path of a folder, and goes with a folder of images.")
    sides = (list_pictures(path, storage, options.scratch) for path in (source, options.masks))
    return PairedMasks(*kept_apart(*sides), options)


class PairedMasks(FieldSource):
    """A source with a sample for each image. A file with no partner is a bad sample."""

    def __init__(self, photos: Pictures, masks: Pictures, options: Options) -> None:
        self._photos, self._masks = photos.root, masks.root
        self._pairs = pairs = _chosen_pairs(photos, masks, options.split)
        self._check_partners(options.skips)
        keys = Strings.of([photo.key or mask.key for photo, mask in pairs])
        has_photo = np.array([photo is not _ABSENT for photo, _ in pairs])
        raster = raster_values.field_of_folder("image", photos.root, keys.where(has_photo))
        if raster and options.in_place:
            raise not_in_place(f"The TIFFs in {photos.root} are rasters, which become tiles")
        fields = raster or ImageCodec.new_field("image"), MaskCodec.new_field("mask")
        stamps = (xxhash.xxh3_64_intdigest(ascii(pair).encode()) >> 1 for pair in pairs)
        listing = Listing(
            keys,
            np.array([photo.size + mask.size for photo, mask in pairs], np.int64),
            np.fromiter(stamps, np.int64, len(pairs)),
            np.full(len(pairs), UNLABELLED),
            [],
        )
        names_in = [
            (masks.root, lambda at: [pairs[at][1].key]),
            (photos.root, lambda at: [pairs[at][0].key]),
        ]
        listing = in_folders(listing, fields, options, names_in)
        super().__init__(Spec(fields, named=True), listing, options)
        spread = pairs[:: len(pairs) // _PALETTES_SAMPLED + 1]
        self._complete = MaskCheck.of([masks.root / m.key for _, m in spread if m is not _ABSENT])

    def _check_partners(self, skips: bool) -> None:
        """Name the files that have no partner now, and not after hours of packing."""
        photos = [photo.key for photo, mask in self._pairs if mask is _ABSENT]
        masks = [mask.key for photo, mask in self._pairs if photo is _ABSENT]
        has_pairs = len(photos) + len(masks) < len(self._pairs)
        if has_pairs and (skips or not (photos or masks)):
            return
        sides = (self._photos, photos, "image", "mask"), (self._masks, masks, "mask", "image")
        problems = [
            f"{root} has {count(len(keys), noun)} with no {partner}: {some(keys)}."
            for root, keys, noun, partner in sides
            if keys
        ]
        remedy = f"Check both folders. If the names differ, give {PATTERN_HINT}."
        if has_pairs:
            remedy = 'Add what is missing, or pass on_error="skip" to leave these files out.'
            remedy += f" To take only some of the masks, give {PATTERN_HINT}." * bool(masks)
        raise DataError("\n".join([*problems, remedy]))

    def describe_sample(self, index: int) -> str:
        photo, mask = self._pairs[index]
        if photo is _ABSENT:
            return str(self._masks / mask.key)
        partner = "" if mask is _ABSENT else f" (with {self._masks / mask.key})"
        return f"{self._photos / photo.key}{partner}"

    def values(self, index: int) -> list[Any]:
        photo, mask = self._pairs[index]
        if mask is _ABSENT:
            raise BadMediaError(f"has no mask in {self._masks}")
        if photo is _ABSENT:
            raise BadMediaError(f"is a mask that has no image in {self._photos}")
        path, is_raster = self._photos / photo.key, self.spec.fields[0].is_raster
        image = raster_values.in_file(path.absolute()) if is_raster else InFile(marks.Image, path)
        return [image, InFile(marks.Mask, self._masks / mask.key)]


def _splits_of(side: Pictures) -> dict[str, str]:
    """The split of each folder that has files, or "" for a folder that is in none."""
    folders = {file.folder for file in side.files}
    splits = split_names.of_nested_folders(folders)
    if any(splits.values()):
        return splits
    tops = {folder.partition("/")[0] for folder in folders}
    root = side.root.absolute()
    names = [*(tops if len(tops) == 1 else ()), root.name, root.parent.name]
    lone = (split for name in names for split in split_names.of_folders([name], lone=True).values())
    return dict.fromkeys(folders, next(lone, ""))


def _chosen_pairs(
    photos: Pictures, masks: Pictures, split: str | None
) -> list[tuple[Picture, Picture]]:
    """The split's images with their masks, and then its masks that no image claims."""
    photo_splits, mask_splits = _splits_of(photos), _splits_of(masks)
    kept = split_names.choose(photo_splits.values(), split, photos.root)
    wanted = set(map(split_names.usual_spelling, kept))
    present = set(map(split_names.usual_spelling, mask_splits.values()))
    # The samples of two splits are often numbered alike, and would pair by chance.
    if wanted.isdisjoint(present) and wanted | present <= {"train", "val", "test"}:
        raise DataError(
            f"The images in {photos.root} are of the split {some(sorted(wanted))}, and the masks "
            f"in {masks.root} of {some(sorted(present))}.\nGive the masks of the same split."
        )
    if (wanted & present) - {""}:
        masks = masks.where(
            lambda mask: split_names.usual_spelling(mask_splits[mask.folder]) in {*wanted, ""}
        )
        photos = photos.where(lambda photo: photo_splits[photo.folder] in kept)
    pairs = pair_up(photos, masks)
    claimed = set(pairs.values())
    return [
        *((it, pairs.get(it, _ABSENT)) for it in photos.files if photo_splits[it.folder] in kept),
        *((_ABSENT, mask) for mask in masks.files if mask not in claimed),
    ]
