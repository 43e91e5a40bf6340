"""Expand the compact features in a pack, one float32 for each feature or token, for a network."""

import math
from dataclasses import dataclass

import numpy as np

from forebay._system.arrays import Array
from forebay._system.jit import leaf
from forebay.data.codecs.row import RowCodec
from forebay.data.spec import Spec
from forebay.data.tables.schema import TableSpec

_VALUE, _SLOT, _RAMP, _CYCLE, _BAG = range(5)
_KINDS = dict.fromkeys(("one-hot", "bucketize", "embedding"), _SLOT)
_KINDS |= {"piecewise": _RAMP, "cycle": _CYCLE, "tokens": _BAG, "calendar": _BAG}


def stored_spec(spec: TableSpec) -> Spec:
    width = sum(feature.stored_width for feature in spec.features.inputs)
    features = RowCodec.new_field("x", dtype="float32", shape=(width,))
    target = RowCodec.new_field("y", dtype="int64" if spec.classes else "float32")
    return Spec((features, target))


@dataclass(frozen=True, eq=False)
class Expander:
    """Expands stored rows into dense inputs, such as one-hot and piecewise encodings."""

    spec: TableSpec
    layout: Array
    """For each part of a wide row: its stored number, its kind, its width and its start."""
    width: int

    @classmethod
    def of(cls, spec: TableSpec, *, embeds: bool = False) -> "Expander":
        """With `embeds`, features that have an embedding are not widened. Their numbers come last
        as they are, after each piecewise feature's position among its boundaries."""
        rows, piecewise, looked_up, width, first = [], [], list[int](), 0, 0
        for feature in spec.features.inputs:
            numbers = range(first, first := first + feature.stored_width)
            if embeds and spec.embedded(feature):
                looked_up += numbers
                continue
            kind = _KINDS.get(feature.type, _VALUE)
            rows += [(number, kind, spec.width(feature), width) for number in numbers]
            width += spec.width(feature)
            if embeds and kind == _RAMP:
                piecewise.append(numbers[0])
        rows += [(number, _VALUE, 1, at) for at, number in enumerate(piecewise + looked_up, width)]
        return cls(spec, np.array(rows, np.int64), width + len(piecewise) + len(looked_up))

    def __call__(self, compact: Array, out: Array | None = None) -> Array:
        """N×stored numbers to N×width."""
        out = np.empty((len(compact), self.width), np.float32) if out is None else out
        _expand(compact, self.layout, out)
        return out


@leaf
def _expand(compact: Array, layout: Array, out: Array) -> None:
    for row in range(len(compact)):
        wide = out[row]
        for at in range(len(wide)):
            wide[at] = 0
        for part in range(len(layout)):
            kind, width, start = layout[part, 1], layout[part, 2], layout[part, 3]
            value = compact[row, layout[part, 0]]
            if kind == _VALUE:
                wide[start] = value
            elif not 0 <= value < 1 << 24:
                continue
            elif kind == _SLOT:
                wide[start + min(int(value), width - 1)] = 1
            elif kind == _BAG and value >= 1:
                wide[start + (int(value) - 1) % width] = 1
            elif kind == _CYCLE:
                knots, beyond = width - 2, value - int(value)
                wide[start + int(value) % knots] = 1 - beyond
                wide[start + (int(value) + 1) % knots] = beyond
                wide[start + knots] = math.sin(2 * math.pi * value / knots)
                wide[start + knots + 1] = math.cos(2 * math.pi * value / knots)
            elif kind == _RAMP and value <= width:
                for at in range(int(value)):
                    wide[np.uint64(start + at)] = 1
                if value < width:
                    wide[start + int(value)] = value - int(value)
