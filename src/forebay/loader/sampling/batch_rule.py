"""The arguments that let batches differ in size, and the layout of one such batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from forebay._system.arrays import Array
from forebay._system.options import check_int, choice
from forebay.errors import UsageError

GROUPED_BY = "max_tokens", "pack_to", "buckets"
_MOST_TOKENS, _LONGEST_SIDE = 2**31 - 1, 2**16


class BatchLayout(NamedTuple):
    """Where the samples of a batch go. The arrays are int64, with an entry for each sample."""

    shape: tuple[int, int]
    """The batch's rows and width in tokens, or the height and width of its bucket."""
    rows: Array
    columns: Array
    firsts: Array
    counts: Array
    """Tokens `first` to `first + count` of a sample go to its row, from its column on.

    Samples come row by row, and follow each other without gaps. An image is one token of its row.
    """


class StepLayouts(NamedTuple):
    """The layouts of consecutive steps, one after another."""

    shapes: Array
    """Steps×2. A step with no sample has zeros."""
    edges: Array
    """Where each step's samples start in the arrays below, and where the last step's stop."""
    rows: Array
    columns: Array
    firsts: Array
    counts: Array

    def of_step(self, number: int) -> BatchLayout:
        part = slice(self.edges.item(number), self.edges.item(number + 1))
        arrays = self.rows[part], self.columns[part], self.firsts[part], self.counts[part]
        return BatchLayout(tuple(self.shapes[number].tolist()), *arrays)


@dataclass(frozen=True)
class BatchRule:
    """The checked values of the `Loader` arguments of the same names."""

    max_tokens: int | None = None
    pack_to: int | None = None
    overflow: str = "raise"
    buckets: tuple[tuple[int, int], ...] | None = None
    pad: int | None = None
    shuffle: bool = False

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "BatchRule":
        names = *GROUPED_BY, "pad"
        given = {name: arguments[name] for name in names if arguments[name] is not None}
        if len(given) > 1:
            raise UsageError(
                f"{' and '.join(f'{name}=' for name in given)} each decide the shape of a batch. "
                "Pass only one of them."
            )
        checked: dict[str, Any] = {
            name: _buckets(value) if name == "buckets" else check_int(name, value, 1, _MOST_TOKENS)
            for name, value in given.items()
        }
        overflow = choice("overflow", arguments["overflow"], ["raise", "truncate", "split", "skip"])
        rule = cls(**checked, overflow=overflow, shuffle=bool(arguments["shuffle"]))
        if overflow != "raise" and not rule.token_limit:
            raise UsageError(
                "overflow= says what to do with a sample that is longer than max_tokens= or "
                "pack_to=. Pass one of those, or leave it out."
            )
        if rule.max_tokens and arguments["batch_size"] != 1:
            raise UsageError(
                "max_tokens= decides how many samples each batch has, so it cannot go with "
                f"batch_size={arguments['batch_size']}.\nLeave batch_size out, or use pack_to= "
                "for a fixed number of rows."
            )
        return rule

    @property
    def token_limit(self) -> int | None:
        """The most tokens in a row, if the batches are of tokens."""
        return self.max_tokens or self.pack_to

    @property
    def grouped_by(self) -> str | None:
        """The name of the argument by which samples are grouped by size, if there is one."""
        return next((name for name in GROUPED_BY if getattr(self, name)), None)


def _buckets(value: Any) -> tuple[tuple[int, int], ...]:
    try:
        sides = np.asarray(value)
    except (TypeError, ValueError):
        sides = np.asarray(None)
    is_pairs = sides.dtype.kind in "iu" and sides.shape[1:] == (2,) and len(sides)
    if not (is_pairs and sides.min() >= 1 and sides.max() <= _LONGEST_SIDE):
        raise UsageError(
            "buckets must be a list of (height, width) in pixels, such as "
            f"[(512, 512), (448, 576)], not {value!r:.200}."
        )
    buckets = tuple((height, width) for height, width in sides.tolist())
    by_ratio: dict[float, tuple[int, int]] = {}
    for bucket in buckets:
        if (other := by_ratio.get(ratio := bucket[0] / bucket[1])) is not None:
            raise UsageError(
                f"The buckets {other} and {bucket} have the same aspect ratio, so one of them "
                "would get no image.\nLeave one out."
            )
        by_ratio[ratio] = bucket
    return buckets
