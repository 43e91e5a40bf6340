"""Decide from their names what the files in a column are, and read those that are not pictures."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from forebay.data import timed_marks
from forebay.data.codecs.array import ArrayCodec
from forebay.data.codecs.text import BytesCodec, TextCodec
from forebay.data.sources import timed_values
from forebay.data.sources.fields import picture_field, picture_mark
from forebay.data.sources.named_files import is_picture
from forebay.data.spec import Field
from forebay.data.suffixes import SOUND_SUFFIXES, SUFFIXES, UNLISTED_IMAGE_SUFFIXES, suffix_of
from forebay.media.images import BadMediaError
from forebay.media.npy import read_npy

_KINDS = {
    **dict.fromkeys(UNLISTED_IMAGE_SUFFIXES, "image"),
    **dict.fromkeys(SOUND_SUFFIXES, "audio"),
    **dict.fromkeys(SUFFIXES["video"], "video"),
    "npy": "array",
    "txt": "text",
}


def kind_of(paths: Iterable[str]) -> str:
    """What most of the files are: "image", "video", "audio", "array", "text" or just "file"."""
    kinds = Counter(
        "image" if is_picture(path) else _KINDS.get(suffix_of(path), "file")
        for path in paths
        if path
    )
    return kinds.most_common(1)[0][0] if kinds else "file"


def file_field(name: str, paths: Iterable[str], expects_pictures: bool) -> Field:
    """The field for these files. Where pictures are expected, an unknown ending may be one."""
    kind = kind_of(paths)
    is_unknown = kind == "file" and (expects_pictures or not any(map(suffix_of, paths)))
    if kind == "image" or is_unknown:
        return picture_field(name)
    if kind == "video":
        return timed_values.file_field(name)
    if kind == "array":
        return ArrayCodec.new_field(name)
    return (TextCodec if kind == "text" else BytesCodec).new_field(name)


def reader_of(field: Field) -> Callable[[bytes], Any]:
    """The function that makes a field's value from the bytes of its file."""
    readers: dict[str, Callable[[bytes], Any]] = {
        BytesCodec.name: bytes,
        ArrayCodec.name: read_npy,
        TextCodec.name: _read_text,
    }
    return timed_marks.Video if field.timed else readers.get(field.codec) or picture_mark(field)


def _read_text(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise BadMediaError("has a text file that is not UTF-8") from None
