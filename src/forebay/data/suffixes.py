"""The endings that name kinds of file. Letter case never matters."""

import os
import re
from typing import Any

IMAGE_SUFFIXES = frozenset(
    {"bmp", "jfif", "jpe", "jpeg", "jpg", "pgm", "png", "ppm", "tif", "tiff", "webp"}
)
# Pillow decodes these too, but a listing of a folder leaves them out, as torchvision's does.
RARE_IMAGE_SUFFIXES = frozenset({"gif", "jp2"})
UNLISTED_IMAGE_SUFFIXES = RARE_IMAGE_SUFFIXES | {"avif", "heic", "heif", "jxl", "pbm"}

# In order of precedence, for where flow lies beside pictures of it or videos beside thumbnails.
SUFFIXES = {
    "flo": frozenset({"flo"}),
    "npy": frozenset({"npy"}),
    "video": frozenset(
        {"avi", "flv", "m4v", "mkv", "mov", "mp4", "mpeg", "mpg", "ogv", "webm", "wmv"}
        | {"3g2", "3gp", "m2ts", "mts", "mxf", "ts"}
    ),
    "images": IMAGE_SUFFIXES,
}
MEDIA_SUFFIXES = frozenset[str]().union(*SUFFIXES.values())
SOUND_SUFFIXES = frozenset(
    {"aac", "aif", "aiff", "au", "flac", "m4a", "mp3", "oga", "ogg", "opus", "sph", "wav", "wma"}
)
_VIDEO_OR_TYPESCRIPT = ("ts", "mts")

_COMPRESSED = r"(\.(gz|bz2|xz|lzma|lz4|zstd?|zip))?"


def _ending_in(endings: str) -> re.Pattern[str]:
    """A pattern whose `fullmatch` accepts the names with one of these endings."""
    return re.compile(rf".*\.({endings})", re.IGNORECASE)


READABLE_TAR = _ending_in(r"tar(\.(gz|bz2|xz|zstd?))?|tgz|tbz2?|txz|tzst")
TAR = _ending_in(r"tar(\.\w+)?|tgz|tbz2?|txz|tzst")
"""Any tar, including one whose compression forebay cannot read and must report."""
PARQUET = _ending_in("parquet|pq")
TABLE = _ending_in("csv|tsv|parquet|pq")
COMPRESSED_OR_PLAIN_TABLE = _ending_in(r"(csv|tsv|parquet|pq)(\.\w+)?")
JSON_LINES = _ending_in(f"(jsonl?|ndjson){_COMPRESSED}")
TEXT_TABLE = _ending_in(f"(csv|tsv|txt){_COMPRESSED}")


def suffix_of(name: str) -> str:
    """The last ending of a name, in lower case and without its dot."""
    return os.path.splitext(name)[1][1:].lower()


def suffix_of_file(file: Any) -> str:
    """As `suffix_of`, for a path or a folder's entry. TypeScript gives "", since it is no video."""
    if (suffix := suffix_of(file.name)) not in _VIDEO_OR_TYPESCRIPT:
        return suffix
    try:
        with file.open("rb") if hasattr(file, "open") else open(file, "rb") as stream:
            head = stream.read(1024)
    except OSError:  # The error is reported when the file is packed.
        return suffix
    # A transport stream's packets are full of these two bytes, and UTF-8 text has neither.
    return suffix if b"\0" in head or b"\xff" in head else ""


def without_video_suffix(name: str) -> str:
    return os.path.splitext(name)[0] if suffix_of(name) in SUFFIXES["video"] else name
