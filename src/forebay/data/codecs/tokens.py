"""Tokenized text. A record is a sample's ids, and then a bit for each that is set if it is trained.

These records are too short to pay for tar headers, so a whole shard of them is one member.
"""

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay.data.codecs.record import Record
from forebay.data.codecs.stored import Bounds, Exported, Files, Rows, StoredCodec
from forebay.data.spec import Field, Spec
from forebay.media.npy import write_npy

INPUT_IDS, LABELS = "input_ids", "labels"
COUNT = f"{INPUT_IDS}.count"
"""The column of the index that has each sample's number of tokens."""
IGNORED = -100
"""The label of a token that is not trained."""


class TokenIdsCodec(StoredCodec):
    """A sample's token ids, in the smallest dtype that holds the vocabulary."""

    name, description = "token_ids", "token ids"

    @classmethod
    def accepts(cls, field: Field) -> bool:
        return field.name == INPUT_IDS and field.dtype in ("uint16", "uint32")

    @classmethod
    def columns(cls, field: Field) -> list[str]:
        return [COUNT]

    @classmethod
    def bounds(cls, field: Field, rows: Rows) -> Bounds:
        yield COUNT, 1, 8 * rows("length") // (8 * field.nbytes + 1)

    @staticmethod
    def add(record: Record, field: Field, ids: Array, is_trained: Array) -> None:
        bits = np.packbits(is_trained, bitorder="little")
        record.add_bare(ids.astype(field.dtype).tobytes() + bits.tobytes())
        record.columns[COUNT] = len(ids)

    def value(self, index: int, record: Bytes) -> Array:
        nbytes = self._store_columns[COUNT].item(index) * self.field.nbytes
        return record[:nbytes].view(self.field.dtype).astype(np.int64)

    def export(self, sample: Exported) -> Files:
        value = self.value(sample.index, sample.record)
        yield f"{sample.key}.{self.field.name}.npy", write_npy(value)


class TokenLabelsCodec(TokenIdsCodec):
    """The same ids, with -100 for those that are not trained."""

    name, description = "token_labels", "token labels"

    @classmethod
    def accepts(cls, field: Field) -> bool:
        return field.name == LABELS

    def value(self, index: int, record: Bytes) -> Array:
        ids = super().value(index, record)
        bits = record[len(ids) * self.field.nbytes :]
        return np.where(np.unpackbits(bits, count=len(ids), bitorder="little"), ids, IGNORED)


def token_spec(dtype: str, vocabulary: str, pad_id: int) -> Spec:
    ids = TokenIdsCodec.new_field(INPUT_IDS, dtype=dtype, vocabulary=vocabulary, pad_id=pad_id)
    return Spec((ids, TokenLabelsCodec.new_field(LABELS, dtype=dtype)), named=True)


def is_tokenized(spec: Spec) -> bool:
    """Whether the samples come from `fb.pack(..., tokenizer=)`."""
    return any(field.codec in (TokenIdsCodec.name, TokenLabelsCodec.name) for field in spec.fields)
