"""What fields of pixels share if they are one member of the record: their size is in the index."""

from typing import ClassVar

from forebay._system.arrays import Array, Bytes
from forebay.data.codecs.stored import Bounds, MemberCodec, Refetch, Rows, side_by_side, within_area
from forebay.data.spec import Field
from forebay.media.images import MOST_PIXELS


class SizedCodec(MemberCodec):
    parts: ClassVar[tuple[str, ...]] = (*MemberCodec.parts, "height", "width")

    def __init__(self, field: Field, columns: dict[str, Array], refetch: Refetch) -> None:
        super().__init__(field, columns, refetch)
        self._heights, self._widths = (
            columns[field.column("height")],
            columns[field.column("width")],
        )

    @classmethod
    def bounds(cls, field: Field, rows: Rows) -> Bounds:
        yield from super().bounds(field, rows)
        yield from within_area(field, MOST_PIXELS, rows)

    def sizes(self, indices: Array | slice) -> Array:
        return side_by_side([self._heights, self._widths], indices)

    def measure(self, record: Bytes) -> tuple[int, int]:
        raise NotImplementedError("The index has the sizes.")

    def crop_members(self, indices: Array | slice) -> Array | None:
        return None

    def _size(self, index: int) -> tuple[int, int]:
        return self._heights.item(index), self._widths.item(index)
