"""Compile a list of transforms into the least work that gives its result.

The user's callables cut the list into segments of forebay's own steps. The clip tells storage which
frames to read, and the first stage of the first segment tells the decoder which pixels are needed.
A list with views compiles to a plan for each.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from forebay._keyed import derive
from forebay._system.arrays import Array
from forebay.errors import UsageError
from forebay.media.images import BadMediaError
from forebay.transforms._custom import Custom, OnPIL, Pasted, as_planes, channels_first
from forebay.transforms._geometric import Geometric
from forebay.transforms._segment import Segment, Video
from forebay.transforms._temporal import Clip, StackFrames
from forebay.transforms._torchvision import flatten
from forebay.transforms._values import Valued
from forebay.transforms._views import Placed, TenCrop, UniformClips, Views, split, stacked

Kinds: TypeAlias = Mapping[Any, str]
"""The fields of a sample that are an "image" or a "mask"."""


class Plan:
    """A transform list, compiled. With `decodes`, `lead` is the segment that the decoder feeds."""

    def __init__(self, steps: Placed, *, decodes: bool, video: Video | None = None) -> None:
        self.lead = Segment(video, decodes=decodes)
        self.rest: list[Segment | Custom] = []
        self.clip: Clip | None = None
        self.clip_place = 0
        self._mode = "RGB" if decodes and video is None else None
        segment = self.lead if decodes else None
        for place, step in steps:
            if isinstance(step, Clip | StackFrames) and video is None:
                raise UsageError(
                    f"{'StackFrames' if isinstance(step, StackFrames) else 'A clip'} needs a pack "
                    "of videos. Folders of images become videos when they are packed with "
                    "frames=True."
                )
            if isinstance(step, Clip):
                if self.clip or self.rest or self.lead.stacks:
                    raise UsageError(
                        "Give one clip, and put it before StackFrames and any callable."
                    )
                self.clip, self.clip_place = step, place
            elif isinstance(step, Geometric | Valued | StackFrames):
                if segment is None:
                    self.rest.append(segment := Segment(video))
                segment.add(step, place)
            elif isinstance(step, type):
                raise UsageError(f"transform holds the class {step.__name__}. Call it to make one.")
            elif callable(step) or isinstance(step, OnPIL | Pasted):
                custom = Custom(step, place, keeps_layout=video is not None)
                if video and video.is_flow and custom.library and custom.may_move:
                    raise UsageError(
                        f"{custom} would move the flow's pixels, and leave its vectors as they are."
                        "\nUse forebay's own steps on flow."
                    )
                if self.rest and isinstance(before := self.rest[-1], Custom):
                    before.hands_on = custom.gets == "result"
                self.rest.append(custom)
                segment = None
            else:
                raise UsageError(f"transform holds {step!r}, which is no transform or function.")

    def __str__(self) -> str:
        clip = type(self.clip).__name__ if self.clip else ""
        return ", ".join(filter(None, map(str, [clip, self.lead, *self.rest])))

    @property
    def has_callables(self) -> bool:
        return any(isinstance(part, Custom) for part in self.rest)

    def leave_scaling(self) -> Array | None:
        """If the plan ends by making floats of uint8 RGB, drop that step and return its scaling."""
        *before, last = self.lead.operations
        has_floats = any(op[1]._makes_floats for op in before if isinstance(op, tuple))
        if (
            self.rest
            or has_floats
            or not isinstance(last, tuple)
            or self.lead.output_size(None) is None
        ):
            return None
        if (scaling := last[1]._scaling(3)) is not None:
            self.lead.operations.pop()
        return scaling

    def finish(self, value: Any, key: Array) -> Any:
        """Run what follows the lead on one sample. `key` is an array of its one key."""
        mode = value.mode if isinstance(value, Image.Image) else self._mode
        for part in self.rest:
            if isinstance(part, Custom):
                value, mode = part(value, derive(key, part.place), mode)
                continue
            if isinstance(value, Mapping):
                raise UsageError(f"{part} finds no fb.Image or fb.Mask among {list(value)}.")
            frames = value.shape[:2] if part.video and getattr(value, "ndim", 0) == 4 else None
            planes = as_planes(value.reshape(-1, *value.shape[2:]) if frames else value, part)
            value = part.from_planes(planes, part.draw(np.array([planes.shape[1:]]), key), 0)
            if frames:
                value = value.reshape(part.video_shape(frames[0], frames[1], value.shape[1:]))
        return value

    def finish_fields(self, fields: dict[Any, Any], kinds: Kinds, key: Array, named: bool) -> Any:
        """`finish` for a sample with pictures. Unless `named`, functions get its first field."""
        mode: str | None = "RGB"
        for part in self.rest:
            if isinstance(part, Segment):
                _move_together(part, fields, kinds, key)
            elif named or (part.library and len(kinds) > 1):
                fields = part.on_fields(fields, kinds, derive(key, part.place))
            else:
                fields[0], mode = part(fields[0], derive(key, part.place), mode)
        return fields


def _move_together(segment: Segment, fields: dict[Any, Any], kinds: Kinds, key: Array) -> None:
    draws = {}
    for name in (name for name in kinds if name in fields):
        is_mask = kinds[name] == "mask"
        value = np.asarray(fields[name]) if is_mask else as_planes(fields[name], segment)
        if (size := value.shape[-2:]) not in draws:
            draws[size] = segment.draw(np.array([size]), key)
        move = segment.from_mask if is_mask else segment.from_planes
        fields[name] = move(value, draws[size], 0)
    if len(draws) > 1 and segment.needs_one_size:
        raise BadMediaError(
            f"has pictures of the sizes {list(draws)}, which one crop cannot fit; start with a "
            "Resize to (height, width)",
            of_transform=True,
        )


class Plans:
    """The plans of a transform list: one, or one for each view."""

    def __init__(self, transform: Any, *, decodes: bool, video: Video | None = None) -> None:
        steps = flatten(transform)
        lists = split(steps, flatten)
        self.transform = transform
        self.is_tuple = lists is not None
        self.each: list[Plan] = []
        self.groups: list[slice | int] = []
        """For each batch of the result, the plans along its views axis, or else its one plan."""
        for placed in lists or [list(enumerate(steps))]:
            first = len(self.each)
            self.each += (Plan(own, decodes=decodes, video=video) for own in stacked(placed))
            has_axis = any(isinstance(step, TenCrop | UniformClips) for _, step in placed)
            self.groups.append(slice(first, len(self.each)) if has_axis else first)
        self.settings = _settings(steps)
        """The steps with their arguments, by which a run knows its transform again."""

    @property
    def has_views(self) -> bool:
        return self.is_tuple or self.groups != [0]

    def __str__(self) -> str:
        texts = [
            str(self.each[at])
            if isinstance(at, int)
            else f"{at.stop - at.start} views of {self.each[at.start]}"
            for at in self.groups
        ]
        return " | ".join(texts)

    def arrange(self, values: list[Any]) -> Any:
        """One sample, from each plan's result."""
        parts = tuple(
            values[at] if isinstance(at, int) else _stack(values[at]) for at in self.groups
        )
        return parts if self.is_tuple else parts[0]


def _settings(step: Any) -> str:
    """Defaults are left out, so that a step which gains an argument reads as before."""
    if isinstance(step, list):
        return ", ".join(map(_settings, step))
    if isinstance(step, Views):
        return f"Views({' | '.join(_settings(flatten(view)) for view in step._views)})"
    if isinstance(step, OnPIL | Pasted):
        return _settings(step.function)
    if callable(step) or not dataclasses.is_dataclass(step):
        return getattr(step, "__name__", type(step).__name__)
    values = ((field, getattr(step, field.name)) for field in dataclasses.fields(step))
    given = (f"{field.name}={value}" for field, value in values if value != field.default)
    return f"{type(step).__name__}({', '.join(given)})"


def _stack(views: list[Any]) -> Any:
    if isinstance(views[0], Mapping):
        return {name: _stack([view[name] for view in views]) for name in views[0]}
    return np.stack([v if isinstance(v, np.ndarray) else channels_first(v) for v in views])
