"""Flatten a transform list into entries, and translate pasted transforms into forebay's.

A pasted transform is translated only if the result is the same, with all of its arguments. Any
other runs as it is, on the input that its library would give it: a Pillow image if it comes before
the conversion to a tensor. With no such conversion, a pipeline for whole samples gets tensors.
"""

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from forebay.errors import UsageError
from forebay.transforms._boxes import SanitizeBoundingBoxes
from forebay.transforms._choices import RandomApply, RandomChoice, choose
from forebay.transforms._clips import Clip, StackFrames
from forebay.transforms._draw import Draw
from forebay.transforms._floats import Scaling, ToDtype, Unchanged
from forebay.transforms._functions import Function, OnPIL, Pasted, PillowFunction
from forebay.transforms._mixing import BatchStep
from forebay.transforms._pasted.adapter import NO_LIBRARY, Adapter
from forebay.transforms._pasted.catalogue import adapter_of, caller_of, contents, translate
from forebay.transforms._step import Shape, Step, name_of
from forebay.transforms._views import TenCrop, UniformClips, Views

_TOP_LEVEL = Clip | StackFrames | TenCrop | UniformClips | Views
_CHOICES = RandomApply | RandomChoice
_LIST_BITS = 32
# A library's seed goes into the top bits of its transforms' numbers.
_SEED_BIT, _SEEDS = 44, 1_000_003
_RGB_BYTES = Shape(3, None, False)


@dataclass(frozen=True)
class ListItem:
    """One transform of a flattened list."""

    step: Any
    """One of forebay's transforms, or a `Function`."""
    number: int
    """From this and a sample's key, the transform derives its random draws."""
    original: Function | None = None
    """The pasted transform that was translated. It runs instead on samples of an unusual form."""
    needs_pillow: bool = False
    """Whether the original does something else to a tensor."""
    lists: tuple[list["ListItem"], ...] = ()
    """The nested lists of a `Views` or a choice."""

    @property
    def name(self) -> str:
        if isinstance(step := self.step, Branches):
            return step.name
        return str(step) if isinstance(step, Function) else name_of(step)

    def holds(self, kind: Any) -> bool:
        """Whether this is a transform of the kind, or a choice with one."""
        steps = self.step.steps if isinstance(self.step, Branches) else [self.step]
        return any(isinstance(step, kind) for step in steps)


@dataclass(frozen=True, eq=False)
class Branches(Step):
    """A choice with flattened lists. It can be fused if they hold only forebay's transforms."""

    name: str
    weights: tuple[float, ...]
    lists: tuple[list[ListItem], ...]

    @property
    def steps(self) -> list[Any]:
        """The transforms of every list, including those of nested choices."""
        direct = (entry.step for entries in self.lists for entry in entries)
        return [
            s for step in direct for s in (step.steps if isinstance(step, Branches) else [step])
        ]

    def _draw(self, draw: Draw) -> None:
        chosen = choose(draw.uniform(1)[:, 0], self.weights)
        for number in set(chosen.tolist()):
            subset = draw.where(chosen == number)
            for entry in self.lists[number]:
                entry.step._draw(subset.derived(entry.number))

    def _result(self, shape: Shape) -> Shape:
        results = set()
        for entries in self.lists:
            current = shape
            for entry in entries:
                current = entry.step._result(current)
            results.add(current)
        if len({result._replace(size=None) for result in results}) > 1:
            raise UsageError(
                f"{self.name} would give some samples other channels or another dtype than the "
                "rest.\nPut ToTensor and Normalize after it, and keep three channels within it."
            )
        return results.pop() if len(results) == 1 else results.pop()._replace(size=None)

    def _for_device(self) -> tuple[Step | None, Step | None]:
        is_for_device = not any(s._for_device()[0] or isinstance(s, Scaling) for s in self.steps)
        return (None, self) if is_for_device else (self, None)

    @property
    def _moves(self) -> bool:
        return any(getattr(step, "_moves", False) for step in self.steps)

    @property
    def _counts_pixels(self) -> bool:
        return any(getattr(step, "_counts_pixels", False) for step in self.steps)

    @property
    def _needs_rgb_bytes(self) -> bool:
        return any(getattr(step, "_needs_rgb_bytes", False) for step in self.steps)

    @property
    def _reads_boxes(self) -> bool:
        return any(step._reads_boxes for step in self.steps)


