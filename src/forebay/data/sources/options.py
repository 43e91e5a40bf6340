"""The arguments of `fb.pack` that decide what a pack holds."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from forebay._system.options import real, whole
from forebay.data.sources.labels import Labels, check_classes
from forebay.errors import UsageError
from forebay.media.images import Resize


@dataclass(frozen=True)
class Options:
    resize: Resize = None
    max_error: float | None = None
    labels: Labels | None = None
    classes: list[str] | None = None
    frames: bool = False
    allow_gaps: bool = False
    exif_rotate: bool = False
    flow: bool | None = None
    """`None` where the user has not said."""
    only_own_marks: bool = False
    """Read samples as the first release did, to recognise a pack that it finished."""

    def allow(self, source: str, *names: str) -> None:
        """Refuse any option that was given and that this kind of source has no use for."""
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.name not in names and value is not None and value is not False:
                raise UsageError(f"{source} cannot take {field.name}.")

    @property
    def resize_sides(self) -> list[int]:
        return [self.resize] if isinstance(self.resize, int) else list(self.resize or ())


def check_options(
    resize: Any,
    max_error: Any,
    labels: Any,
    classes: Any,
    frames: Any,
    allow_gaps: Any,
    exif_rotate: Any,
    flow: Any,
) -> Options:
    bound = None if max_error is None else real("max_error", max_error, 0) or None
    flags = bool(frames), bool(allow_gaps), bool(exif_rotate), None if flow is None else bool(flow)
    return Options(_check_resize(resize), bound, labels, check_classes(classes), *flags)


def _check_resize(resize: int | Sequence[int] | None) -> Resize:
    if resize is None:
        return None
    if not isinstance(resize, Sequence) or isinstance(resize, str):
        return whole("resize", resize, 1, 16_384)
    if len(resize) != 2:
        raise UsageError(f"resize must be the short side or (height, width), not {resize!r}.")
    return whole("resize", resize[0], 1, 16_384), whole("resize", resize[1], 1, 16_384)
