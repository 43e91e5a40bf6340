"""List the samples in WebDataset tars. Members with one name up to the first dot are a sample.

A sample's key is its image's name, preceded by its tar's name if names repeat. With `fields=`, the
key is the name up to the first dot.
"""

import array
import copy
import itertools
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple, Self

import numpy as np
import xxhash

from forebay._system.arrays import Array
from forebay._system.remote import Location
from forebay._system.terminal import some
from forebay.data import labels
from forebay.data.class_names import is_one_line, parse_label
from forebay.data.codecs.record import CROP_SUFFIX
from forebay.data.files import tars
from forebay.data.files.folders import has_clutter
from forebay.data.strings import Strings, StringsBuilder
from forebay.data.suffixes import IMAGE_SUFFIXES, MEDIA_SUFFIXES, TAR, suffix_of
from forebay.errors import DataError

_LONGEST_LABEL = 1024
_ENDINGS_SHOWN = 8
_METADATA = re.compile(r"__[^/]*__($|/)")  # WebDataset skips these members, such as __meta__/.


class TarMember(NamedTuple):
    """A file in a tar, with the offset and size of its data."""

    name: str
    offset: int
    size: int

    @property
    def suffix(self) -> str:
        return split_name(self.name)[1]


class Chosen(NamedTuple):
    """A sample's name, the members to keep, and the one that holds its label."""

    name: str
    members: list[TarMember]
    label: TarMember | None


def split_name(name: str) -> tuple[str, str]:
    """A member's name as its sample's stem, and its own suffix."""
    folder, slash, file = name.rpartition("/")
    stem, _, suffix = file.partition(".")
    return folder + slash + stem, suffix


def is_archived_folder(tar: tars.Tar) -> bool:
    """Whether a lone tar holds a folder, such as one of class folders, and is no WebDataset."""
    folders, suffixes, has_metadata = set(), set(), False
    for name in tar.members.names:
        if _METADATA.match(name):
            return False
        folder, _, file = name.rpartition("/")
        has_metadata |= file.startswith("metadata.")
        suffixes.add(suffix := suffix_of(file))
        if suffix in MEDIA_SUFFIXES or (tar.is_compressed and TAR.fullmatch(file)):
            folders.add(folder)
    if "cls" in suffixes or not folders:
        return False
    is_nested = len(folders) > 1 or "/" in min(folders)
    is_other_media = not suffixes & IMAGE_SUFFIXES and not suffixes & {"json", "txt"}
    return tar.is_compressed or is_nested or has_metadata or is_other_media