@dataclass(frozen=True)
class _ListContext:
    """The input that a pasted transform would get at one position in a list."""

    gets: str
    """The form of the image. See `Function`."""
    on_pillow: bool
    obstacle: str
    """Why nothing can be translated here."""
    is_for_images: bool
    """Whether the list has a library's transforms that take an image and no whole sample."""


def _name(step: Any) -> str:
    """The name of a library's own class. A subclass may do anything, and so has none."""
    return type(step).__name__ if adapter_of(step) else ""


def _form_after(step: Any) -> str:
    return adapter_of(step).form_after(step)


def _unnested(transform: Any, holder: Adapter) -> Iterator[tuple[Any, Adapter]]:
    """Each transform, and the adapter of the library whose `Compose` holds it."""
    if (adapter := adapter_of(transform)).is_compose(transform):
        for step in adapter.contents(transform):
            yield from _unnested(step, adapter)
    elif isinstance(transform, list | tuple) or type(transform).__name__ == "ModuleList":
        for step in transform:
            yield from _unnested(step, holder)
    elif transform is not None:
        yield transform, holder


def flatten(transform: Any, number: int = 0) -> list[ListItem]:
    """The transforms of nested lists and `Compose`s, numbered from `number` on."""
    flat = list(_unnested(transform, NO_LIBRARY))
    names, forms = [_name(step) for step, _ in flat], [_form_after(step) for step, _ in flat]
    last_maker = max(
        (at for at, form in enumerate(forms) if form in ("tensor", "image")), default=0
    )
    for_images = {
        owner for step, owner in flat if owner and _name(step) and not owner.takes_samples
    }
    entries: list[ListItem] = []
    form, obstacle, pasted_at = "pillow", "", None
    for at, ((step, holder), name) in enumerate(zip(flat, names, strict=True)):
        adapter = adapter_of(step)
        if name in adapter.need_tensors and form == "pillow":
            form = "tensor"
        gets, was_pillow = form, "pillow" in forms[:at]
        if form == "pillow" and at >= last_maker and not adapter.prefers_pillow:
            gets = "either" if (holder and not holder.takes_samples) or was_pillow else "tensor"
        is_for_tensors = holder.takes_samples and not last_maker and not was_pillow
        context = _ListContext(
            gets, form == "pillow" and not is_for_tensors, obstacle, holder in for_images
        )
        if name == "TenCrop":
            if names[at + 1 : at + 2] == ["Lambda"] or (holder and names[at + 1 : at + 2] == [""]):
                raise UsageError(
                    "forebay stacks the ten crops itself. Drop the Lambda after TenCrop."
                )
            step, holder = TenCrop(step.size, step.vertical_flip), NO_LIBRARY
        entries.append(entry := _entry(step, holder, number + at, context, pasted_at == at - 1))
        if isinstance(entry.step, Function) and (holder or name) and not isinstance(step, OnPIL):
            pasted_at = at
            if adapter.makes_other_dtype(step):
                obstacle = "it follows a transform that makes another dtype than uint8 or float32"
        form = forms[at] or form
    return entries


def _entry(
    step: Any, holder: Adapter, number: int, context: _ListContext, follows_pasted: bool
) -> ListItem:
    if isinstance(step, Views):
        lists = (flatten(view, n << _LIST_BITS) for n, view in enumerate(step._views, start=1))
        return ListItem(step, number, lists=tuple(lists))
    if isinstance(step, _CHOICES):
        return _choice(step, holder, number, context)
    if isinstance(step, Step | BatchStep | _TOP_LEVEL):
        return ListItem(step, number)
    if isinstance(step, type):
        raise UsageError(f"transform holds the class {step.__name__}. Call it to make one.")
    if isinstance(step, OnPIL):
        return ListItem(PillowFunction(step.function), number)
    if not callable(step):
        raise UsageError(f"transform holds {step!r}, which is no transform or function.")
    if (seed := caller_of(step).seed(step)) is not None:
        number += (1 + seed % _SEEDS) << _SEED_BIT
    kind = Pasted if caller_of(step) else Function
    if not (holder or adapter_of(step)):
        return ListItem(kind(step), number)
    original = kind(step, "result" if follows_pasted else context.gets, holder)
    original.is_for_images = context.is_for_images
    if not original.is_pasted:
        return ListItem(original, number)
    try:
        return _translated(step, number, context, original)
    except UsageError as error:
        original.why_untranslated = why = str(error).partition("\n")[0].rstrip(".")
        if _mixes(step):
            raise UsageError(
                f"{original} mixes whole batches, and cannot stand in transform=: {why}.\n"
                "Call it from collate= or your loop, or use T.MixUp or T.CutMix."
            ) from None
        return ListItem(original, number)


