"""WebDataset tars: the members whose names agree up to the first dot make one sample.

The image becomes `x` and the `.cls` member `y`. Every other member is kept in the record, where
WebDataset and `forebay unpack` find it.
"""

import array
import copy
import dataclasses
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Self

import numpy as np
import xxhash

from forebay._system.arrays import Array
from forebay._system.remote import Location
from forebay._system.sizes import MIB, format_size
from forebay._system.terminal import count, some, warn
from forebay.data.codecs.image import ImageCodec
from forebay.data.format.record import CROP_SUFFIX, Record, check_size
from forebay.data.format.strings import Strings, StringsBuilder
from forebay.data.sources import labels
from forebay.data.sources.image_folder import IMAGE_SUFFIXES, image_spec
from forebay.data.sources.label_file import is_one_line, parse_label
from forebay.data.sources.listing import Listing, is_clutter, read_source, suffix_of
from forebay.data.sources.options import Options
from forebay.errors import DataError, ForebayError
from forebay.media import images
from forebay.media.images import BadMediaError

_LONGEST_LABEL = 1024
_COMPRESSED = (b"\x1f\x8b", b"\xfd7zXZ", b"BZh", b"\x28\xb5\x2f\xfd")
# What tarfile raises for a header whose checksum is right and whose numbers are not.
_BAD_HEADER = (tarfile.TarError, ValueError, OverflowError, IndexError, MemoryError, RecursionError)


def split_name(name: str) -> tuple[str, str]:
    """A member's name as its sample's stem, and its own suffix."""
    folder, slash, file = name.rpartition("/")
    stem, _, suffix = file.partition(".")
    return folder + slash + stem, suffix


class WebDataset:
    kind = "webdataset"

    def __init__(self, paths: list[Location], options: Options) -> None:
        options.allow("WebDataset tars", "resize", "labels", "classes", "exif_rotate")
        self._paths, self._options = paths, options
        self.spec = image_spec(options)
        names, suffixes = StringsBuilder(), StringsBuilder()
        # For each sample its tar, first member, size and stamp; for each member, its place.
        samples, members = array.array("q"), array.array("q")
        found: list[labels.Label] = []
        lacking = 0
        for number, path in enumerate(paths):
            stamp = None
            for group, label in _samples(path):
                size, stamp = sum(member.size for member in group), stamp or path.stat().st_mtime_ns
                samples.extend((number, len(members) // 2, size, stamp))
                names.append(group[0].name)
                found.append(labels.UNLABELLED if label is None else label)
                lacking += label is None
                for member in group:
                    members.extend((member.offset_data, member.size))
                    suffixes.append(split_name(member.name)[1])
        if not found:
            raise DataError(f"No samples are in {some(paths)}.")
        self._tars, firsts, sizes, stamps = np.frombuffer(samples, np.int64).reshape(-1, 4).T
        self._members = np.frombuffer(members, np.int64).reshape(-1, 2)
        self._firsts = np.append(firsts, len(self._members))
        self._names, self._suffixes = names.finish(), suffixes.finish()
        keys = self._unique_keys()
        if options.labels is not None:
            found = labels.look_up(keys, options.labels)
        elif lacking:
            warn(f"With no .cls member, {count(lacking, 'sample')} got the label -1.")
        self.listing = Listing(keys, sizes, stamps, *labels.number(found, options.classes))

    def _unique_keys(self) -> Strings:
        """The members' names or, if those repeat from tar to tar, their tars' names and theirs."""
        stems = (split_name(name)[0].encode(errors="replace") for name in self._names)
        hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, stems), np.uint64)
        if len(np.unique(hashes)) == len(hashes):
            return self._names
        paths = [os.path.abspath(str(path)) for path in self._paths]
        root = os.path.commonpath(list(map(os.path.dirname, paths)))
        tars = [Path(os.path.relpath(path, root)).as_posix() for path in paths]
        keys = StringsBuilder()
        for tar, name in zip(self._tars, self._names, strict=True):
            keys.append(f"{tars[tar]}/{name}")
        return keys.finish()

    def only(self, samples: Array) -> Self:
        part, counts = copy.copy(self), np.diff(self._firsts)[samples]
        part._firsts = np.append(0, np.cumsum(counts))
        members = np.repeat(self._firsts[samples] - part._firsts[:-1], counts) + np.arange(
            counts.sum()
        )
        part._members, part._suffixes = self._members[members], self._suffixes.only(members)
        tars, part._tars = np.unique(self._tars[samples], return_inverse=True)
        part._paths = [self._paths[tar].absolute() for tar in tars]
        part._names, part.listing = self._names.only(samples), self.listing.only(samples)
        part._options = dataclasses.replace(self._options, labels=None)
        return part

    def place(self, index: int) -> str:
        return f"{self._names[index]} in {self._paths[self._tars[index]]}"

    def build(self, index: int, record: Record) -> None:
        check_size(self.listing.sizes[index])
        path = self._paths[self._tars[index]]
        for member in range(self._firsts[index], self._firsts[index + 1]):
            suffix = self._suffixes[member]
            data = bytes(read_source(path, *self._members[member].tolist()))
            if record.length:
                record.add(suffix, data)
            elif suffix_of(self._names[index]) not in IMAGE_SUFFIXES:
                raise BadMediaError("has no image beside it")
            else:
                image = images.prepare(data, self._options.resize, self._options.exif_rotate)
                ImageCodec.add_file(
                    record, self.spec.fields[0], suffix_of(self._names[index]), image
                )


