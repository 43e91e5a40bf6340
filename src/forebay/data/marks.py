"""The marks that say what a field of a sample is, so that all its fields move together.

A mark only holds what it was given. Its content is read and checked when its sample is, so that an
error names the sample and `on_error` applies.
"""

import contextlib
import functools
import io
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import PIL.Image

from forebay._system.arrays import Array
from forebay._system.local_paths import local_path
from forebay.data import tv_tensors
from forebay.data.files.frames import add_each, frames_in
from forebay.data.spec import Field, Role
from forebay.data.suffixes import SUFFIXES
from forebay.errors import UsageError
from forebay.media import annotations, image_content, images, losses, orientation
from forebay.media.annotations import as_numbers
from forebay.media.flow.files import read_flow
from forebay.media.images import BadMediaError
from forebay.media.video.files import ORIENTATION_IN_DOUBT, read_video

_MODES_THAT_PNG_LACKS = ("CMYK", "YCbCr", "HSV", "LAB", "RGBX", "RGBa", "PA")
MOST_CHANNELS = 4


class Mark:
    """A wrapper that says what one value of a sample is, such as an image or boxes."""

    _base_field: ClassVar[Field]

    @property
    def _field(self) -> Field:
        return self._base_field

    @property
    def _path(self) -> Path | None:
        return None

    @property
    def _name(self) -> str:
        return f"fb.{self._field.role.title()}"


@dataclass(frozen=True, eq=False)
class _OfPixels(Mark):
    """A mark whose pixels come from a path, a file's bytes, a Pillow image or an array."""

    source: Any
    _sources: ClassVar[Any] = str, os.PathLike, bytes, np.ndarray, PIL.Image.Image
    _takes: ClassVar[str] = "a path, a file's bytes, a Pillow image or an array"

    def __post_init__(self) -> None:
        source = self.source
        if isinstance(source, self._sources):
            return
        is_list = isinstance(source, list | tuple)
        if hasattr(source, "detach") or (
            is_list and not any(isinstance(item, str | os.PathLike | bytes) for item in source)
        ):
            object.__setattr__(self, "source", as_numbers(source))
            return
        raise UsageError(f"{self._name} takes {self._takes}, not a {type(source).__name__}.")

    @property
    def _path(self) -> Path | None:
        is_path = isinstance(self.source, str | os.PathLike)
        return local_path(self.source, self._name) if is_path else None


