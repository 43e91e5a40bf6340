"""Apply a run of fused transforms to one sample that is already decoded whole."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from forebay._keyed import derive
from forebay._system.arrays import Array
from forebay.data.spec import Path, Role
from forebay.errors import UsageError
from forebay.media import program16
from forebay.transforms._dialects import matches_originals
from forebay.transforms._draws import DrawnViews
from forebay.transforms._enclosing import Closing, Opening
from forebay.transforms._floats import Normalize, ToTensor, Unchanged
from forebay.transforms._forms import Foreign, as_numpy, as_planes, is_tensor, laid_out
from forebay.transforms._fused import Fused
from forebay.transforms._pasted.tv_tensors import type_of
from forebay.transforms._sample import Sample, at_path
from forebay.transforms._unmarked import refuse_unmarked_flow


def apply_fused(run: Fused, sample: Sample, key: Array, *, leaves_ending: bool = False) -> None:
    """Transform the sample in place. `key` is an array of its one key.

    With `leaves_ending`, images of uint8 stay so, and the sample lists them as `unscaled`.
    """
    originals = (entry.original for entry in run.entries if entry.original)
    is_usual = all(each.adapter.suits_sample(each.function, sample) for each in originals)
    if run.active and is_usual:
        sample.find_image_in_dict()
    if not (is_usual and _suits(run, sample)):
        _apply_originals(run, sample, key)
        return
    if not (run.active or run.stacks):
        sample.values = {path: _planes_only(value) for path, value in sample.values.items()}
        return
    fields = sample.fields
    pixels = {p: _pixels(run, sample, p) for p, field in fields.items() if field.role.has_pixels}
    if not pixels:
        raise UsageError(f"{run} needs an image in the sample, to know its size.")
    if normalize := next((e.step for e in run.active if isinstance(e.step, Normalize)), None):
        for path in sample.paths(Role.IMAGE):
            normalize._check_floats(pixels[path])
    sizes = {path: np.array([value.shape[-2:]]) for path, value in pixels.items()}
    rows = {p: [laid_out(sample.values[p])] for p in fields if fields[p].role.has_points}
    images = sample.paths(Role.IMAGE)
    image_type = type_of(_as_given(sample, images[0]) if images else None)
    if leaves_ending and all(pixels[p].ndim == 3 + fields[p].timed for p in images):
        formats = {p: (fields[p], pixels[p].shape[-3], pixels[p].dtype) for p in images}
        sample.unscaled = run.unscaled(formats)
        run = run.without_ending if sample.unscaled else run
    draws = DrawnViews([run], fields, key, sizes, rows, image_type)
    draws.check(0)
    if moving := next((entry for entry in run.active if entry.step._moves), None):
        image = next(iter(pixels.values()))
        if not sample.is_marked and not moving.original and draws.is_mirrored(0):
            refuse_unmarked_flow(image)
        unmarked, kind = sample.unmarked(), (math.prod(image.shape[-3:-2]), image.dtype)
        sample.follow({p: v for p, (v,) in draws.move_unmarked(unmarked, 0, kind).items()})
    for path, value in pixels.items():
        (sample.values[path],) = draws.transform(path, 0, value, reserve=sample.reserve)
    run.set_points(sample, draws.moved_points(rows)[0], 0)


def _apply_originals(run: Fused, sample: Sample, key: Array) -> None:
    entries = iter(run.entries)
    for entry in entries:
        if not entry.original:
            apply_fused(Fused([entry]), sample, key)
            continue
        entry.original.apply(sample, derive(key, entry.number), as_given=True)
        if isinstance(entry.step, Opening):
            next(inner for inner in entries if isinstance(inner.step, Closing))


def _suits(run: Fused, sample: Sample) -> bool:
    """Whether the translations would match their originals on this sample."""
    if not any(entry.original for entry in run.entries):
        return True
    for path in sample.paths(Role.IMAGE):
        value = _as_given(sample, path)
        if isinstance(value, Image.Image) and value.mode not in ("RGB", "L"):
            return False
        if is_tensor(value) and (
            str(value.dtype) not in ("torch.uint8", "torch.float32")
            or value.ndim > 3 + sample.fields[path].timed
        ):
            return False
        if not matches_originals(run.entries, value) or not _has_pixels_for(run, sample, path):
            return False
        if isinstance(value, np.ndarray) and not sample.is_marked and _reads_arrays(run):
            return value.dtype == np.uint8 and value.shape[2:] in ((), (1,), (3,), (4,))
    return True


def _has_pixels_for(run: Fused, sample: Sample, path: Path) -> bool:
    """Whether each translation that needs opaque uint8 RGB would get that."""
    if not any(getattr(entry.step, "_needs_rgb_bytes", False) for entry in run.entries):
        return True
    if isinstance(image := _as_given(sample, path), Image.Image):
        return image.mode == "RGB" and image.info.get("transparency") is None
    planes = laid_out(sample.values[path])
    is_rgb = getattr(planes, "shape", ())[-3:-2] == (3,)
    return is_rgb and str(planes.dtype) in ("uint8", "torch.uint8")


def _reads_arrays(run: Fused) -> bool:
    """Whether the run starts with a pasted conversion, which reads any array as H×W×C."""
    first = run.entries[0]
    return bool(first.original) and isinstance(first.step, ToTensor | Unchanged)


def _pixels(run: Fused, sample: Sample, path: Path) -> Array:
    value, field = laid_out(sample.values[path]), sample.fields[path]
    if isinstance(value, Mapping):
        raise UsageError(f"{run} finds no fb.Image or fb.Mask among {list(value)}.")
    if field.is_raster and (planes := as_numpy(value)).dtype in program16.DTYPES:
        return planes.reshape(-1, *planes.shape[-2:])
    return as_numpy(value) if field.role is Role.MASK else as_planes(value, run, 3 + field.timed)


def _as_given(sample: Sample, path: Path) -> Any:
    """An image as the dataset or the last function gave it, or `None` once we have changed it."""
    stored = sample.values[path]
    if not isinstance(stored, Foreign):
        return None
    # The sample holds a marked tensor as an array, and its tree still has the tensor.
    if sample.is_wrapped and stored.lay_out is np.asarray:
        marked = at_path(sample.tree, path)
        return marked if is_tensor(marked) else stored.value
    return stored.value


def _planes_only(value: Any) -> Any:
    """Drop the Pillow image, which no function may get after a conversion to a tensor."""
    if isinstance(value, Foreign) and not is_tensor(value.value):
        return Foreign(laid_out(value), np.asarray, value.is_ours)
    return value
