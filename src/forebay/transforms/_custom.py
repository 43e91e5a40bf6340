"""The user's own callables as steps of a transform list."""

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from forebay._system.arrays import Array
from forebay.errors import UsageError
from forebay.media.images import pillow_array


@dataclass(frozen=True)
class OnPIL:
    """Give `function` a Pillow image in place of a tensor.

        T.OnPIL(lambda image: image.rotate(5))

    It may return an image, an array or a tensor, and gets a generator if it takes `rng=`.
    """

    function: Callable[..., Any]

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise UsageError(f"OnPIL needs a function, not {self.function!r}.")


def channels_first(value: Any) -> Any:
    """A Pillow image, or a numpy array that is H×W×C, as C×H×W. Anything else stays as it is."""
    if isinstance(value, Image.Image):
        value = np.atleast_3d(pillow_array(value))
    if not isinstance(value, np.ndarray) or value.ndim != 3:
        return value
    first, _, last = value.shape
    interleaved = last in (1, 3, 4) or (first not in (1, 3, 4) and last < first)
    return value.transpose(2, 0, 1) if interleaved else value


def as_planes(value: Any, step: object) -> Array:
    """What one of forebay's steps works on: contiguous C×H×W, uint8 or float32."""
    if isinstance(value, Image.Image):
        value = channels_first(value)
    planes = np.asarray(value.detach() if hasattr(value, "detach") else value)
    if planes.ndim == 2:
        planes = planes[None]
    if (
        planes.ndim != 3
        or not planes.size
        or not (planes.dtype.kind == "f" or planes.dtype == "u1")
    ):
        raise UsageError(
            f"{step} needs an image of uint8 or floats, and got {type(value).__name__} "
            f"with shape {planes.shape} and dtype {planes.dtype}."
        )
    dtype = np.uint8 if planes.dtype == np.uint8 else np.float32
    return np.require(planes, dtype, ["C", "W"])


class Custom:
    """A callable, and how to call it."""

    def __init__(self, step: Callable[..., Any] | OnPIL, place: int, keeps_layout: bool) -> None:
        import torch  # Now, and not on a worker that a timeout is watching.

        self._from_numpy = torch.from_numpy
        self.place, self._keeps_layout = place, keeps_layout
        self._on_pil = isinstance(step, OnPIL)
        self.function = step.function if isinstance(step, OnPIL) else step
        self._is_v2 = type(self.function).__module__.startswith("torchvision.transforms.v2")
        try:
            signature = inspect.signature(getattr(self.function, "forward", self.function))
            self._takes_rng = "rng" in signature.parameters
        except ValueError:  # Built-in functions may have no signature.
            self._takes_rng = False

    def __str__(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def __call__(self, value: Any, key: Array) -> Any:
        return self._call(self._image(value) if self._on_pil else self._tensor(value), key)

    def on_fields(self, fields: dict[Any, Any], kinds: Mapping[Any, str], key: Array) -> Any:
        """Call it with a dict sample or, through `OnPIL`, with each of its images."""
        if self._on_pil and not self._is_v2:
            if "mask" in kinds.values() and type(self.function).__module__.startswith(
                "torchvision"
            ):
                raise UsageError(f"{self} is of torchvision's v1, which cannot move masks. Use v2.")
            images = (name for name in fields if kinds.get(name) == "image")
            return fields | {name: self(fields[name], key) for name in images}
        given = self._tensor(fields)
        if self._is_v2:  # It moves only those tensors that say what they are.
            wrappers = sys.modules["torchvision.tv_tensors"]
            given |= {n: getattr(wrappers, kinds[n].title())(given[n]) for n in kinds if n in given}
        if not isinstance(result := self._call(given, key), Mapping):
            raise UsageError(f"The transform {self} must return the dict that it is given.")
        return dict(result)

    def _call(self, value: Any, key: Array) -> Any:
        if self._takes_rng:
            result = self.function(value, rng=np.random.default_rng(int(key[0])))
        else:
            result = self.function(value)
        if result is None:
            raise UsageError(f"The transform {self} returned None. It must return the sample.")
        interleaved = isinstance(result, np.ndarray) and result.ndim == 3 and len(result) > 4
        return channels_first(result) if interleaved and not self._keeps_layout else result

    def _tensor(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: self._tensor(item) for name, item in value.items()}
        if isinstance(value, Image.Image):
            value = channels_first(value)
        if isinstance(value, np.ndarray):
            return self._from_numpy(np.require(value, None, ["C", "W"]))
        return value

    def _image(self, value: Any) -> Image.Image:
        if isinstance(value, Image.Image):
            return value
        planes = as_planes(value, f"OnPIL({self})")
        if planes.dtype != np.uint8:
            raise UsageError(f"OnPIL({self}) needs uint8. Put it before ToTensor and Normalize.")
        if len(planes) == 3:
            return Image.merge("RGB", list(map(Image.fromarray, planes)))
        return Image.fromarray(planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0))
