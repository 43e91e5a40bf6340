"""Where the samples of some steps lie in flat arrays of tokens, and the kernel that fills them.

Small batches are made many at a time. Each field has one flat array, in which the steps' rows
follow one another. A sample's *slot* runs from its first token to the next sample's, so whoever
writes a sample also writes the padding after it, and every element is written once.
"""

from collections.abc import Container
from typing import Any

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay._system.jit import leaf
from forebay.data.codecs.tokens import IGNORED
from forebay.data.stores.token_places import read_tokens
from forebay.loader.collate import rows_of
from forebay.loader.forms import FixedShape
from forebay.loader.sampling.batch_rule import StepLayouts

START, STOP, FIRST, COUNT, LONGEST = range(5)
"""The columns of `TokenForm.slots`. `FIRST` and `COUNT` select the sample's tokens, and `LONGEST`
is the largest count of its step."""
COPIED, FAILED, NOT_TOKENS, NOT_PADDED_ON_RIGHT = range(4)
"""What became of a sample in `fill_slots`."""


class TokenForm:
    """A `BatchForm` with a flat array for each of `fields`, which have a value for each token."""

    def __init__(
        self,
        layouts: StepLayouts,
        fields: dict[str, FixedShape],
        *,
        packs: bool,
        replaced: Container[str],
    ) -> None:
        """In the finished batch, the fields in `replaced` have a value for each sample instead."""
        self._fields, self._packs, self._replaced = fields, packs, replaced
        shapes, sample_edges, rows, columns, firsts, counts = layouts
        self._shapes: list[tuple[int, int]] = list(map(tuple, shapes.tolist()))
        heights, widths = shapes.T
        edges = np.concatenate([[0], np.cumsum(heights * widths)])
        self._edges: list[int] = edges.tolist()
        self._steps = steps = np.repeat(np.arange(len(shapes)), np.diff(sample_edges))
        longest = np.zeros(len(shapes), np.int64)
        np.maximum.at(longest, steps, counts)
        starts = edges[steps] + rows * widths[steps] + columns
        stops = np.append(starts[1:], edges[-1])
        self.slots = np.stack([starts, stops, firsts, counts, longest[steps]], axis=1)

    def arrays(self) -> list[FixedShape]:
        tokens = self._edges[-1]
        return [FixedShape((tokens, *token.shape), token.dtype) for token in self._fields.values()]

    def of_chunk(self, arrays: list[Array], samples: slice) -> list[Array]:
        return arrays

    def finish(self, arrays: list[Array], kept: Array | None) -> list[Array]:
        """A sample that failed leaves padding in a packed row. A row of its own is taken out."""
        if kept is None or self._packs:
            return arrays
        for step in np.unique(np.delete(self._steps, kept)).tolist():
            (height, width), start = self._shapes[step], self._edges[step]
            rows = kept[self._steps[kept] == step] - self._steps.searchsorted(step)
            for array in arrays:
                batch = array[start : start + height * width]
                batch = batch.reshape(height, width, *array.shape[1:])
                batch[: len(rows)] = batch[rows]
            self._shapes[step] = len(rows), width
        return arrays

    def cut(self, value: Any, ends: list[int]) -> list[Any]:
        batches: list[Any] = [{} for _ in ends]
        spans = [
            (slice(start, start + shape[0] * shape[1]), shape)
            for start, shape in zip(self._edges, self._shapes, strict=False)
        ]
        samples = list(map(slice, [0, *ends], ends))
        for name, values in value.items():
            if name not in self._replaced:
                token = self._fields[name].shape
                for batch, (span, shape) in zip(batches, spans, strict=True):
                    batch[name] = values[span].reshape(shape + token)
            else:
                for batch, rows in zip(batches, samples, strict=True):
                    batch[name] = rows_of(values, rows)
        pairs = zip(batches, samples, strict=True)
        return [batch if rows.stop > rows.start else None for batch, rows in pairs]


@leaf
def fill_slots(
    memory: Bytes,
    starts: Array,
    places: Array,
    slots: Array,
    pad_id: int,
    packs: bool,
    ids: Array,
    labels: Array,
    marks: Array,
    outcomes: Array,
) -> None:
    """Copy each sample whose outcome is `COPIED` to its slot, and pad the rest of every slot.

    `marks` gets the position ids if rows are packed, and else the attention mask. A sample's count
    in `slots` is lowered to the tokens that it kept.
    """
    for at in range(len(slots)):
        start, stop, count = slots[at, START], slots[at, STOP], 0
        if outcomes[at] == COPIED:
            first, end = slots[at, FIRST], start + slots[at, COUNT]
            record, attention = memory[starts[at] :], marks[start:end]
            if read_tokens(record, places[at], first, ids[start:end], labels[start:end], attention):
                count = _unpadded_length(attention)
                if count < 0 or (count == 0 and first == 0 and end > start):
                    outcomes[at], count = NOT_PADDED_ON_RIGHT, 0
            else:
                outcomes[at] = NOT_TOKENS
        slots[at, COUNT], end = count, start + count
        _fill(ids[end:stop], pad_id)
        _fill(labels[end:stop], IGNORED)
        if not packs:
            _fill(marks[end:stop], 0)
            continue
        labels[start] = IGNORED  # The previous sample's last token must not predict it.
        _count_up(marks[start:end])
        # A row may be longer than the model's positions go, so padding counts no further than the
        # samples do.
        longest = max(slots[at, LONGEST], 1)
        for restart in range(end, stop, longest):
            _count_up(marks[restart : min(restart + longest, stop)])


@leaf
def _unpadded_length(attention: Array) -> int:
    """The number of ones, or -1 if a zero comes before any of them."""
    ones = leading = 0
    for at in range(len(attention)):
        ones += attention[at]
    for at in range(ones):
        leading += attention[at]
    return ones if leading == ones else -1


@leaf
def _fill(values: Array, value: int) -> None:
    for at in range(len(values)):
        values[at] = value


@leaf
def _count_up(values: Array) -> None:
    for at in range(len(values)):
        values[at] = at
