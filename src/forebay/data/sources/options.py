"""The arguments of `fb.pack` that decide what a pack holds."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from forebay._system.options import check_int, real
from forebay._system.remote import Location
from forebay.data import split_names
from forebay.data.format.manifest import FIELD_NAME
from forebay.data.labels import Labels, check_classes
from forebay.data.spec import Field
from forebay.errors import UsageError
from forebay.media.images import Resize

VIDEO_OPTIONS = "video", "fps", "quality"

# Any source may use these, and none changes what the pack holds.
_ALWAYS_ALLOWED = {"always": True}


@dataclass(frozen=True)
class Options:
    """The checked arguments of `fb.pack`, and the facts about the run that a source needs."""

    resize: Resize = None
    max_error: float | None = None
    labels: Labels | None = None
    classes: list[str] | None = None
    frames: bool = False
    allow_gaps: bool = False
    exif_rotate: bool | None = None
    """`None` if the user did not pass it."""
    flow: bool | None = None
    """`None` if the user did not pass it."""
    fields: dict[str, str] | None = None
    """For each field's name, a member's ending or a column."""
    target: tuple[str | int, ...] | None = None
    """Columns, by name or by number from 1."""
    root: Any = None
    annotations: Any = None
    """These two are paths or URLs, as the user gave them."""
    video: str | None = None
    """One of "frames", "copy" and "h264", or `None` if the user did not pass it."""
    fps: float | None = None
    quality: float | None = None
    split: str | None = None
    """The split to pack. A finder that has chosen the split's samples sets this to `None`."""
    tokenizer: Any = None
    """A tokenizer of transformers, or its name or folder."""
    masks: Any = None
    """The path, URL or pattern of the masks that go with a folder of images."""
    tiles: bool = dataclasses.field(default=False, metadata=_ALWAYS_ALLOWED)
    """Whether lossless images and masks become tiles. `choose_source` applies it to any source."""
    in_place: bool = dataclasses.field(default=False, metadata=_ALWAYS_ALLOWED)
    """Whether `copy=False`. A source that can do that sets its listing's `root`."""
    scratch: Location | None = dataclasses.field(default=None, metadata=_ALWAYS_ALLOWED)
    """The pack's folder, on whose disk a source may spool."""
    only_listing: bool = dataclasses.field(default=False, metadata=_ALWAYS_ALLOWED)
    """Whether no shard will be written: for an estimate, or to recognise a finished pack."""
    finished_fields: tuple[Field, ...] = dataclasses.field(default=(), metadata=_ALWAYS_ALLOWED)
    """The fields of the finished pack that is in the destination, if there is one."""
    skips: bool = dataclasses.field(default=False, metadata=_ALWAYS_ALLOWED)
    workers: int = dataclasses.field(default=1, metadata=_ALWAYS_ALLOWED)

    def allow(self, source: str, *names: str) -> None:
        """Refuse any option that was given and that this kind of source has no use for."""
        if self.split is not None and "split" not in names:
            split_names.choose((), self.split, source)
        for field in dataclasses.fields(self):
            is_allowed = field.name in (*names, "split") or field.metadata.get("always")
            if not is_allowed and self.is_given(field.name):
                raise UsageError(f"{source} cannot take {field.name}.")

    def is_given(self, name: str) -> bool:
        """Whether an option was set. `video="frames"` is not counted: every source satisfies it."""
        value = getattr(self, name)
        return not (value is None or value is False or (name == "video" and value == "frames"))

    @property
    def upright(self) -> bool:
        """Whether photos and videos are turned as their orientation says."""
        return self.exif_rotate is not False

    @property
    def of_pixels(self) -> "Options":
        """Only the options that building a record needs, which can be sent to any machine."""
        return Options(
            self.resize, exif_rotate=self.exif_rotate, fps=self.fps, quality=self.quality
        )

    @property
    def resize_sides(self) -> list[int]:
        return [self.resize] if isinstance(self.resize, int) else list(self.resize or ())


