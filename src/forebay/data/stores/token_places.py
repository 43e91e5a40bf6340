"""A kernel that reads a sample's tokens from its record, however they are stored.

A sample's *place* is a row of int64: its number of tokens, and then the start, the size and the
kind of each of `FIELDS` in the record. A kind is one of the constants below, or else the bytes of
one integer, negated if it is signed.
"""

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay._system.jit import leaf
from forebay.data.codecs.tokens import IGNORED, INPUT_IDS, LABELS

FIELDS = (INPUT_IDS, LABELS, "attention_mask", "completion_mask", "assistant_masks")
"""The last two are TRL's: a token is trained only where they are not 0."""
PLACE_WIDTH = 1 + 3 * len(FIELDS)
ABSENT, BITS, NPY = 0, 16, 32

_IDS, _LABELS, _ATTENTION = 1, 4, 7
NPY_HEADER_BYTES = 128
"""The header of any array of one axis that forebay writes."""
# Offsets in that header: the two letters of the dtype, and the first digit of the shape.
_LETTER, _ITEM_BYTES, _SHAPE = 22, 23, 61
_ZERO, _COMMA, _BRACKET, _SIGNED, _UNSIGNED, _BOOLEAN = b"0,)iub"


def kind_of(dtype: np.dtype) -> int:
    return -dtype.itemsize if dtype.kind == "i" else dtype.itemsize


@leaf
def _locate(record: Bytes, place: Array, field: int) -> tuple[int, int]:
    """The start and the kind of a field's integers. The start is -1 if they are not as listed."""
    tokens, start, size, kind = place[0], place[field], place[field + 1], place[field + 2]
    if start + size > len(record):
        return -1, kind
    if kind != NPY:
        return (start if kind in (ABSENT, BITS) or size == tokens * abs(kind) else -1), kind
    if size < NPY_HEADER_BYTES:
        return -1, kind
    letter, width = record[start + _LETTER], np.int64(record[start + _ITEM_BYTES]) - _ZERO
    at, length = start + _SHAPE, np.int64(0)
    while at < start + _SHAPE + 12 and _ZERO <= record[at] <= _ZERO + 9:
        at, length = at + 1, 10 * length + np.int64(record[at]) - _ZERO
    if (
        (letter != _SIGNED and letter != _UNSIGNED and letter != _BOOLEAN)
        or (width != 1 and width != 2 and width != 4 and width != 8)
        or (record[at] != _COMMA or record[at + 1] != _BRACKET or length != tokens)
        or size != NPY_HEADER_BYTES + tokens * width
    ):
        return -1, kind
    return start + NPY_HEADER_BYTES, -width if letter == _SIGNED else width  # type: ignore[return-value]


@leaf
def _integer(data: Bytes, at: int, width: int) -> int:
    value = np.int64(0)
    for byte in range(width):
        value |= np.int64(data[np.uint64(at * width + byte)]) << (8 * byte)
    return value  # type: ignore[return-value]


@leaf
def _widen(record: Bytes, start: int, kind: int, first: int, out: Array) -> None:
    """Each width has a loop of its own, in which the compiler joins the bytes into one load."""
    width = abs(kind)
    data = record[start + first * width :]
    if width == 2:
        for at in range(len(out)):
            out[at] = _integer(data, at, 2)
    elif width == 4:
        for at in range(len(out)):
            out[at] = _integer(data, at, 4)
    elif width == 8:
        for at in range(len(out)):
            out[at] = _integer(data, at, 8)
    else:
        for at in range(len(out)):
            out[at] = data[at]
    if kind < 0:
        unused = 64 - 8 * width
        for at in range(len(out)):
            out[at] = (out[at] << unused) >> unused


@leaf
def read_tokens(
    record: Bytes, place: Array, first: int, ids: Array, labels: Array, attention: Array
) -> bool:
    """Fill three equally long int64 arrays with a sample's tokens, from token `first` on.

    Without stored labels, the labels are the ids. `attention` is 1, or 0 where a stored
    `attention_mask` is, and the label is then -100. Returns whether each field is one axis of as
    many integers as the index says. If not, report `token_fields.not_tokens()`.
    """
    if first < 0 or first + len(ids) > place[0]:
        return False
    if not len(ids):
        return True
    start, kind = _locate(record, place, _IDS)
    if start < 0:
        return False
    _widen(record, start, kind, first, ids)
    start, kind = _locate(record, place, _LABELS)
    if start < 0:
        return False
    if kind == BITS:
        for at in range(len(ids)):
            bit = (record[start + ((first + at) >> 3)] >> ((first + at) & 7)) & 1
            labels[at] = ids[at] if bit else IGNORED
    elif kind == ABSENT:
        for at in range(len(ids)):
            labels[at] = ids[at]
    else:
        _widen(record, start, kind, first, labels)
    # The attention mask comes last, since the other masks borrow its array.
    for field in range(PLACE_WIDTH - 3, _LABELS, -3):
        start, kind = _locate(record, place, field)
        if start < 0:
            return False
        if kind != ABSENT:
            _widen(record, start, kind, first, attention)
            for at in range(len(ids)):
                attention[at] = attention[at] != 0
                labels[at] = labels[at] if attention[at] else IGNORED
        elif field == _ATTENTION:
            for at in range(len(ids)):
                attention[at] = 1
    return True
