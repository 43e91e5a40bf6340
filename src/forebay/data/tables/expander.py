"""A pack keeps one float32 for each feature. This widens those into what a network takes."""

from dataclasses import dataclass

import numpy as np

from forebay._system.arrays import Array
from forebay._system.jit import leaf
from forebay.data.codecs.row import RowCodec
from forebay.data.spec import Spec
from forebay.data.tables.schema import TableSpec

_VALUE, _SLOT, _RAMP = range(3)
_KINDS = {"one-hot": _SLOT, "bucketize": _SLOT, "piecewise": _RAMP}


def stored_spec(spec: TableSpec) -> Spec:
    features = RowCodec.new_field("x", dtype="float32", shape=(len(spec.features.inputs),))
    target = RowCodec.new_field("y", dtype="int64" if spec.classes else "float32")
    return Spec((features, target))


@dataclass(frozen=True, eq=False)
class Expander:
    spec: TableSpec
    layout: Array
    """For each feature, its kind and its width."""

    @classmethod
    def of(cls, spec: TableSpec) -> "Expander":
        rows = [(_KINDS.get(f.type, _VALUE), spec.width(f)) for f in spec.features.inputs]
        return cls(spec, np.array(rows, np.int64))

    @property
    def width(self) -> int:
        return int(self.layout[:, 1].sum())

    def __call__(self, compact: Array, out: Array | None = None) -> Array:
        """N×features to N×width."""
        out = np.empty((len(compact), self.width), np.float32) if out is None else out
        _expand(compact, self.layout, out)
        return out


@leaf
def _expand(compact: Array, layout: Array, out: Array) -> None:
    for row in range(len(compact)):
        wide, start = out[row], 0
        for at in range(len(wide)):
            wide[at] = 0
        for feature in range(len(layout)):
            kind, width, value = layout[feature, 0], layout[feature, 1], compact[row, feature]
            if kind == _VALUE:
                wide[start] = value
            elif kind == _SLOT:
                if 0 <= value < width:
                    wide[start + int(value)] = 1
            elif 0 <= value <= width:
                for at in range(int(value)):
                    wide[np.uint64(start + at)] = 1
                if value < width:
                    wide[start + int(value)] = value - int(value)
            start += width
