"""Pack WebDataset tars. Members that are not fields stay in the record for `forebay unpack`."""

import copy
import dataclasses
import itertools
from collections.abc import Iterable
from typing import Self

import numpy as np

from forebay._system.arrays import Array
from forebay._system.remote import Location
from forebay._system.terminal import count, some, tell, warn
from forebay.data import labels, split_names
from forebay.data.codecs.catalogue import add_picture
from forebay.data.codecs.image import ImageCodec
from forebay.data.codecs.record import Record, check_size
from forebay.data.sources.in_place import in_tars, source_bytes
from forebay.data.sources.listing import Listing
from forebay.data.sources.options import Options
from forebay.data.sources.webdataset.samples import Chosen, TarMember, TarSamples, fields_for
from forebay.data.stores.image_files import image_spec
from forebay.data.suffixes import IMAGE_SUFFIXES, suffix_of
from forebay.errors import DataError
from forebay.media.images import BadMediaError


class WebDataset:
    """WebDataset tars as pairs: a sample's image is `x`, and its `.cls` member is `y`."""

    kind = "webdataset"

    def __init__(self, paths: Iterable[Location], options: Options) -> None:
        options.allow("WebDataset tars", "resize", "labels", "classes", "exif_rotate")
        self._options, self.spec = options, image_spec(options.upright)
        self._samples = samples = TarSamples(paths := list(paths), _choose)
        _tell_of_others(paths, samples)
        keys, lacking = samples.keys(), samples.labels.count(None)
        self._lost_label = np.zeros(len(keys), bool)
        if options.labels is None and 0 < lacking < len(keys):
            self._lost_label = _lost_labels(keys, samples.labels)
        names = samples.take_labels()
        if options.labels is not None:
            names = labels.look_up(keys, options.labels, options.classes)
        elif lacking == len(keys) and (folders := samples.folders_in_one_tar()):
            raise DataError(
                f"{some(paths)} has no .cls members, and its folders {some(folders)} may be "
                "classes.\nIf they are, unpack the tars into one folder and pack that. If not, "
                f"pass labels= or {samples.fields_for_all()}."
            )
        elif lacking := lacking - int(self._lost_label.sum()):
            warn(f"With no .cls member, {count(lacking, 'sample')} got the label -1.")
        numbered = labels.number(names, options.classes)
        listing = Listing(keys, samples.sizes, samples.stamps, *numbered)
        self.listing = in_tars(listing, self.spec.fields, options, paths, samples.places)

    def only(self, samples: Array) -> Self:
        part = copy.copy(self)
        part._samples, part.listing = self._samples.only(samples), self.listing.only(samples)
        part._options = dataclasses.replace(self._options, labels=None)
        part._lost_label = self._lost_label[samples]
        return part

    def describe_sample(self, index: int) -> str:
        return self._samples.describe_sample(index)

    def build(self, index: int, record: Record) -> None:
        check_size(self.listing.sizes[index])
        first_suffix = suffix_of(self._samples.names[index])
        for suffix, path, offset, size in self._samples.members(index):
            data = source_bytes(path, offset, size, in_place=self.listing.in_place)
            if record.length:
                record.add(suffix, data)
            elif first_suffix not in IMAGE_SUFFIXES:
                raise BadMediaError("has no image beside it")
            else:
                field = self.spec.fields[0]
                image = ImageCodec.prepare(field, data, self._options.resize)
                add_picture(record, field, first_suffix, image)
        if self._lost_label[index]:
            raise BadMediaError("has no .cls member, though other samples have one")


def _lost_labels(keys: Iterable[str], given: Iterable[labels.Label | None]) -> Array:
    """Mark the samples that lack a label in a split that has labels. A test split may have none."""
    folders = [key.rpartition("/")[0] for key in keys]
    splits = split_names.of_nested_folders(set(folders))
    lacks = np.array([label is None for label in given])
    labelled = {splits[folder] for folder in itertools.compress(folders, ~lacks)}
    return np.array(lacks & np.array([splits[folder] in labelled for folder in folders]))


def _choose(path: Location, group: list[TarMember]) -> Chosen:
    """All members, with the image first."""
    pictures = [member for member in group if suffix_of(member.name) in IMAGE_SUFFIXES]
    if len(pictures) > 1:
        plain = [member for member in pictures if "." not in member.suffix]
        if len(plain) != 1:
            raise DataError(
                f"In {path}, {some([member.name for member in pictures])} make one sample, as they "
                "agree up to the first dot, and it is not clear which is its image.\n"
                f"Pass {fields_for([member.suffix.lower() for member in group])}, or unpack the "
                "tar and pack the folder."
            )
        pictures = plain
    members = pictures + [member for member in group if member not in pictures]
    label = next((member for member in group if suffix_of(member.name) == "cls"), None)
    return Chosen(members[0].name, members, label)


def _tell_of_others(paths: list[Location], samples: TarSamples) -> None:
    pictures = {e for e in samples.endings if e.rpartition(".")[2] in IMAGE_SUFFIXES}
    if not pictures:
        raise DataError(
            f"{some(paths)} has no images. The members: {samples.endings_found()}.\n"
            f"Say which to pack, as in {samples.fields_for_all()}."
        )
    loaded = {"cls", *(pictures & IMAGE_SUFFIXES or pictures)}
    others = [f".{e}" for e in samples.endings if e not in loaded and not e.endswith(".cls")]
    if others:
        tell(
            f"The {some(others)} members are kept in the pack, and are not loaded. To load them, "
            f"pass {samples.fields_for_all()}."
        )
