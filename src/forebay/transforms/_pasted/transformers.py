"""The adapter for transformers' image processors, and for whole processors that hold one.

Hundreds of processors have the same attributes and do different things with them. So a processor is
translated only if every method that a call can reach is one whose code forebay knows.
"""

import inspect
import json
from typing import Any

import numpy as np

from forebay._system.options import check_int, real
from forebay.errors import UsageError
from forebay.transforms._pasted.adapter import Adapter
from forebay.transforms._pasted.transformers_steps import ImageProcessor
from forebay.transforms._pasted.tv_tensors import full_name
from forebay.transforms._step import LONGEST_SIDE

_IMAGE_PROCESSOR = "transformers.image_processing_utils.BaseImageProcessor"
_WHOLE_PROCESSOR = "transformers.processing_utils.ProcessorMixin"
_SIZE = "transformers.image_utils.SizeDict"
_PILLOW = "transformers.image_processing_backends.PilBackend"
_TORCHVISION = "transformers.image_processing_backends.TorchvisionBackend"
_CONVNEXT = (
    "transformers.models.convnext.image_processing_convnext.ConvNextImageProcessor",
    "transformers.models.convnext.image_processing_pil_convnext.ConvNextImageProcessorPil",
)
# These have methods of their own only for segmentation maps, which a transform never gives them.
_WITH_MAPS = (
    "transformers.models.beit.image_processing_beit.BeitImageProcessor",
    "transformers.models.beit.image_processing_pil_beit.BeitImageProcessorPil",
    "transformers.models.mobilenet_v2.image_processing_mobilenet_v2.MobileNetV2ImageProcessor",
    "transformers.models.mobilenet_v2.image_processing_pil_mobilenet_v2.MobileNetV2ImageProcessorPil",
)
# From this size on, ConvNeXt's processor resizes to a square and does not crop.
_CONVNEXT_UNCROPPED = 384
# Each backend's filter for Pillow's constants.
_FILTERS = {
    _PILLOW: {0: "nearest", 2: "bilinear", 3: "bicubic"},
    _TORCHVISION: {0: "torch nearest-exact", 2: "bilinear", 3: "bicubic across first"},
}
# No call of a processor reaches these methods.
_NOT_CALLED = ("__init__", "__repr__", "to_dict", "save_pretrained")


class Transformers(Adapter):
    """A processor gives its `pixel_values` for one image, or a dict if it makes more than those."""

    module, prefers_pillow = "transformers", True

    def owns(self, kind: type) -> bool:
        """Subclasses count too, since they are called in the same way."""
        if whole := _base(kind, _WHOLE_PROCESSOR):
            attributes = getattr(kind, "get_attributes", lambda: getattr(kind, "attributes", ()))
            return kind is not whole and "image_processor" in attributes()
        return _base(kind, _IMAGE_PROCESSOR) is not None

    def is_plain(self, value: Any) -> bool:
        """Models and tokenizers are of this package too, and are more than their attributes."""
        kind = type(value)
        return _is_in_library(kind.__module__) and (self.owns(kind) or full_name(kind) == _SIZE)

    def contents(self, step: Any) -> list[Any]:
        return []

    def may_move(self, kind: type) -> bool:
        return True

    def form_after(self, step: Any) -> str:
        return "tensor"

    def translate(self, step: Any) -> Any:
        if _base(type(step), _WHOLE_PROCESSOR):
            _check_only_forwards(step)
            step = step.image_processor
        if not (backend := _base(type(step), _PILLOW, _TORCHVISION)):
            raise UsageError("it is built on neither the Pillow nor the torchvision backend")
        convnext = _base(type(step), *_CONVNEXT)
        _check_methods(step, convnext or _base(type(step), *_WITH_MAPS) or backend)
        for name in ("do_pad", "device", "input_data_format"):
            if getattr(step, name, None):
                raise UsageError(f"it has {name}={getattr(step, name)}")
        fields: dict[str, Any] = {"pads_more_before": full_name(backend) == _PILLOW}
        if getattr(step, "do_resize", None):
            fields |= _convnext_resize(step) if convnext else _resize(step)
            fields["interpolation"] = _filter(step, _FILTERS[full_name(backend)])
        if getattr(step, "do_center_crop", None):
            fields["crops"] = (*fields.get("crops", ()), _crop(step))
        return ImageProcessor(**fields, scaling=_scaling(step))

    def settings(self, step: Any) -> str:
        """A constructor takes only `**kwargs`, and so a run cannot find these by itself."""
        step = getattr(step, "image_processor", step)
        values = ((name, getattr(step, name, None)) for name in sorted(_options(step)))
        given = {
            name: dict(value) if full_name(type(value)) == _SIZE else value
            for name, value in values
            if value is not None
        }
        return json.dumps(given, default=lambda value: type(value).__name__)

    def call(self, step: Any, *given: Any, **options: Any) -> Any:
        (image,) = given
        if _base(type(step), _WHOLE_PROCESSOR):
            made = step(images=image, return_tensors="pt", **options)
        else:
            made = step(image, return_tensors="pt", **options)
        if not hasattr(made, "items"):
            return made
        # A processor takes a clip's frames for a batch, and so that axis stays.
        is_clip = getattr(image, "ndim", 0) == 4
        values = {name: value if is_clip else _unbatched(value) for name, value in made.items()}
        return values["pixel_values"] if values.keys() == {"pixel_values"} else values