def _mixes(step: Any) -> bool:
    """Whether a pasted transform is for batches, or holds one that is."""
    if _name(step).lower().endswith(("mixup", "cutmix")):
        return True
    return bool(_name(step)) and any(map(_mixes, contents(step)))


def _translated(step: Any, number: int, context: _ListContext, original: Function) -> ListItem:
    ours = translate(step)
    if isinstance(ours, BatchStep):
        return ListItem(ours, number, original)
    if isinstance(ours, _CHOICES):
        entry = _choice(ours, original.adapter, number, context)
        return dataclasses.replace(entry, original=original)
    why = original.adapter.needs_pillow(step)
    if context.obstacle or (why and not context.on_pillow):
        raise UsageError(context.obstacle or why)
    return ListItem(ours, number, original, bool(why))


def _choice(
    step: RandomApply | RandomChoice, holder: Adapter, number: int, context: _ListContext
) -> ListItem:
    name, lists = type(step).__name__, []
    for branch, (steps, _) in enumerate(step._branches, start=1):
        entries: list[ListItem] = []
        for at, (inner, parent) in enumerate(_unnested(steps, holder)):
            if _form_after(inner):
                raise UsageError(
                    f"{name} cannot hold {_name(inner)}. Put that before it or after it."
                )
            follows = bool(parent and entries and isinstance(entries[-1].step, Function))
            entries.append(_entry(inner, parent, (branch << _LIST_BITS) + at, context, follows))
        lists.append([entry for entry in entries if not isinstance(entry.step, Unchanged)])
    branches = Branches(name, tuple(weight for _, weight in step._branches), tuple(lists))
    for inner in branches.steps:
        if isinstance(inner, _TOP_LEVEL | SanitizeBoundingBoxes | ToDtype):
            raise UsageError(
                f"{name} cannot hold {type(inner).__name__}, which is for all samples."
            )
    mixing = [isinstance(inner, BatchStep) for inner in branches.steps]
    if any(mixing) and not all(mixing):
        raise UsageError(f"{name} cannot choose between transforms for batches and for samples.")
    if all(isinstance(inner, Step) for inner in branches.steps):
        branches._result(Shape(3, None, not context.on_pillow))
    needs = any(entry.needs_pillow for entries in lists for entry in entries)
    return ListItem(branches, number, None, needs, branches.lists)


def for_pixels(entries: Sequence[ListItem], *, is_rgb: bool) -> list[ListItem]:
    """Put back the original of each translation that needs uint8 RGB and may get other pixels.

    `is_rgb` is about the first entry's input. A function's result is checked for each sample.
    """
    result = []
    for entry in entries:
        changed = entry
        if entry.lists:
            lists = tuple(for_pixels(inner, is_rgb=is_rgb) for inner in entry.lists)
            step = entry.step
            step = dataclasses.replace(step, lists=lists) if isinstance(step, Branches) else step
            changed = dataclasses.replace(entry, step=step, lists=lists)
        elif entry.original and getattr(entry.step, "_needs_rgb_bytes", False) and not is_rgb:
            original = copy.copy(entry.original)
            original.why_untranslated = "it gets other pixels than uint8 RGB"
            changed = ListItem(original, entry.number)
        result.append(changed)
        is_rgb = isinstance(changed.step, Function) or (is_rgb and _keeps_rgb_bytes(changed))
    return result


def _keeps_rgb_bytes(entry: ListItem) -> bool:
    if entry.lists:
        return all(_keeps_rgb_bytes(item) for inner in entry.lists for item in inner)
    shape = entry.step._result(_RGB_BYTES) if isinstance(entry.step, Step) else _RGB_BYTES
    return shape._replace(size=None) == _RGB_BYTES


def for_rgb_bytes(entries: Sequence[ListItem]) -> list[ListItem]:
    """Turn leading conversions to uint8 or RGB into no-ops, for images that are both already."""
    result = list(entries)
    for at, entry in enumerate(result):
        step = entry.step.function if isinstance(entry.step, Function) else None
        if isinstance(entry.step, Views):
            result[at] = dataclasses.replace(entry, lists=tuple(map(for_rgb_bytes, entry.lists)))
        if adapter_of(step).keeps_rgb_bytes(step):
            result[at] = ListItem(Unchanged(), entry.number, entry.step)
        elif not isinstance(entry.step, Unchanged | Clip):
            break
    return result
