import dataclasses
import math
import sys
from collections.abc import Sequence
from typing import Any, ClassVar

from forebay._system.options import check_int, real
from forebay.errors import UsageError
from forebay.transforms._crops import RandomResizedCrop
from forebay.transforms._floats import ToTensor, Unchanged
from forebay.transforms._pasted import timm_augment, timm_crops
from forebay.transforms._pasted.adapter import Adapter
from forebay.transforms._pasted.timm_augment import FULL_MAGNITUDE, LEVELS, Hparams, Op
from forebay.transforms._pasted.torchvision import adapt_filters
from forebay.transforms._pasted.tv_tensors import ImageType
from forebay.transforms._recorded import Fill
from forebay.transforms._step import Step, bounds, checked_fill, title

_OPERATIONS_MODULE = "timm.data.auto_augment"


class Timm(Adapter):
    """The adapter for timm, whose transforms take one image and use torchvision on tensors."""

    module, prefers_pillow, need_tensors = "timm.data", True, ("RandomErasing",)
    forms: ClassVar = dict.fromkeys(("MaybePILToTensor", "MaybeToTensor", "ToTensor"), "tensor")

    def translate(self, step: Any) -> Any:
        try:
            return _translated(step)
        except AttributeError as error:
            raise UsageError(f"this version of timm's has no {error.name}") from error

    def adapt(self, ours: Any, step: Any, image_type: ImageType) -> None:
        adapt_filters(ours, step, image_type, getattr(step, "fill", None))


def _translated(step: Any) -> Any:
    match name := type(step).__name__:
        case "MaybePILToTensor":
            return Unchanged()
        case "MaybeToTensor":
            return ToTensor()
        case "Mixup":
            return timm_augment.Mixup.of(step)
        case "RandomResizedCropAndInterpolation" if isinstance(step.interpolation, list | tuple):
            return timm_crops.RandomResizedCropAndInterpolation(
                step.size, step.scale, step.ratio, interpolations=tuple(step.interpolation)
            )
        case "RandomResizedCropAndInterpolation":
            return RandomResizedCrop(step.size, step.scale, step.ratio, step.interpolation)
        case "ResizeKeepRatio" | "CenterCropOrPad" | "RandomCropOrPad" | "TrimBorder":
            ours = getattr(timm_crops, name)
            return ours(*(getattr(step, field.name) for field in dataclasses.fields(ours)))
        case "RandAugment":
            return _rand_augment(step)
        case "AutoAugment":
            ops = _ops(step, [op for policy in step.policy for op in policy])
            return timm_augment.AutoAugment(*ops, tuple(map(len, step.policy)))
        case "RandomErasing":
            return _erasing(step)
        case "AugMixAugment":
            raise UsageError("it blends several augmented copies, and forebay keeps only one")
        case "RandomResizedCropToSequence" | "ResizeToSequence":
            raise UsageError("forebay has no transforms for NaFlex's sequences")
        case "Patchify":
            raise UsageError("it makes patches, and forebay's transforms make images")
    raise UsageError("forebay has no such transform")


def _rand_augment(step: Any) -> Step:
    weights, most = step.choice_weights, None
    if weights is not None:
        weights = tuple(real(title(step, "weight"), weight, 0) for weight in weights)
        if len(weights) != len(step.ops):
            raise UsageError("it needs one weight for each operation")
        most = sum(map(bool, weights))
    layers = check_int(title(step, "num_layers"), step.num_layers, 0, most)
    return timm_augment.RandAugment(*_ops(step, step.ops), layers, weights)


def _ops(step: Any, ops: Sequence[Any]) -> tuple[tuple[Op, ...], Hparams]:
    if not len(ops):
        raise UsageError("it has no operations")
    checked = tuple(_op(step, op) for op in ops)
    shared = {_hparams(step, op) for op in ops}
    if len(shared) > 1:
        raise UsageError("its operations differ in their hparams")
    if any(op.name in ("TranslateX", "TranslateY") for op in ops):
        real(title(step, "translate_const"), ops[0].hparams.get("translate_const"))
    return checked, shared.pop()


def _op(step: Any, op: Any) -> Op:
    if type(op).__module__ != _OPERATIONS_MODULE:
        raise UsageError(f"its operation {type(op).__name__} is not timm's")
    if op.name not in LEVELS:
        raise UsageError(f"forebay has no operation {op.name}")
    timm = sys.modules[_OPERATIONS_MODULE]
    for kind, table in (("aug_fn", timm.NAME_TO_OP), ("level_fn", timm.LEVEL_TO_ARG)):
        function = getattr(op, kind)
        # The tables themselves may have been given a user's function.
        is_timms = not function or getattr(function, "func", function).__module__ == timm.__name__
        if function is not table[op.name] or not is_timms:
            raise UsageError(f"the {kind} of its {op.name} is not timm's own")
    if unknown := sorted(set(op.kwargs) - {"fillcolor", "resample"}):
        raise UsageError(f"its {op.name} has the argument {unknown[0]}")
    return op.name, real(title(step, "p"), op.prob), real(title(step, "magnitude"), op.magnitude)


def _hparams(step: Any, op: Any) -> Hparams:
    fill, deviation = op.kwargs.get("fillcolor"), op.magnitude_std
    if isinstance(fill, int) and fill:
        raise UsageError("Pillow takes one number for a fill as red; give img_mean three")
    return Hparams(
        timm_crops.filter_names(step, op.kwargs.get("resample")),
        Fill.of(checked_fill(step, fill)).image,
        math.inf if deviation == math.inf else real(title(step, "mstd"), deviation, 0),
        real(title(step, "mmax"), op.magnitude_max or FULL_MAGNITUDE, 0),
        real(title(step, "translate_const"), op.hparams.get("translate_const", 0)),
        real(title(step, "translate_pct"), op.hparams.get("translate_pct", Hparams.translate_pct)),
    )


def _erasing(step: Any) -> Step:
    """Translate `RandomErasing`. `num_splits` is ignored, as it applies only to whole batches."""
    least = check_int(title(step, "min_count"), step.min_count, 0)
    return timm_augment.RandomErasing(
        real(title(step, "probability"), step.probability, 0, 1),
        bounds(title(step, "area"), (step.min_area, step.max_area), 0, math.inf),
        bounds(title(step, "aspect"), sorted(map(math.exp, step.log_aspect_ratio)), 1e-6, 1e6),
        "random" if step.per_pixel else "colour" if step.rand_color else (0.0,),
        (least, check_int(title(step, "max_count"), step.max_count, least)),
    )
