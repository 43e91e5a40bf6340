"""The arguments that let batches differ in size, and the layout of one such batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from forebay._system.arrays import Array
from forebay._system.options import check_int, choice
from forebay.errors import UsageError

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
        names = "max_tokens", "pack_to", "buckets", "pad"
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
        names = "max_tokens", "pack_to", "buckets"
        return next((name for name in names if getattr(self, name)), None)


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
                f"The buckets {other} and {bucket} have the same aspect ratio, so the second would "
                "get no image.\nLeave one of them out."
            )
        by_ratio[ratio] = bucket
    return buckets


def nearest_bucket(sizes: Array, buckets: tuple[tuple[int, int], ...]) -> Array:
    """For N×2 heights and widths, the number of the bucket whose aspect ratio is nearest.

    Ratios are compared by their quotient, so that tall and wide images are treated alike. An image
    that is halfway between two buckets goes to the wider one.
    """
    heights, widths = np.array(buckets, np.float64).T
    by_ratio = np.argsort(heights / widths)
    heights, widths = heights[by_ratio], widths[by_ratio]
    # Squares need no logarithm or root, whose last bit could differ between two ranks' machines.
    borders = heights[:-1] * heights[1:] / (widths[:-1] * widths[1:])
    squares = np.square(np.maximum(sizes, 1), dtype=np.float64)
    return by_ratio[np.searchsorted(borders, squares[:, 0] / squares[:, 1])]
