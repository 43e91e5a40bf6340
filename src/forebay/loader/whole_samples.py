"""Run a transform list on a sample that has been decoded whole."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay.data.marks import Picture, values_of
from forebay.errors import UsageError
from forebay.loader.collate import tuple_like
from forebay.media.resample import planar
from forebay.transforms._custom import channels_first
from forebay.transforms._plan import Kinds, Plans
from forebay.transforms._torchvision import as_given, suits


def transform_sample(plans: Plans, sample: Any, key: Array, kinds: Kinds | None = None) -> Any:
    """The steps move a sample's pictures, if it has any that are marked. Otherwise they get the
    first item of a tuple or list, or else the whole sample."""
    named, several = isinstance(sample, Mapping), isinstance(sample, tuple | list)
    fields = dict(sample) if named else dict(enumerate(sample if several else [sample]))
    if kinds is None:
        kinds = {name: v._field.role for name, v in fields.items() if isinstance(v, Picture)}
        fields |= values_of({name: fields[name] for name in kinds})
    else:
        fields |= {name: _planes(fields[name]) for name in kinds}
    if not (kinds or plans.has_views or plans.transform):
        return sample
    if any(plan.rest for plan in plans.each) and _has_tv_tensors(
        fields if kinds else sample[1:] if several else None
    ):
        raise UsageError(
            "The transform would leave the sample's boxes or masks behind.\n"
            "Apply it inside the data set, or mark pictures as fb.Image and fb.Mask."
        )
    if not kinds:
        value = sample if named else fields[0]
        if not (plans.has_views or suits(value, plans.transform)):
            plan = Plans(as_given(plans.transform), decodes=False).each[0]
            result = plan.finish(_copy(value), key)
            return tuple_like(sample, [result, *sample[1:]]) if several else result
        result = plans.arrange([plan.finish(_own(value), key) for plan in plans.each])
        return tuple_like(sample, [result, *sample[1:]]) if several else result
    views = [
        plan.finish_fields({name: _copy(v) for name, v in fields.items()}, kinds, key, named)
        for plan in plans.each
    ]
    if named and (plans.is_tuple or not plans.has_views):
        return plans.arrange(views)
    moved = fields | {
        name: plans.arrange([view[name] for view in views])
        for name in (kinds if plans.has_views else fields)
    }
    return moved if named else tuple_like(sample, list(moved.values())) if several else moved[0]


def _has_tv_tensors(value: Any) -> bool:
    if "torchvision.tv_tensors" not in sys.modules:
        return False
    if isinstance(value, Mapping | tuple | list):
        return any(map(_has_tv_tensors, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, sys.modules["torchvision.tv_tensors"].TVTensor)


def _planes(pixels: Array) -> Array:
    if pixels.ndim == 3 and pixels.shape[2] == 3 and pixels.dtype == np.uint8:
        return planar(np.require(pixels, None, ["C", "W"]))
    return channels_first(pixels)  # type: ignore[no-any-return]


def _copy(value: Any) -> Any:
    """A step may work in place, and the value may be the data set's own storage."""
    if isinstance(value, np.ndarray):
        return np.array(value, order="C")
    return value.clone() if hasattr(value, "clone") else value


def _own(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _copy(item) for name, item in value.items()}
    return _copy(channels_first(value) if isinstance(value, np.ndarray) else value)
