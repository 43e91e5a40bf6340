"""The interface through which forebay inspects, translates and calls a library's transforms."""

import types
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from forebay._system.arrays import Array
from forebay.data.spec import Path, Spec
from forebay.errors import UsageError
from forebay.transforms._pasted.tv_tensors import ImageType, wrap_field
from forebay.transforms._sample import Sample

# Parts of the names of transforms that move no pixel.
_IN_PLACE = (
    "Tensor Image Dtype Numpy Normalize Jitter Photometric Gray RGB Channel Blur Noise JPEG "
    "Solarize Posterize Invert Equalize Autocontrast Sharpness Erasing Identity BoundingBox "
    "KeyPoints"
)


def package_of(value: Any) -> str:
    """The package that defines a function, or the class of any other value."""
    is_function = isinstance(value, types.FunctionType | types.MethodType)
    return ((value if is_function else type(value)).__module__ or "").partition(".")[0]


class Adapter:
    """The base class for a library's adapter. Its own instance is falsy, and means users' code."""

    # 1. Is this transform mine?

    module = ""
    """The start of the names of the modules that define the library's transforms."""
    title = ""
    folder_datasets: tuple[str, ...] = ()
    """The full names of its datasets that only read a file and call their transforms."""

    def __bool__(self) -> bool:
        return bool(self.module)

    def owns(self, kind: type) -> bool:
        return kind.__module__.startswith(self.module)

    def is_plain(self, value: Any) -> bool:
        """Whether it is an object of the library that depends on nothing but its attributes."""
        return package_of(value) == self.module.partition(".")[0]

    # 2. What does it contain?

    def contents(self, step: Any) -> list[Any]:
        inner = getattr(step, "transforms", ())
        return list(inner) if isinstance(inner, Iterable) else [inner]

    def is_compose(self, step: Any) -> bool:
        """Whether the transform does no more than run its contents in order."""
        return bool(self) and type(step).__name__ == "Compose"

    def may_move(self, kind: type) -> bool:
        """Whether a transform that has no contents may move pixels."""
        name = kind.__name__
        return name == "ScaleJitter" or not any(part in name for part in _IN_PLACE.split())

    def changes_only_colours(self, step: Any) -> bool:
        """Whether the transform is one that must not see a sample's rasters."""
        return False

    # 3. What is its translation?

    def translate(self, step: Any) -> Any:
        """Forebay's transform that does the same. A `UsageError` says why there is none."""
        raise UsageError("forebay has no such transform")

    def settings(self, step: Any) -> str:
        """What a run's description adds to the name of a transform that is not translated."""
        return ""

    def seed(self, step: Any) -> int | None:
        """The transform's own seed, which is mixed into the loader's."""
        return None

    def expand(self, step: Any) -> list[Any]:
        """If it has rules for boxes or keypoints: an `Opening`, its contents and a `Closing`."""
        return []

    def suits_spec(self, step: Any, spec: Spec) -> bool:
        """Whether what `expand` gives does the same as `step` to a store's samples."""
        return True

    def needs_original(self, step: Any, spec: Spec) -> bool:
        """Whether `step` may change an unmarked field of a store, which its translation leaves."""
        return False

    def suits_sample(self, step: Any, sample: Sample) -> bool:
        """Whether the translation moves all the unmarked values that `step` would move."""
        return True

    def needs_pillow(self, step: Any) -> str:
        """Why the translation is right only for Pillow images, if that is so."""
        return ""

    def adapt(self, ours: Any, step: Any, image_type: ImageType) -> None:
        """Change a copy of the translation, so that it matches `step` on one type of image."""

    def skips(self, step: Any, image_type: ImageType, is_grey: bool) -> bool:
        """Whether `step` leaves a tensor as it is, though its translation would not."""
        return False

    def keeps_rgb_bytes(self, step: Any) -> bool:
        """Whether the transform only converts to uint8 or to RGB."""
        return False

    def makes_other_dtype(self, step: Any) -> bool:
        """Whether the transform makes neither uint8 nor float32, which translations need."""
        return False

    # 4. How is it called with a sample?

    takes_samples = False
    """Whether transforms get the whole sample and move all its fields, or else get each image."""
    runs_samples = False
    """Whether `run` does all that is needed to call a transform, so that nothing below is used."""
    prefers_pillow = False
    """Whether they get a Pillow image even in a list that never makes a tensor."""
    forms: ClassVar[Mapping[str, str]] = {}
    """By class name, the form of image that a transform makes: "pillow", "tensor" or "image"."""
    need_tensors: tuple[str, ...] = ()
    """The class names of the transforms that take no Pillow image."""
    unwrappers: tuple[str, ...] = ()
    """The class names of the transforms that only make a plain tensor of a wrapped one."""

    def run(self, step: Any, sample: Sample, key: Array) -> None:
        """Transform the sample in place, with draws that follow from `key`."""
        raise NotImplementedError

    def users_code(self, step: Any) -> list[Any]:
        """What must be safe on threads for the transform to be called on several."""
        return [step]

    def form_after(self, step: Any) -> str:
        """The form of image that the transform makes, if it changes the form."""
        return self.forms.get(type(step).__name__, "")

    def mark(self, sample: Sample, path: Path, tensor: Any, gets: str) -> Any:
        """A field's tensor, as it stands in the whole sample that a transform gets."""
        return wrap_field(sample, path, tensor, gets) if sample.is_wrapped else tensor

    def call(self, step: Any, *given: Any, **options: Any) -> Any:
        """Call the transform with an image or a sample, and return the same kind of value."""
        return step(*given, **options)


NO_LIBRARY = Adapter()
