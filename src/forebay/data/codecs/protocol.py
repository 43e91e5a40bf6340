"""What the loader needs of a codec: one way to store a field, bound to a store's index.

`indices` are samples' numbers in the store. A `record` is one sample's bytes. All methods that take
one raise `BadMediaError`, and run on many threads.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from forebay._system.arrays import Array, Bytes


class Region(NamedTuple):
    """Decoded pixels, and the row and column of the picture at which they start."""

    pixels: Array
    top: int
    left: int


class Codec(Protocol):
    def value(self, index: int, record: Bytes) -> Any:
        """The field as `data[index]` gives it, sharing no memory with the record.

        Boxes and keypoints are float32, and boxes are in the field's format.
        """


class PixelCodec(Codec, Protocol):
    """For the roles image, mask and flow."""

    channels: int
    """0 for a mask, whose channels and dtype are known only once it is decoded."""
    dtype: type
    """That of regions: uint8 or float32."""
    interleaved: bool
    """Whether regions are h×w×3 uint8. Otherwise they are C×h×w, or h×w for a mask with no
    channels. Either way they are contiguous and writable."""

    def sizes(self, indices: Array | slice) -> Array | None:
        """Heights and widths as N×2 int64, if the index has them."""

    def measure(self, record: Bytes) -> tuple[int, int]:
        """Where `sizes` is `None`: the height and width in the file's header."""

    def scratch_bytes(self, indices: Array | slice, sizes: Array) -> Array:
        """For each sample, the most memory that `regions` takes, in `scratch` or beside it."""

    def crop_members(self, indices: Array | slice) -> Array | None:
        """N×4 int64: the start and size of each JPEG in its record, and those of its crop index,
        whose size is 0 if it has none. `None` for any codec but that of packed images."""

    def regions(
        self,
        index: int,
        record: Bytes,
        box: Sequence[int],
        scratch: Bytes,
        frames: Array | None = None,
        start: int = 0,
    ) -> Iterator[Region]:
        """At least the box (top, left, bottom, right) of the picture, or of each of `frames`.

        A region may lie in `scratch`, and so lasts only until the next is asked for. With a time
        axis, `record` starts `start` bytes into the whole record, and each frame is checked
        against its own checksum here.
        """

    def speed(self) -> tuple[bool, str]:
        """For `print(loader)`: whether this is the fast path, and a phrase that says how the
        field is decoded. If it is slow, that also says why, and what to change."""


class TimedCodec(PixelCodec, Protocol):
    def frame_counts(self, indices: Array | slice) -> Array:
        """As int64."""

    def extents(self, indices: Array, frames: Array | None) -> tuple[Array, Array]:
        """The start and stop within each record of what N×length `frames` need, or all frames."""

    def longest_read(self, span: int | None) -> int:
        """The most bytes that so many consecutive frames take, or a whole video."""
