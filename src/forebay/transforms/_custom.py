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


@dataclass(frozen=True)
class Pasted:
    """A step of a pipeline that was written for torchvision, and what it would get there.

    `gets` is "pillow"; "either", for a Pillow image if the sample started as one; "tensor";
    "image", for v2's `tv_tensors.Image`; or "result", for just what the pasted step before it
    returned.
    """

    function: Callable[..., Any]
    gets: str


def library_of(step: Any) -> str:
    """Whose class this is: "v1", "v2" or "timm", or else nobody's."""
    if type(step).__name__ == "Sequential" and hasattr(step, "children"):
        return next(map(library_of, step.children()), "")
    modules = {
        "torchvision.transforms.v2": "v2",
        "torchvision.transforms": "v1",
        "timm.data": "timm",
    }
    return next(
        (name for start, name in modules.items() if type(step).__module__.startswith(start)), ""
    )


class Custom:
    """A callable, and how to call it."""

    def __init__(
        self, step: Callable[..., Any] | OnPIL | Pasted, place: int, keeps_layout: bool
    ) -> None:
        import torch  # Now, and not on a worker that a timeout is watching.

        self._from_numpy = torch.from_numpy
        self.place, self._keeps_layout = place, keeps_layout
        self._on_pil = isinstance(step, OnPIL)
        self.function = step.function if isinstance(step, OnPIL | Pasted) else step
        self.gets = step.gets if isinstance(step, Pasted) else "tensor"
        self.library = library_of(self.function)
        self.hands_on = False
        """Whether the next step takes the result just as it is."""
        try:
            signature = inspect.signature(getattr(self.function, "forward", self.function))
            self._takes_rng = "rng" in signature.parameters
        except ValueError:  # Built-in functions may have no signature.
            self._takes_rng = False

    def __str__(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    @property
    def may_move(self) -> bool:
        """Whether one of a library's steps may move pixels, as far as its name shows."""
        return not any(word in str(self) for word in ("Dtype", "Normalize", "Lambda", "Erasing"))

    def __call__(self, value: Any, key: Array, mode: str | None) -> tuple[Any, str | None]:
        """`mode` is Pillow's for the value, if in torchvision it would still be a Pillow image."""
        if self.gets != "result":
            value = self._given(value, mode)
        try:
            result = self._call(value, key)
        except (AttributeError, TypeError) as error:
            if hasattr(value, "detach"):
                error.add_note(
                    f"{self} got a C×H×W tensor. For a Pillow image, use T.OnPIL({self})."
                )
            raise
        mode = result.mode if isinstance(result, Image.Image) else None
        return result if self.hands_on else self._laid_out(result), mode

    def on_fields(self, fields: dict[Any, Any], kinds: Mapping[Any, str], key: Array) -> Any:
        """Call it with a dict sample or, if it knows only images, with each of those."""
        several = len(kinds) > 1 or "mask" in kinds.values()
        if self.library in ("v1", "timm") and several and not self._on_pil:
            raise UsageError(
                f"{self} cannot move a sample's pictures together. Use v2 of torchvision's "
                "transforms "
                f"or, if it moves no pixel, T.OnPIL({self})."
            )
        if self.library != "v2" and (self.library or self._on_pil):
            images = (name for name in fields if kinds.get(name) == "image")
            return fields | {name: self(fields[name], key, "RGB")[0] for name in images}
        given = self._tensor(fields)
        if self.library == "v2":  # It moves only those tensors that say what they are.
            wrappers = sys.modules["torchvision.tv_tensors"]
            given |= {n: getattr(wrappers, kinds[n].title())(given[n]) for n in kinds if n in given}
        if not isinstance(result := self._call(given, key), Mapping):
            raise UsageError(f"The transform {self} must return the dict that it is given.")
        images = (name for name in result if kinds.get(name) == "image")
        return dict(result) | {name: self._laid_out(result[name]) for name in images}

    def _call(self, value: Any, key: Array) -> Any:
        if self._takes_rng:
            result = self.function(value, rng=np.random.default_rng(int(key[0])))
        else:
            result = self.function(value)
        if result is None:
            raise UsageError(f"The transform {self} returned None. It must return the sample.")
        return result

    def _laid_out(self, result: Any) -> Any:
        """Channels first. A Pillow image keeps its bands, as it does in torchvision."""
        if isinstance(result, Image.Image):
            bands = np.array(result.convert("L") if result.mode == "1" else result)
            return np.atleast_3d(bands).transpose(2, 0, 1)
        interleaved = isinstance(result, np.ndarray) and result.ndim == 3 and len(result) > 4
        return channels_first(result) if interleaved and not self._keeps_layout else result

    def _given(self, value: Any, mode: str | None) -> Any:
        may_be_pillow = isinstance(value, Image.Image) or (
            getattr(value, "ndim", 0) == 3 and str(value.dtype).endswith("uint8")
        )
        wants_pillow = self.gets == "pillow" or (self.gets == "either" and mode)
        if self._on_pil or (wants_pillow and may_be_pillow):
            return self._image(value, mode)
        tensor = self._tensor(value)
        if self.gets == "image" and hasattr(tensor, "detach"):
            return sys.modules["torchvision.tv_tensors"].Image(tensor)
        return tensor

    def _tensor(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: self._tensor(item) for name, item in value.items()}
        if isinstance(value, Image.Image):
            value = channels_first(value)
        if isinstance(value, np.ndarray):
            return self._from_numpy(np.require(value, None, ["C", "W"]))
        return value

    def _image(self, value: Any, mode: str | None) -> Image.Image:
        if isinstance(value, Image.Image):
            return value
        planes = as_planes(value, f"OnPIL({self})")
        if planes.dtype != np.uint8:
            raise UsageError(f"OnPIL({self}) needs uint8. Put it before ToTensor and Normalize.")
        if len(planes) == 3:
            colours = mode if mode in ("HSV", "LAB", "YCbCr") else "RGB"
            return Image.merge(colours, list(map(Image.fromarray, planes)))
        return Image.fromarray(planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0))