class TarSamples:
    """An index of the samples in plain tars. `choose` picks the members to keep of each."""

    def __init__(
        self, paths: list[Location], choose: Callable[[Location, list[TarMember]], Chosen]
    ) -> None:
        self._paths = paths
        names, suffixes = StringsBuilder(), StringsBuilder()
        # Per sample: its tar, first member, size and stamp. Per member: its offset and size.
        samples, members = array.array("q"), array.array("q")
        self.labels: list[labels.Label | None] = []
        self.endings = Counter[str]()
        """How many members have each suffix, in lower case, whether they were chosen or not."""
        for number, path in enumerate(paths):
            with tars.reading(path), path.open("rb") as file:
                stamp = path.stat().st_mtime_ns
                for group in _groups(path, file):
                    self.endings.update(member.suffix.lower() for member in group)
                    name, kept, label = choose(path, group)
                    size = sum(member.size for member in kept)
                    samples.extend((number, len(members) // 2, size, stamp))
                    names.append(name)
                    self.labels.append(label and _label(path, file, label))
                    for member in kept:
                        members.extend((member.offset, member.size))
                        suffixes.append(member.suffix)
        if not samples:
            raise DataError(f"No samples are in {some(paths)}.")
        table = np.frombuffer(samples, np.int64).reshape(-1, 4)
        self._tars, firsts, self.sizes, self.stamps = table.T
        # The order of the tars is that of the samples, which the shards' fingerprints do not cover.
        order = sorted(range(len(paths)), key=lambda number: str(paths[number]))
        if order != sorted(order):
            self.stamps[0] ^= xxhash.xxh3_64_intdigest(str(order).encode()) >> 1
        self._members = np.frombuffer(members, np.int64).reshape(-1, 2)
        self._firsts = np.append(firsts, len(self._members))
        self.names, self._suffixes = names.finish(), suffixes.finish()

    def keys(self) -> Strings:
        """The samples' names, prefixed with their tars' names if any name repeats."""
        stems = (split_name(name)[0].encode(errors="replace") for name in self.names)
        hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, stems), np.uint64)
        if len(np.unique(hashes)) == len(hashes):
            return self.names
        paths = [os.path.abspath(str(path)) for path in self._paths]
        root = os.path.commonpath(list(map(os.path.dirname, paths)))
        inner = [Path(os.path.relpath(path, root)).as_posix() for path in paths]
        pairs = zip(self._tars, self.names, strict=True)
        return Strings.of(f"{inner[tar]}/{name}" for tar, name in pairs)

    def folders_in_one_tar(self) -> list[str]:
        """The folders of the first tar that has samples in several, or else an empty list."""
        for _, samples in itertools.groupby(
            zip(self._tars, self.names, strict=True), lambda s: s[0]
        ):
            if len(folders := {name.rpartition("/")[0] or "." for _, name in samples}) > 1:
                return sorted(folders)
        return []

    def take_labels(self) -> list[labels.Label]:
        taken, self.labels = self.labels, []
        return [labels.UNLABELLED if label is None else label for label in taken]

    def only(self, samples: Array) -> Self:
        """A subset that supports only `place` and `members`."""
        part, counts = copy.copy(self), np.diff(self._firsts)[samples]
        part._firsts = np.append(0, np.cumsum(counts))
        members = np.repeat(self._firsts[samples] - part._firsts[:-1], counts)
        members += np.arange(counts.sum())
        part._members, part._suffixes = self._members[members], self._suffixes.only(members)
        used, part._tars = np.unique(self._tars[samples], return_inverse=True)
        part._paths = [self._paths[tar].absolute() for tar in used]
        part.names, part.endings = self.names.only(samples), Counter()
        part.sizes, part.stamps = self.sizes[samples], self.stamps[samples]
        return part

    def describe_sample(self, index: int) -> str:
        return f"{self.names[index]} in {self._paths[self._tars[index]]}"

    def members(self, index: int) -> Iterator[tuple[str, Location, int, int]]:
        """Yield the suffix, tar, offset and size of each chosen member of a sample."""
        path = self._paths[self._tars[index]]
        for member in range(self._firsts[index], self._firsts[index + 1]):
            offset, size = self._members[member].tolist()
            yield self._suffixes[member], path, offset, size

    def places(self, index: int) -> tuple[int, bytes]:
        """The number of a sample's tar, and the offsets and sizes of its chosen members."""
        first, end = self._firsts[index : index + 2].tolist()
        return self._tars.item(index), self._members[first:end].tobytes()

    def endings_found(self) -> str:
        counts = [f"{times:,} .{ending}" for ending, times in self.endings.most_common()]
        return some(counts, shown=_ENDINGS_SHOWN)

    def fields_for_all(self) -> str:
        return fields_for([ending for ending, _ in self.endings.most_common(_ENDINGS_SHOWN)])


def fields_for(endings: Sequence[str]) -> str:
    """The argument that would make fields of members with these endings."""
    fields: dict[str, str] = {}
    for ending in endings:
        name = "image" if ending in IMAGE_SUFFIXES else {"cls": "label", "txt": "text"}.get(ending)
        if name is None or name in fields:
            name = re.sub(r"\W", "_", ending, flags=re.ASCII)
        fields[name] = ending
    return f"fields={json.dumps(fields, ensure_ascii=False)}"


def _groups(path: Location, file: IO[bytes]) -> Iterator[list[TarMember]]:
    groups: dict[str, dict[str, TarMember]] = {}
    for header in tars.members_of(path, file):
        header.name = header.name.removeprefix("./")
        stem, suffix = split_name(header.name)
        if header.isdir() or has_clutter(header.name) or suffix in ("", CROP_SUFFIX):
            continue
        if _METADATA.match(header.name):
            continue
        tars.check_plain_file(path, header)
        member = TarMember(header.name, header.offset_data, header.size)
        if groups.setdefault(stem, {}).setdefault(suffix, member) is not member:
            raise DataError(f"{path} holds {member.name} twice.\nGive each sample its own name.")
    return (list(group.values()) for group in groups.values())


def _label(path: Location, file: IO[bytes], member: TarMember) -> labels.Label:
    file.seek(member.offset)
    text = file.read(min(member.size, _LONGEST_LABEL)).decode("utf-8-sig", "replace").strip()
    if not text or not is_one_line(text) or "\ufffd" in text or member.size > _LONGEST_LABEL:
        raise DataError(f"{member.name} in {path} is not one class number or name, in UTF-8.")
    return parse_label(text)
