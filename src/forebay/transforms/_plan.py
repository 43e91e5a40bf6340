"""Compile a list of transforms into the least work that gives its result.

The user's callables cut the list into segments of forebay's own steps. The clip tells storage which
frames to read, and the first stage of the first segment tells the decoder which pixels are needed.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from forebay._keyed import derive
from forebay._system.arrays import Array
from forebay.errors import UsageError
from forebay.transforms._custom import Custom, OnPIL, as_planes
from forebay.transforms._geometric import Geometric
from forebay.transforms._segment import Segment, Video
from forebay.transforms._temporal import Clip, StackFrames
from forebay.transforms._values import Valued


def _flatten(transform: Any) -> Iterator[Any]:
    if isinstance(transform, list | tuple):
        for step in transform:
            yield from _flatten(step)
    elif transform is not None:
        yield transform


class Plan:
    """A transform list, compiled. With `decodes`, `lead` is the segment that the decoder feeds."""

    def __init__(self, transform: Any, *, decodes: bool, video: Video | None = None) -> None:
        self.lead = Segment(video, decodes=decodes)
        self.rest: list[Segment | Custom] = []
        self.clip: Clip | None = None
        self.clip_place = 0
        segment = self.lead if decodes else None
        for place, step in enumerate(_flatten(transform)):
            if isinstance(step, Clip | StackFrames) and video is None:
                raise UsageError(
                    f"{type(step).__name__} needs a pack of videos. Folders of images become "
                    "videos when they are packed with frames=True."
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
            elif callable(step) or isinstance(step, OnPIL):
                self.rest.append(Custom(step, place, keeps_layout=video is not None))
                segment = None
            else:
                raise UsageError(f"transform holds {step!r}, which is no transform or function.")

    def __str__(self) -> str:
        clip = type(self.clip).__name__ if self.clip else ""
        return ", ".join(filter(None, map(str, [clip, self.lead, *self.rest])))

    @property
    def has_callables(self) -> bool:
        return any(isinstance(part, Custom) for part in self.rest)

    def finish(self, value: Any, key: Array) -> Any:
        """Run what follows the lead on one sample. `key` is an array of its one key."""
        for part in self.rest:
            if isinstance(part, Custom):
                value = part(value, derive(key, part.place))
                continue
            frames = value.shape[:2] if part.video and getattr(value, "ndim", 0) == 4 else None
            planes = as_planes(value.reshape(-1, *value.shape[2:]) if frames else value, part)
            value = part.from_planes(planes, part.draw(np.array([planes.shape[1:]]), key), 0)
            if frames:
                value = value.reshape(part.video_shape(frames[0], frames[1], value.shape[1:]))
        return value
