import array
import contextlib
import copy
import dataclasses
import json
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
import xxhash

from forebay._system.arrays import Array
from forebay._system.remote import Location
from forebay._system.terminal import count, some, warn
from forebay.data import labels
from forebay.data.codecs.array import storable
from forebay.data.codecs.coded_frames import MOST_CHANNELS, CodedFramesCodec, FlowFramesCodec
from forebay.data.codecs.frames import NAMES_SUFFIX
from forebay.data.codecs.label import LabelCodec
from forebay.data.codecs.record import Record
from forebay.data.files.folders import FolderEntry, entries, size_and_stamp, walk
from forebay.data.files.frames import check_numbering, in_natural_order
from forebay.data.files.refusal import not_in_place
from forebay.data.sources import in_place, videos
from forebay.data.sources.folders.images import FolderSource
from forebay.data.sources.listing import Listing, read_source
from forebay.data.sources.options import Options
from forebay.data.spec import Field, Spec
from forebay.data.strings import StringsBuilder, encode
from forebay.data.suffixes import SUFFIXES, suffix_of, suffix_of_file
from forebay.errors import DataError, UsageError
from forebay.media.flow.flo import read_flo
from forebay.media.images import BadMediaError
from forebay.media.npy import read_npy


class VideoFolder(FolderSource):
    """A source over video files or folders of frames. `kind` is a key of `SUFFIXES`."""

    def __init__(self, root: Location, kind: str, options: Options) -> None:
        self._root, self.kind, self._options = root, kind, options
        title = f"A folder of {kind.removesuffix('s')} files"
        options.allow(title, "resize", "labels", "classes", *_OPTIONS_BY_KIND[kind])
        if options.in_place and kind != "images":
            is_video = kind == "video"
            raise not_in_place(in_place.VIDEO_IS_CHANGED if is_video else in_place.FRAMES_ARE_CODED)
        builder, facts = StringsBuilder(), array.array("q")
        for key, files in self._videos():
            builder.append(key)
            stats = [(file.name, *size_and_stamp(file)) for file in files]
            stamp = xxhash.xxh3_64_intdigest(encode(str(stats))) >> 1
            facts.extend((sum(size for _, size, _ in stats), stamp))
        keys = builder.finish()
        if not len(keys):
            raise DataError(f"{root} holds no frames ({', '.join(sorted(SUFFIXES[kind]))}).")
        sizes, stamps = np.frombuffer(facts, np.int64).reshape(-1, 2).T
        numbered = labels.number(
            self._labels(list(keys))
            if options.labels is None
            else labels.look_up(keys, options.labels, options.classes),
            options.classes,
        )
        self.listing = Listing(keys, sizes, stamps, *numbered)
        self.spec = Spec((self._field(), LabelCodec.new_field("y")))
        if kind == "video" and not videos.are_compressed(self.spec.fields):
            self.listing = dataclasses.replace(self.listing, growth=videos.DECODED_GROWTH)
        if kind == "images":
            fields = self.spec.fields
            self.listing = in_place.in_folder(self.listing, fields, options, root, self._paths)

    def _paths(self, index: int) -> list[str]:
        key = self.listing.keys[index]
        return [f"{key}/{name}" for name in self._names(key)]

    def _videos(self) -> Iterator[tuple[str, list[FolderEntry]]]:
        empty, parents = [], set()
        for folder, files in walk(self._root):
            parents.add(folder.rstrip("/").rpartition("/")[0])
            files = [file for file in files if suffix_of_file(file) in SUFFIXES[self.kind]]
            if self.kind == "video":
                yield from ((folder + file.name, [file]) for file in files)
            elif files:
                yield folder.rstrip("/") or ".", files
            else:
                empty.append(folder.rstrip("/"))
        if empty := [folder for folder in empty if folder not in parents]:
            warn(
                f"Left out {count(len(empty), 'folder')} in {self._root} with no frames: "
                f"{some(empty)}."
            )

    def _labels(self, keys: list[str]) -> list[labels.Label]:
        classed = [key for key in keys if "/" in key]
        if not classed and ("." not in keys or len(keys) == 1):
            return [labels.UNLABELLED] * len(keys)
        if strays := sorted(set(keys) - set(classed)):
            raise DataError(
                f"{self._root / strays[0]} is a video in no class folder, beside others that lie "
                "deeper.\nMove it, or give labels for all."
            )
        return [key.partition("/")[0] for key in keys]

    def _field(self) -> Field:
        max_error = self._options.max_error or 0.0
        if self.kind == "flo" or self._options.flow:
            return FlowFramesCodec.new_field("x", dtype="float32", shape=(2,), max_error=max_error)
        if self.kind != "npy":
            return videos.video_field("x", self._options, is_file=self.kind == "video")
        # The first frame that can be read decides what all must be.
        for key in self.listing.keys:
            with contextlib.suppress(BadMediaError):
                _, frame = next(self._frames(key, self._names(key)))
                assert not isinstance(frame, bytes)
                if max_error and frame.dtype != np.float32:
                    raise UsageError(f"max_error is for float32, and {key} holds {frame.dtype}.")
                if frame.shape[2] == 2 and self._options.flow is None:
                    raise UsageError(
                        f"The frames in {self._root} have two channels. If they are optical flow, "
                        "a flip must negate u, and a resize must scale u and v.\n"
                        "If they are flow, pass flow=True. If they are not, pass flow=False."
                    )
                return CodedFramesCodec.new_field(
                    "x", dtype=frame.dtype.name, shape=frame.shape[2:], max_error=max_error
                )
        return CodedFramesCodec.new_field("x", dtype="float32", shape=(1,), max_error=max_error)

    def _names(self, key: str) -> list[str]:
        """The names of a video's frames, with 2 before 10."""
        names = (entry.name for entry in entries(self._root / key))
        return in_natural_order(name for name in names if suffix_of(name) in SUFFIXES[self.kind])

    def _frames(self, key: str, names: list[str]) -> Iterator[tuple[str, Array | bytes]]:
        for name in names:
            try:
                frame = self._frame(self._root / key / name)
            except BadMediaError as problem:
                raise BadMediaError(str(problem), name) from None
            yield name, frame

    def _frame(self, path: Location) -> Array | bytes:
        if self.kind == "images":
            return in_place.source_bytes(path, in_place=self.listing.in_place)
        return (read_flo if self.kind == "flo" else _npy_frame)(read_source(path))

    @property
    def resizes(self) -> bool:
        return self._options.resize is not None

    def with_options(self, **changes: Any) -> Self:
        """The same videos, stored in another way."""
        changed = copy.copy(self)
        changed._options = dataclasses.replace(self._options, **changes)
        changed.spec = Spec((changed._field(), self.spec.fields[1]))
        return changed

    def build(self, index: int, record: Record) -> None:
        self.build_start(index, record, self.spec.fields[0], None)

    def build_start(self, index: int, record: Record, field: Field, most: int | None) -> float:
        """Build a record of at most `most` frames. Returns their fraction of the video."""
        key = self.listing.keys[index]
        if self.kind == "video":
            share = videos.add_file(record, field, self._root / key, self._options, most)
        else:
            names = self._names(key)
            if not self._options.allow_gaps:
                check_numbering(names, "pass allow_gaps=True")
            videos.add_frames(record, field, self._frames(key, names[:most]), self._options)
            record.add(NAMES_SUFFIX, json.dumps(names[:most]).encode())
            share = len(names[:most]) / len(names)
        LabelCodec.add(record, self.listing.labels[index])
        return share


_OPTIONS_BY_KIND = {
    "flo": ("max_error", "allow_gaps", "frames", "flow"),
    "npy": ("max_error", "allow_gaps", "frames", "flow"),
    "images": ("exif_rotate", "allow_gaps", "frames", "video", "fps", "quality"),
    "video": ("exif_rotate", "video", "fps", "quality"),
}


def _npy_frame(data: memoryview) -> Array:
    frame = read_npy(data)
    if frame.ndim not in (2, 3) or not frame.size or not storable(frame.dtype):
        raise BadMediaError(f"is {frame.dtype} of shape {frame.shape}, not a frame of H×W or H×W×C")
    frame = np.atleast_3d(frame)
    if frame.shape[2] > MOST_CHANNELS or frame.shape[0] <= 4 < min(frame.shape[1:]):
        raise BadMediaError(
            f"has the shape {frame.shape}, which looks like C×H×W; save it as H×W×C"
        )
    return frame.astype(frame.dtype.name, copy=False)