def _samples(path: Location) -> Iterator[tuple[list[tarfile.TarInfo], labels.Label | None]]:
    """The members of each sample, its image first, and its label."""
    try:
        with path.open("rb") as file:
            if file.read(8).startswith(_COMPRESSED):
                raise DataError(
                    f"{path} is compressed, and samples are mixed by reading them out of order.\n"
                    "Decompress it to a plain .tar first."
                )
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as tar:
                for group in _groups(path, _members(tar, size)):
                    yield _image_first(path, group), _label(path, tar, group)
                _check_end(path, file, tar.offset, size)
    except ForebayError:
        raise
    except _BAD_HEADER as error:
        fault = error if isinstance(error, tarfile.TarError) else "a header is damaged"
        raise DataError(f"{path} is not a whole tar file: {fault}.\nFetch it again.") from None
    except OSError as error:
        raise DataError(f"Could not read {path}: {error.strerror}.") from None


def _members(tar: tarfile.TarFile, size: int) -> Iterator[tarfile.TarInfo]:
    for member in tar:
        # With a negative size, tarfile would go back to an earlier header for ever.
        if member.size < 0 or tar.offset < member.offset_data:
            raise tarfile.ReadError(f"the header at byte {member.offset:,} is damaged")
        if tar.offset > size:
            raise tarfile.ReadError(f"it breaks off in {member.name}, at byte {size:,}")
        yield member


def _check_end(path: Location, file: IO[bytes], end: int, size: int) -> None:
    """tarfile stops quietly at a header that is missing, damaged or wiped to zeros."""
    file.seek(end)
    if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError(f"the header at byte {end:,} is damaged or missing")
    while rest := file.read(MIB):
        if rest.strip(b"\0"):
            raise DataError(
                f"{path} goes on after the zeros at byte {end:,}, which would end a tar file.\n"
                "If it is damaged, fetch it again. If it is several tars joined by cat, give them "
                "one by one."
            )
    if size - end > tarfile.RECORDSIZE + 2 * tarfile.BLOCKSIZE:
        warn(
            f"{path} ends in {format_size(size - end)} of zeros. If its download did not finish, "
            "samples are missing: fetch it again."
        )


def _groups(path: Location, members: Iterator[tarfile.TarInfo]) -> list[list[tarfile.TarInfo]]:
    groups: dict[str, dict[str, tarfile.TarInfo]] = {}
    for member in members:
        member.name = member.name.removeprefix("./")
        stem, suffix = split_name(member.name)
        clutter = any(is_clutter(part) for part in member.name.split("/") if part != "..")
        if member.isdir() or clutter or suffix in ("", CROP_SUFFIX):
            continue
        if not member.isreg() or member.issparse():
            raise DataError(
                f"{member.name} in {path} is a link or a sparse file.\n"
                "Make the tar again with --dereference --hard-dereference, and without --sparse."
            )
        if groups.setdefault(stem, {}).setdefault(suffix, member) is not member:
            raise DataError(f"{path} holds {member.name} twice.\nGive each sample its own name.")
    return [list(group.values()) for group in groups.values()]


def _image_first(path: Location, group: list[tarfile.TarInfo]) -> list[tarfile.TarInfo]:
    pictures = [member for member in group if suffix_of(member.name) in IMAGE_SUFFIXES]
    if len(pictures) > 1:
        plain = [member for member in pictures if "." not in split_name(member.name)[1]]
        if len(plain) != 1:
            raise DataError(
                f"In {path}, {some([member.name for member in pictures])} make one sample, as they "
                "agree up to the first dot, and it is not clear which is its image.\n"
                "Rename them, or unpack the tar and pack the folder."
            )
        pictures = plain
    return pictures + [member for member in group if member not in pictures]


def _label(
    path: Location, tar: tarfile.TarFile, group: list[tarfile.TarInfo]
) -> labels.Label | None:
    member = next((member for member in group if suffix_of(member.name) == "cls"), None)
    if member is None or (file := tar.extractfile(member)) is None:
        return None
    text = file.read(_LONGEST_LABEL).decode("utf-8-sig", "replace").strip()
    if not text or not is_one_line(text) or "\ufffd" in text or member.size > _LONGEST_LABEL:
        raise DataError(f"{member.name} in {path} is not one class number or name, in UTF-8.")
    return parse_label(text)
