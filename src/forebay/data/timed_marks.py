"""The marks that may have a time axis: videos and optical flow."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import PIL.Image

from forebay._system.arrays import Array
from forebay._system.local_paths import local_path
from forebay.data.files.frames import add_each, frames_in
from forebay.data.marks import MOST_CHANNELS, Image, PixelMark
from forebay.data.spec import Field, Role
from forebay.data.suffixes import SUFFIXES
from forebay.media import annotations, images, losses
from forebay.media.annotations import as_numbers
from forebay.media.flow.files import read_flow
from forebay.media.images import BadMediaError
from forebay.media.video.files import ORIENTATION_IN_DOUBT, read_video


class TimedMark(PixelMark):
    """A mark that may have a time axis: a folder, a list of frames, or an array with four axes."""

    _sources = str, os.PathLike, bytes, np.ndarray
    _takes = "a path, a file's bytes, a list of frames or an array"
    _kinds: ClassVar[tuple[frozenset[str], ...]]
    """The endings of its frames' files, in order of precedence."""

    def __post_init__(self) -> None:
        if not isinstance(items := self.source, list | tuple):
            super().__post_init__()
        elif all(isinstance(item, str | os.PathLike | bytes | PIL.Image.Image) for item in items):
            object.__setattr__(self, "source", tuple(items))
        else:
            object.__setattr__(self, "source", as_numbers(list(map(as_numbers, items))))

    @functools.cached_property
    def _has_files(self) -> bool:
        """Whether each frame is a separate file."""
        return isinstance(self.source, tuple) or bool(self._path and os.path.isdir(self._path))

    @property
    def _name(self) -> str:
        return f"fb.{type(self).__name__}"

    def _items(self) -> Sequence[Any]:
        """If it `_has_files`: each frame as a `Path`, a file's bytes or a Pillow image."""
        if self._path:
            return frames_in(self._path, self._kinds)
        if not self.source:
            raise BadMediaError("has no frames")
        return [
            local_path(item, self._name) if isinstance(item, str | os.PathLike) else item
            for item in self.source
        ]

    def _array(self) -> Array:
        """If it is an array: its frames as T×H×W×C."""
        frames: Array = self.source
        if frames.dtype == object:
            raise BadMediaError("has frames that are not arrays of one size")
        if frames.ndim != 4 or not frames.size or frames.dtype.kind not in "biuf":
            raise BadMediaError(f"is {frames.dtype} of shape {frames.shape}; give T×H×W×C numbers")
        is_planar = frames.shape[3] > MOST_CHANNELS >= frames.shape[1]
        return frames.transpose(0, 2, 3, 1) if is_planar else frames

    def _frames(self) -> Iterator[tuple[str, Any]]:
        """Unless it is a video file: each frame's name, and its array or its image file."""
        for number, item in enumerate(self._items() if self._has_files else self._array()):
            name = item.name if isinstance(item, Path) else f"frame {number}"
            try:
                frame = self._read(item.read_bytes() if isinstance(item, Path) else item)
            except OSError as error:
                raise BadMediaError(f"cannot be read: {error.strerror}", name) from None
            except BadMediaError as problem:
                raise BadMediaError(str(problem), name) from None
            yield name, frame

    def _read(self, item: Any) -> Array | bytes:
        raise NotImplementedError

    def _decoded(
        self, lose: Callable[[str], None], is_annotated: bool
    ) -> Iterator[tuple[str, Array]]:
        raise NotImplementedError

    def _stacked(self, lose: Callable[[str], None], is_annotated: bool) -> Array:
        """Return T×C×H×W in uint8 or float32. `lose` is called for each kind of data lost.

        A turned video is refused if its sample `is_annotated`, since either view could be meant.
        """
        frames: list[Array] = []

        def add(_: str, frame: Array) -> tuple[int, ...]:
            frames.append(frame)
            return frame.shape[:2]

        add_each(self._decoded(lose, is_annotated), add)
        dtype = np.uint8 if frames[0].dtype == np.uint8 else np.float32
        return np.array(frames, dtype).transpose(0, 3, 1, 2)


class Flow(TimedMark):
    """Mark a field as optical flow in pixels.

    `source` is an H×W×2 array, or the path or bytes of a `.flo`, `.npy` or KITTI 16-bit PNG file.
    For a sequence, pass a folder, a list or a T×H×W×2 array. A sequence may be one frame shorter
    than its video. A flip negates u or v, and a resize scales both. KITTI's invalid pixels become
    1e10, the value that `.flo` files use for unknown flow.
    """

    _base_field = Field("", "", Role.FLOW, dtype="float32", shape=(2,))
    _timed_field = replace(_base_field, timed=True)
    _kinds = SUFFIXES["flo"], SUFFIXES["npy"], frozenset({"png"})

    @property
    def _field(self) -> Field:
        is_timed = self._has_files or getattr(self.source, "ndim", 0) == 4
        return self._timed_field if is_timed else self._base_field

    def _frame(self) -> tuple[Array, bool]:
        """With no time axis: H×W×2 float32, and whether that rounded any value."""
        source = self.source
        with self._reading():
            if not isinstance(source, np.ndarray):
                source = read_flow(self._path.read_bytes() if self._path else source)
            return annotations.checked_flow(source)

    def _read(self, item: Any) -> Array:
        if isinstance(item, PIL.Image.Image):
            raise BadMediaError("is a Pillow image; give the flow itself, or the path of its file")
        values = read_flow(item) if isinstance(item, bytes) else item
        flow, is_rounded = annotations.checked_flow(values)
        return values if is_rounded else flow  # The caller rounds it, and warns.

    def _decoded(
        self, lose: Callable[[str], None], is_annotated: bool
    ) -> Iterator[tuple[str, Array]]:
        for name, values in self._frames():
            flow, is_rounded = annotations.narrowed_flow(values)
            if is_rounded:
                lose(losses.DOUBLE_FLOW)
            yield name, flow


class Video(TimedMark):
    """Mark a field as a video: a file or its bytes, a folder or list of frames, or T×H×W×C.

        {"clip": fb.Video(path), "flow": fb.Flow(folder), "label": 3}

    Clip transforms select the same frames from every field with a time axis. A batch is
    N×frames×C×H×W.
    """

    _base_field = Field("", "", Role.IMAGE, timed=True, shape=(3,))
    _kinds = (SUFFIXES["images"],)

    @property
    def _is_file(self) -> bool:
        return not (self._has_files or isinstance(self.source, np.ndarray))

    @property
    def _field(self) -> Field:
        if not isinstance(self.source, np.ndarray):
            return self._base_field
        with self._reading():
            frames = self._array()
        return replace(self._base_field, dtype=frames.dtype.name, shape=frames.shape[3:])

    def _read(self, item: Any) -> Array | bytes:
        return Image(item)._file() if isinstance(item, PIL.Image.Image) else item

    def _decoded(
        self, lose: Callable[[str], None], is_annotated: bool
    ) -> Iterator[tuple[str, Array]]:
        if self._is_file:
            if self._path:
                self._path.stat()  # Report a missing file as missing, not as undecodable.
            frames = read_video(self._path or self.source, True, refuse_turned=is_annotated)
            yield from ((f"frame {number}", frame) for number, frame in enumerate(frames))
            return
        for name, frame in self._frames():
            try:
                if isinstance(frame, bytes):
                    if is_annotated and images.orientation(frame) != 1:
                        raise BadMediaError(ORIENTATION_IN_DOUBT)
                    frame = images.decode_source(images.as_array(frame), True)
            except BadMediaError as problem:
                raise BadMediaError(str(problem), name) from None
            yield name, frame