def _unbatched(value: Any) -> Any:
    """Drop the axis of a batch of one. Some processors have their patches there instead."""
    has_axis = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return value[0] if has_axis and len(value) == 1 else value


def _base(kind: type, *names: str) -> type | None:
    return next((base for base in kind.__mro__ if full_name(base) in names), None)


def _options(step: Any) -> set[str]:
    return set(getattr(getattr(step, "valid_kwargs", None), "__annotations__", ()))


def _is_in_library(module: Any) -> bool:
    return str(module).partition(".")[0] == "transformers"


def _check_methods(step: Any, known: type) -> None:
    """Raise unless the processor has the methods of the class `known`, as transformers made it."""
    if not _is_in_library(type(step).__module__):
        raise UsageError("its class is not one of transformers' own")
    for name in dir(known):
        member = inspect.getattr_static(known, name)
        is_method = callable(member) and not isinstance(member, type)
        if name in _NOT_CALLED or not is_method or member is vars(object).get(name):
            continue
        if inspect.getattr_static(step, name) is not member:
            raise UsageError(f"it has a method {name} of its own")
        # `functools.wraps` copies a function's `__module__`, and not its globals.
        home = getattr(member, "__globals__", {}).get("__name__")
        if not _is_in_library(home or getattr(member, "__module__", "")):
            raise UsageError(f"its method {name} was replaced")


def _check_only_forwards(step: Any) -> None:
    """Raise unless a whole processor gives images to its image processor with no options."""
    _check_methods(step, _base(type(step), _WHOLE_PROCESSOR) or object)
    defaults = getattr(getattr(step, "valid_processor_kwargs", None), "_defaults", {})
    options = {*defaults.get("images_kwargs", ()), *defaults.get("common_kwargs", ())}
    # A processor also takes defaults for images from the arguments of its tokenizer.
    arguments = getattr(getattr(step, "tokenizer", None), "init_kwargs", {})
    options |= arguments.keys() & _options(step.image_processor)
    if options := options - {"return_tensors"}:
        raise UsageError(f"it gives its image processor the option {min(options)}")


def _sides(step: Any, name: str) -> dict[str, int]:
    try:
        given = dict(getattr(step, name, None))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise UsageError(f"its {name} is not a dict") from None
    return {k: check_int(f"its {k}", side, 1, LONGEST_SIDE) for k, side in given.items() if side}


def _resize(step: Any) -> dict[str, Any]:
    size = _sides(step, "size")
    if size.keys() == {"height", "width"}:
        return {"size": (size["height"], size["width"])}
    if size.keys() == {"max_height", "max_width"}:
        return {"within": (size["max_height"], size["max_width"])}
    if size.keys() - {"longest_edge"} == {"shortest_edge"}:
        return size
    raise UsageError(f"forebay has no resize to {size}")


def _convnext_resize(step: Any) -> dict[str, Any]:
    if not (side := _sides(step, "size").get("shortest_edge")):
        raise UsageError("its size has no shortest_edge")
    if side >= _CONVNEXT_UNCROPPED:
        return {"size": (side, side)}
    share = real("its crop_pct", step.crop_pct, side / LONGEST_SIDE, side)
    return {"shortest_edge": int(side / share), "crops": ((side, side),)}


def _filter(step: Any, filters: dict[int, str]) -> str:
    if (resample := getattr(step, "resample", None)) is None:
        return "bilinear"
    if not isinstance(resample, int) or resample not in filters:
        raise UsageError(f"forebay has no filter for resample={resample!r}")
    return filters[resample]


def _crop(step: Any) -> tuple[int, int]:
    if (size := _sides(step, "crop_size")).keys() != {"height", "width"}:
        raise UsageError("its crop_size is not a height and a width")
    return size["height"], size["width"]


def _scaling(step: Any) -> tuple[tuple[float, float], ...]:
    """Rescaling and normalizing as one mean and deviation, for pixels from 0 to 1."""
    rescales, normalizes = (getattr(step, name, None) for name in ("do_rescale", "do_normalize"))
    if not (rescales or normalizes):
        return ()
    white = 255 * (real("its rescale_factor", step.rescale_factor) if rescales else 1)
    means, deviations = [0.0], [1.0]
    if normalizes:
        means, deviations = (
            [real(f"its {name}", value) for value in np.ravel(getattr(step, name, ())).tolist()]
            for name in ("image_mean", "image_std")
        )
    if not white or 0 in deviations or not {len(means), len(deviations)} <= {1, 3}:
        raise UsageError("its rescale_factor, image_mean and image_std do not fit RGB")
    pairs = np.transpose(np.broadcast_arrays(means, deviations)) / white
    return tuple(map(tuple, pairs.tolist()))
