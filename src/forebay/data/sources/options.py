"""The arguments of `fb.pack` that decide what a pack holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from forebay._system.options import whole
from forebay.data.sources.labels import Label
from forebay.errors import UsageError


@dataclass(frozen=True)
class Options:
    resize: int | tuple[int, int] | None = None
    exif_rotate: bool = False
    labels: Mapping[Any, Label] | None = None
    classes: list[str] | None = None

    @property
    def resize_sides(self) -> list[int]:
        return [self.resize] if isinstance(self.resize, int) else list(self.resize or ())


def check_resize(resize: int | Sequence[int] | None) -> int | tuple[int, int] | None:
    if resize is None:
        return None
    if not isinstance(resize, Sequence) or isinstance(resize, str):
        return whole("resize", resize, 1, 16_384)
    if len(resize) != 2:
        raise UsageError(f"resize must be the short side or (height, width), not {resize!r}.")
    return whole("resize", resize[0], 1, 16_384), whole("resize", resize[1], 1, 16_384)
