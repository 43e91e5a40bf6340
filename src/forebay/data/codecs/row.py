from collections.abc import Callable
from typing import Any

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay.data.codecs.stored import StoredCodec
from forebay.data.spec import Field


class RowCodec(StoredCodec):
    """A label or array at a fixed offset in each row. `expand` makes a table's features."""

    name, in_rows = "row", True

    def __init__(
        self, field: Field, start: int, expand: Callable[[Array], Array] | None = None
    ) -> None:
        self.field, self._bytes, self._expand = field, slice(start, start + field.nbytes), expand

    @classmethod
    def describe(cls, field: Field) -> str:
        return f"{'×'.join(map(str, field.shape))} {field.dtype}".lstrip()

    def value(self, index: int, record: Bytes) -> Any:
        value = record[self._bytes].copy().view(self.field.dtype).reshape(self.field.shape)
        if self._expand:
            return self._expand(value[None])[0]
        return int(value) if self.field.is_label else value[()]


class TokenCodec(RowCodec):
    """A run of tokens that starts `first` tokens into a record, widened from the stored dtype."""

    def __init__(self, field: Field, stored: np.dtype[Any], first: int) -> None:
        super().__init__(field, 0)
        self._stored, self._tokens = stored, slice(first, first + field.shape[0])

    def value(self, index: int, record: Bytes) -> Any:
        return record.view(self._stored)[self._tokens].astype(self.field.dtype)