def default_video(resize: Any, fps: Any) -> str:
    """How video files are stored without `video=`."""
    return "copy" if resize is None and fps is None else "h264"


def check_options(*arguments: Any, **keywords: Any) -> Options:
    """Validate and normalise the user's arguments, which are the leading fields of `Options`."""
    given = Options(*arguments, **keywords)
    resize, video, fps, quality = given.resize, given.video, given.fps, given.quality
    if not isinstance(video, str | None) or video not in (None, "frames", "copy", "h264"):
        raise UsageError(f'video must be "frames", "copy" or "h264", not {video!r}.')
    if video == "copy" and resize is not None:
        raise UsageError('video="copy" keeps the packets, and cannot resize. Use video="h264".')
    if quality is not None and (video or default_video(resize, fps)) != "h264":
        raise UsageError('quality goes with video="h264".')
    if not (given.split is None or (isinstance(given.split, str) and given.split.strip())):
        raise UsageError(
            f'split must be the name of a split, such as "train", not {given.split!r}.'
        )
    if given.in_place:
        check_in_place(given)
    bound = None if given.max_error is None else real("max_error", given.max_error, 0)
    return dataclasses.replace(
        given,
        max_error=bound or None,
        resize=_check_resize(resize),
        classes=check_classes(given.classes),
        tiles=bool(given.tiles),
        frames=bool(given.frames),
        allow_gaps=bool(given.allow_gaps),
        exif_rotate=None if given.exif_rotate is None else bool(given.exif_rotate),
        flow=None if given.flow is None else bool(given.flow),
        fields=_check_fields(given.fields),
        target=_check_target(given.target),
        fps=None if fps is None else real("fps", fps, 0.001, 1000),
        # At 0, x264 codes losslessly in another profile.
        quality=None if quality is None else real("quality", quality, 1, 51),
    )


def check_in_place(given: Options) -> Options:
    """Refuse the options that `copy=False` cannot honour."""
    changing = ("resize", "max_error", "fps", "quality", "tokenizer", "tiles")
    names = [f"{name}=" for name in changing if given.is_given(name)]
    if names := names + ['video="h264"'] * (given.video == "h264"):
        raise UsageError(
            f"{names[0]} changes the bytes that are stored, and copy=False leaves them as they "
            "are.\nLeave out one of the two."
        )
    return given


def _check_fields(fields: Any) -> dict[str, str] | None:
    if fields is None:
        return None
    if isinstance(fields, list | tuple) and all(isinstance(name, str) for name in fields):
        fields = {name: name for name in fields}
    columns = list(fields.values()) if isinstance(fields, Mapping) else []
    if not (columns and all(isinstance(column, str) and column for column in columns)):
        raise UsageError(
            "fields must give a column or an ending for each field's name, as in "
            f'{{"image": "jpg", "caption": "txt"}}, and is {fields!r}.'
        )
    for name in fields:
        if not (isinstance(name, str) and FIELD_NAME.fullmatch(name)):
            raise UsageError(f"Name the field {name!r} with letters, digits, _ and - only.")
    return dict(fields)


def _check_target(target: Any) -> tuple[str | int, ...] | None:
    if target is None:
        return None
    is_many = isinstance(target, Iterable) and not isinstance(target, str)
    columns = tuple(target) if is_many else (target,)
    if not columns or len(set(map(str, columns))) < len(columns):
        raise UsageError(f"target must be a column, or a list of different ones, not {target!r}.")
    return columns


def _check_resize(resize: int | Sequence[int] | None) -> Resize:
    if resize is None:
        return None
    if not isinstance(resize, Sequence) or isinstance(resize, str):
        return check_int("resize", resize, 1, 16_384)
    if len(resize) != 2:
        raise UsageError(f"resize must be the short side or (height, width), not {resize!r}.")
    return check_int("resize", resize[0], 1, 16_384), check_int("resize", resize[1], 1, 16_384)
