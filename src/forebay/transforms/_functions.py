"""Call Python transforms: users' callables, and pasted transforms with no translation."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from forebay._system.arrays import Array
from forebay.data.spec import Path, Role
from forebay.errors import ForebayError, UsageError
from forebay.transforms._forms import (
    Foreign,
    as_it_is,
    as_pillow,
    as_tensors,
    copied,
    is_tensor,
    laid_out,
    returned,
    returned_image,
)
from forebay.transforms._left_behind import Guard, refuse_unmarked
from forebay.transforms._mirroring import has_sides
from forebay.transforms._pasted import catalogue
from forebay.transforms._pasted.adapter import NO_LIBRARY, Adapter
from forebay.transforms._pasted.tv_tensors import wrap_image
from forebay.transforms._rasters import hidden_rasters, hiding
from forebay.transforms._sample import Sample, at_path, leaves, replaced


@dataclass(frozen=True)
class OnPIL:
    """Call `function` with a Pillow image instead of a tensor.

        T.OnPIL(lambda image: image.rotate(5))

    The function may return an image, an array or a tensor. If it has an `rng` parameter, it
    receives a random generator.
    """

    function: Callable[..., Any]

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise UsageError(f"OnPIL needs a function, not {self.function!r}.")


class Function:
    """A user's callable, and how to call it with a sample.

    `gets` is the form of its image: a "tensor"; a "pillow" image, if it can be one; "either", for a
    Pillow image if the sample started as one; a wrapped "image"; or the "result" of the transform
    before. `holder` is the adapter of the library whose `Compose` holds it.
    """

    _on_pil = False

    def __init__(self, step: Any, gets: str = "tensor", holder: Adapter = NO_LIBRARY) -> None:
        self.function, self.gets, self.holder, self.why_untranslated = step, gets, holder, ""
        self.adapter = catalogue.caller_of(step)
        self.is_pasted = bool(catalogue.adapter_of(step))
        """Whether its class is a library's, and not even a user's subclass of one."""
        self.is_for_images = False
        """Whether its `Compose` has other transforms that take nothing but an image."""
        self._wants_image = self._takes_samples = False
        self._extends_a_move = catalogue.extends_a_move(step)
        self._moves = self.is_pasted and catalogue.may_move(step)
        self._may_be_users = (
            not self.is_pasted or str(self) == "Lambda" or bool(catalogue.contents(step))
        )
        try:
            signature = inspect.signature(getattr(self.function, "forward", self.function))
            parameters = dict(signature.parameters)
        except ValueError:  # Built-in functions may have no signature.
            parameters = {}
        self._takes_rng = parameters.pop("rng", None) is not None
        self.needs_image = self._on_pil or self.is_pasted
        """Whether it needs an image. A user's function takes whatever the sample holds."""
        self._guard = Guard(str(self))
        positional = [p for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._arguments = sum(p.default is p.empty for p in positional)
        self._most_arguments: float = self._arguments + sum(p.default is None for p in positional)
        if any(p.kind == p.VAR_POSITIONAL for p in parameters.values()):
            self._most_arguments = math.inf

    def __str__(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def apply(self, sample: Sample, key: Array, *, as_given: bool = False) -> None:
        """Transform the sample in place. With `as_given`, images keep the form they came in."""
        if self.adapter.runs_samples:
            self.adapter.run(self.function, sample, key)
            return
        if self.needs_image and str(self) != "Lambda":
            sample.find_image_in_dict()
        is_librarys = self.is_pasted and not self._on_pil and str(self) != "Lambda"
        hidden = hidden_rasters(self.function, sample, moves=self._moves) if is_librarys else []
        if not hidden:
            self._apply(sample, key, as_given)
        elif any(path not in hidden for path in sample.paths(Role.IMAGE)):
            with hiding(sample, hidden):
                self._apply(sample, key, as_given)

    def _apply(self, sample: Sample, key: Array, as_given: bool) -> None:
        self._refuse_to_leave_behind(sample)
        if sample.is_marked or (not (self.adapter or self._on_pil) and self._unpacks(sample)):
            self._on_marked(sample, key, as_given)
        else:
            self._on_image(sample, path := next(iter(sample.fields)), key, as_given)
            self._take_up_marks(sample, path)

    def _on_marked(self, sample: Sample, key: Array, as_given: bool) -> None:
        """Pass all the items if the callable takes them, and otherwise the first."""
        if self._unpacks(sample) or (self.holder.takes_samples and _is_annotated(sample)):
            return self._on_fields(sample, (), key, as_given)
        takes_dict = isinstance(sample.tree, Mapping) and not self.is_for_images
        if len(sample.fields) > 1 and self._extends_a_move and not takes_dict:
            raise self._cannot_move_fields()
        first: Path = (0,) if isinstance(sample.tree, tuple | list) else ()
        if first in sample.fields and sample.fields[first].role.has_pixels:
            return self._on_image(sample, first, key, as_given)
        return self._on_other_item(sample, first, key, as_given)

    def _on_other_item(self, sample: Sample, first: Path, key: Array, as_given: bool) -> None:
        """Handle a sample whose first item is no image, though the function may expect one."""
        if not (self.holder and sample.paths(Role.IMAGE)):
            return self._on_fields(sample, first, key, as_given)
        is_image_elsewhere = not any(path[: len(first)] == first for path in sample.fields)
        if self.is_pasted or self.is_for_images or is_image_elsewhere:
            return self._on_each_image(sample, key, as_given)
        return self._on_sample_or_image(sample, first, key, as_given)

    def _refuse_to_leave_behind(self, sample: Sample) -> None:
        if not self._moves or self._on_pil:
            return
        if not self._may_be_users:
            refuse_unmarked(sample, self)
        if not sample.is_marked:
            return
        several = len(sample.fields) > 1 or bool(sample.paths(Role.MASK))
        if sample.paths(Role.FLOW) and (several or str(self) != "Lambda"):
            raise UsageError(
                f"{self} would not turn and scale the vectors of flow with its pixels.\n"
                "Use forebay's own transforms on flow."
            )
        if several and not self.adapter.takes_samples:
            raise self._cannot_move_fields()
        for path in sample.paths(Role.KEYPOINTS) if catalogue.may_flip(self.function) else ():
            if has_sides(sample.fields[path], laid_out(sample.values[path])):
                raise UsageError(
                    f"{self} runs untranslated here, and would not swap the left and right "
                    "keypoints.\nUse T.RandomHorizontalFlip or T.RandomVerticalFlip in its place."
                )

    def _cannot_move_fields(self) -> UsageError:
        return UsageError(
            f"{self} cannot move a sample's fields together. Use {catalogue.SAMPLE_TRANSFORMS} "
            f"or, if it moves no pixel, T.OnPIL({self})."
        )

    def _unpacks(self, sample: Sample) -> bool:
        """Whether it takes each item of the sample, as `transform(image, target)` does."""
        if not isinstance(sample.tree, tuple | list) or (items := len(sample.tree)) < 2:
            return False
        if self._arguments == items:
            return True
        has_reason = _is_annotated(sample) or (self.holder.takes_samples and len(sample.fields) > 1)
        is_users = not (self.adapter.takes_samples or self._on_pil)
        return has_reason and is_users and self._arguments <= items <= self._most_arguments

    def _on_each_image(self, sample: Sample, key: Array, as_given: bool) -> None:
        for path in (images := sample.paths(Role.IMAGE)):
            self._on_image(sample, path, key, as_given, images)

    def _on_sample_or_image(self, sample: Sample, root: Path, key: Array, as_given: bool) -> None:
        """Call a function of a `Compose` that may be written for whole samples or for images.

        Datasets give such a `Compose` either, so only the function itself can tell.
        """
        refusal = None
        if not self._wants_image:
            try:
                self._on_fields(sample, root, key, as_given)
                return
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                if self._takes_samples or isinstance(error, ForebayError):
                    raise
                refusal = error
        try:
            self._on_each_image(sample, key, as_given)
        except Exception as error:
            if refusal is None:
                raise
            refusal.add_note(f"With the image in place of the sample, {self} raised {error!r}.")
            raise refusal from None
        self._wants_image = True

    def _on_image(
        self, sample: Sample, path: Path, key: Array, as_given: bool, images: Sequence[Path] = ()
    ) -> None:
        """Call the function on the image at `path`, which may be one of several `images`."""
        value = sample.values[path]
        given = self._image(value, sample, as_given, is_raster=sample.fields[path].is_raster)
        is_watched = self._may_be_users or self._moves
        check = self._guard.watch_image(sample, path, given, images) if is_watched else None
        try:
            result = self._call(key, given)
        except (AttributeError, TypeError) as error:
            if is_tensor(given):
                error.add_note(
                    f"{self} got a C×H×W tensor. For a Pillow image, use T.OnPIL({self})."
                )
            raise
        if check:
            check(result, self._call)
        sample.mode = result.mode if isinstance(result, Image.Image) else None
        # A Pillow image comes back with an axis of channels, even if it was a mask.
        sample.values[path] = (
            Foreign(result, returned_image)
            if isinstance(result, Image.Image) and not sample.fields[path].timed
            else returned(sample.fields[path], result, sample.is_volume)
        )

    def _image(self, value: Any, sample: Sample, as_given: bool, *, is_raster: bool = False) -> Any:
        is_foreign = isinstance(value, Foreign)
        protect = copied if is_foreign and not value.is_ours else as_it_is
        if is_foreign and isinstance(value.value, Image.Image) and not self._may_be_users:
            protect = as_it_is  # No library's transform changes a Pillow image in place.
        if is_foreign and value.lay_out is not np.asarray and (as_given or self.gets == "result"):
            return protect(value.value)
        wants_pillow = self.gets == "pillow" or (self.gets == "either" and sample.mode)
        if (self._on_pil or wants_pillow) and is_foreign and isinstance(value.value, Image.Image):
            return protect(value.value)
        planes = laid_out(value)
        may_be_pillow = getattr(planes, "ndim", 0) == 3 and str(planes.dtype).endswith("uint8")
        if self._on_pil or (wants_pillow and may_be_pillow and not is_raster):
            return as_pillow(planes, sample.mode, f"OnPIL({self})")
        tensor = as_tensors(protect(planes))
        if is_tensor(tensor) and (self.gets == "image" or sample.is_wrapped):
            return wrap_image(tensor, is_video=True)
        return tensor

    def _take_up_marks(self, sample: Sample, path: Path) -> None:
        """A function may turn a plain sample into one with marked fields."""
        result = sample.values[path].value
        if isinstance(result, Mapping | tuple):
            marked = Sample(replaced(sample.tree, {path: result}), {}, {}, reserve=sample.reserve)
            if marked.find_marks():
                vars(sample).update(vars(marked))

    def _on_fields(self, sample: Sample, root: Path, key: Array, as_given: bool) -> None:
        inside = {path: field for path, field in sample.fields.items() if path[: len(root)] == root}
        plain = (leaf for leaf in leaves(at_path(sample.tree, root), root) if leaf[0] not in inside)
        given = {path: as_tensors(copied(value)) for path, value in plain}
        marker = self.adapter if self.adapter.takes_samples or len(inside) < 2 else self.holder
        for path, field in inside.items():
            value = sample.values[path]
            if (
                field.role is Role.IMAGE
                and not field.is_raster
                and self._gets_pillow(value, sample, as_given)
            ):
                given[path] = self._image(value, sample, as_given)
                continue
            is_ours = not isinstance(value, Foreign) or value.is_ours
            tensor = as_tensors((as_it_is if is_ours else copied)(laid_out(value)))
            given[path] = marker.mark(sample, path, tensor, self.gets)
        unpacks = not root and self._unpacks(sample)
        is_dict = isinstance(at_path(sample.tree, root), Mapping)

        def call(key: Array, values: Mapping[Path, Any]) -> Any:
            tree = at_path(replaced(sample.tree, values), root)
            return self._call(key, *tree) if unpacks else self._call(key, tree)

        check = self._guard.watch_sample(sample, root, given) if self._may_be_users else None
        result = call(key, given)
        if (is_dict and not isinstance(result, Mapping)) or (
            unpacks and not isinstance(result, tuple | list)
        ):
            kind = "dict" if is_dict else "items"
            raise UsageError(f"The transform {self} must return the {kind} that it is given.")
        if check:
            check(result, call)
        self._takes_samples = True
        sample.tree = replaced(sample.tree, {root: result})
        results = dict(leaves(sample.tree))
        for path, field in inside.items():
            if path in results:
                sample.values[path] = returned(field, results[path], sample.is_volume)
            else:
                del sample.fields[path], sample.values[path]
        sample.tree = replaced(sample.tree, {p: None for p in sample.fields if p not in inside})
        sample.is_marked |= sample.find_marks() or not sample.fields
        sample.mode = "RGB"

    def _gets_pillow(self, value: Any, sample: Sample, as_given: bool) -> bool:
        """Whether an image inside a whole sample would be a Pillow image without forebay."""
        image = value.value if isinstance(value, Foreign) else value
        if isinstance(image, Image.Image):
            return as_given or self.gets in ("pillow", "either", "result")
        is_bytes = isinstance(image, np.ndarray) and image.ndim == 3 and image.dtype == np.uint8
        return is_bytes and self.gets == "pillow" and not as_given and len(laid_out(value)) <= 4

    def _call(self, key: Array, *given: Any) -> Any:
        options = {"rng": np.random.default_rng(int(key[0]))} if self._takes_rng else {}
        if (result := self.adapter.call(self.function, *given, **options)) is None:
            raise UsageError(f"The transform {self} returned None. It must return the sample.")
        return result


class Pasted(Function):
    """A library's transform, which gets the whole sample or each image, as its adapter says."""

    def _on_marked(self, sample: Sample, key: Array, as_given: bool) -> None:
        if len(sample.fields) < 2 and not isinstance(sample.tree, Mapping):
            return super()._on_marked(sample, key, as_given)
        if self.adapter.takes_samples:
            return self._on_fields(sample, (), key, as_given)
        return self._on_each_image(sample, key, as_given)


class PillowFunction(Function):
    """The callable of an `OnPIL`, which gets only images."""

    _on_pil = True

    def _on_marked(self, sample: Sample, key: Array, as_given: bool) -> None:
        if isinstance(sample.tree, Mapping) or (self.is_pasted and len(sample.fields) > 1):
            return self._on_each_image(sample, key, as_given)
        return super()._on_marked(sample, key, as_given)

    def _on_other_item(self, sample: Sample, first: Path, key: Array, as_given: bool) -> None:
        raise UsageError(f"OnPIL({self}) needs an image as the first item of the sample.")


def _is_annotated(sample: Sample) -> bool:
    """Whether it has several fields, as code that is written for whole samples expects."""
    has_points = bool(sample.paths(Role.BOXES, Role.KEYPOINTS))
    return len(sample.fields) > 1 and (has_points or sample.is_wrapped)