class PictureMark(_OfPixels):
    """A mark that an image file can hold: an image or a mask."""

    def _file(self) -> bytes:
        """The bytes of an image file. Pixels become a PNG, which keeps their orientation."""
        if isinstance(source := self.source, bytes):
            return source
        path, turn = self._path, 1
        try:
            if path:
                with path.open("rb", buffering=0) as file:
                    return file.readall()
            if isinstance(source, PIL.Image.Image):
                turn = orientation.of_image(source)
                if source.mode in _MODES_THAT_PNG_LACKS:
                    source = source.convert("RGB")
                source = np.asarray(source) if source.mode in ("I", "F") else source
            if isinstance(source, np.ndarray):
                if source.ndim == 3 and source.shape[2] > MOST_CHANNELS >= len(source):
                    source = source.transpose(1, 2, 0)
                values = source[..., 0] if source.shape[2:] == (1,) else source
                source = PIL.Image.fromarray(self._narrowed(values))
            source.save(buffer := io.BytesIO(), "PNG", exif=orientation.as_exif(turn))
        except (OSError, TypeError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            what = f"the picture {self._path}, which" if self._path else f"an {self._name} that"
            raise BadMediaError(f"has {what} cannot be read: {reason}") from None
        return buffer.getvalue()

    def _narrowed(self, values: Array) -> Array:
        is_grey = values.ndim == 2 and values.dtype.name in ("bool", "uint8", "uint16")
        is_colour = values.ndim == 3 and values.shape[2] <= MOST_CHANNELS
        has_spare_band = is_colour and values.shape[2] in (2, 4)
        if has_spare_band and values.dtype == np.uint8 and (values[..., -1] != 255).any():
            raise BadMediaError(f"has an {self._name} that {image_content.EXTRA_BAND}")
        if is_grey or (is_colour and values.dtype == np.uint8):
            return values
        raise ValueError(
            f"it is {values.dtype} of shape {values.shape}, and an image file holds H×W×3 uint8; "
            "convert it, or give the array without fb.Image to keep its values"
        )


class Image(PictureMark):
    """An RGB picture in a sample: a path, a file's bytes, a Pillow image or H×W×3 uint8.

        fb.pack([{"image": fb.Image(a), "mask": fb.Mask(b)} for a, b in pairs], "train.fb")

    Geometric transforms move all marked fields of a sample together.
    """

    _base_field = Field("", "", Role.IMAGE)


class Mask(PictureMark):
    """A class number for each pixel, as H×W. It is never blended, and a palette is not applied.

    An array of N×H×W, with W over 4, is one mask for each of N objects. N may be 0.
    """

    _base_field = Field("", "", Role.MASK)

    @property
    def _field(self) -> Field:
        is_stack = getattr(self.source, "ndim", 0) == 3 and self.source.shape[2] > MOST_CHANNELS
        return tv_tensors.INSTANCES if is_stack else self._base_field

    def _narrowed(self, values: Array) -> Array:
        if values.dtype.kind not in "biu" or values.min() < 0 or values.max() >= 1 << 16:
            raise ValueError(
                f"it is {values.dtype}, and a mask holds whole numbers from 0 to 65,535"
            )
        return values.astype(np.uint8 if values.max() < 256 else np.uint16)


class TimedMark(_OfPixels):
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

    @contextlib.contextmanager
    def _reading(self, name: str = "") -> Iterator[None]:
        """Reword an error raised in the block as an error of the sample that has this mark."""
        try:
            yield
        except (OSError, BadMediaError) as error:
            if isinstance(error, OSError):
                error = BadMediaError(f"cannot be read: {error.strerror}")
            origin = str(self._path or name)
            if location := error.describe_sample(origin) if origin else error.part:
                what = f"the {type(self).__name__.lower()} {location}, which"
            else:
                what = f"an {self._name} that"
            raise BadMediaError(f"has {what} {error}") from None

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
    """Optical flow in pixels: H×W×2, or the path or bytes of `.flo`, `.npy` or KITTI's 16-bit PNG.

    A folder or a list of those, or T×H×W×2, has a time axis, and may be one frame shorter than its
    video. A flip negates u or v, and a resize scales them. KITTI's invalid pixels become 1e10,
    which is how `.flo` marks unknown values.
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
    """A video in a sample: a file or its bytes, a folder or list of frames, or T×H×W×C.

        {"clip": fb.Video(path), "flow": fb.Flow(folder), "label": 3}

    Clip transforms take the same frames of each field with a time axis. A batch has N×frames×C×H×W.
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


@dataclass(frozen=True, eq=False)
class Boxes(Mark):
    """N×4 bounding boxes in pixels, as an array, a tensor or a list. N may be 0.

        {"image": fb.Image(path), "boxes": fb.Boxes([[10, 20, 30, 40]], format="xywh")}

    `format` is "xyxy" (two corners), "xywh" (the top left corner and the size) or "cxcywh" (the
    centre and the size). A batch has a list of float32 boxes in that format.
    """

    array: Any
    format: str = "xyxy"

    def __post_init__(self) -> None:
        if not (isinstance(self.format, str) and self.format in tv_tensors.BOX_FIELDS):
            raise UsageError(
                f'fb.Boxes takes format="xyxy", "xywh" or "cxcywh", not {self.format!r}.'
            )

    @property
    def _field(self) -> Field:
        return tv_tensors.BOX_FIELDS[self.format]


@dataclass(frozen=True, eq=False)
class Keypoints(Mark):
    """Points as x and y in pixels: N×2, or N×K×2 for N objects. A missing point is NaN.

        fb.Keypoints(faces, flip_pairs=[(0, 1), (3, 4)])  # the eyes, and the corners of the mouth

    `flip_pairs` lists the left and right points that a flip swaps, by their numbers from 0. Points
    cannot be flipped without it, so give `[]` if none swap. With it, K×2 points are one object.
    A batch has a list of them, as float32.
    """

    array: Any
    flip_pairs: Sequence[Sequence[int]] | None = None

    def __post_init__(self) -> None:
        if self.flip_pairs is None:
            return
        given = as_numbers(self.flip_pairs)
        pairs = tuple(map(tuple, given.tolist())) if given.ndim == 2 else ()
        if (given.size and not pairs) or not annotations.are_pairs(pairs):
            raise UsageError(
                "fb.Keypoints takes flip_pairs such as [(1, 2), (3, 4)], with each point in at "
                f"most one pair, not {self.flip_pairs!r:.200}."
            )
        object.__setattr__(self, "flip_pairs", pairs)

    @property
    def _field(self) -> Field:
        pairs: Any = () if self.flip_pairs is None else (self.flip_pairs,)
        return Field("", "", Role.KEYPOINTS, flip_pairs=pairs)


@dataclass(frozen=True, eq=False)
class Packed(Mark):
    """A value that was read from a pack, with the field that the pack has for it."""

    array: Any
    field: Field

    @property
    def _field(self) -> Field:
        return self.field


def field_of(value: Any) -> Field | None:
    """Return the unnamed field for a mark or a torchvision tensor, or else `None`."""
    return value._field if isinstance(value, Mark) else tv_tensors.field_of(value)


def dotted(key: Any) -> str:
    """A field's key as errors name it."""
    return ".".join(map(str, key)) if isinstance(key, tuple) else str(key)
