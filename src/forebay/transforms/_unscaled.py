"""Images that a plan leaves as uint8, so that a GPU can run the end of their transforms."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from forebay.data.spec import Path


class UnscaledImage(NamedTuple):
    """An image of a finished sample that still needs the `ending` of its chain."""

    path: Path
    chain: int
    channels: int
    """The channels of one frame."""
    views: int
    """The length of its axis of views, or 1 if it has none."""


@dataclass(frozen=True)
class UnscaledSample:
    """A sample that is finished, except for some of its images."""

    sample: Any
    images: tuple[UnscaledImage, ...]
