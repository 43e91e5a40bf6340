"""Where bytes lie in a source, so that a pack in place can refer to them and not copy them."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from forebay._system.remote import Location
from forebay.data.files.refusal import not_in_place


class Coding(enum.IntEnum):
    """How a file holds some bytes. Packs store these numbers."""

    PLAIN = 0
    """As a part of the file."""
    WHOLE = 1
    """As all of the file."""
    DEFLATED = 2
    """As a raw deflate stream, which is a part of the file."""
    ROW_GROUP = 3
    """As a value in a row group of Parquet, which the origin's `detail` names."""


@dataclass(frozen=True, eq=False)
class Origin:
    """The `nbytes` at `offset` in a real file or object, which is never one inside an archive."""

    file: Location
    offset: int
    nbytes: int
    coding: Coding = Coding.PLAIN
    detail: bytes = b""


class Sourced(bytes):
    """Bytes that know their origin. Whatever is cut or computed from them is plain bytes again."""

    origin: Origin


def sourced(data: bytes | bytearray | memoryview, origin: Origin) -> Sourced:
    marked = Sourced(data)
    marked.origin = origin
    return marked


class Joined(bytes):
    """Bytes that a source holds in several pieces, or only in part."""

    pieces: list[bytes]


def joined(pieces: Iterable[bytes]) -> bytes:
    if len(parts := list(pieces)) == 1:
        return parts[0]
    whole = Joined(b"".join(parts))
    whole.pieces = parts
    return whole


def address(path: Location) -> str:
    """A file's absolute path, or its URL with no credentials."""
    if isinstance(path := path.absolute(), Path) and ".." in path.parts:
        # The pack must not depend on the folder that it happened to be made from.
        climb = len(path.parts) - path.parts[::-1].index("..")
        path = Path(*path.parts[:climb]).resolve().joinpath(*path.parts[climb:])
    return str(path)


def may_leave(name: str) -> bool:
    """Whether a name could lead out of the folder that it is joined to."""
    return name.startswith("/") or "/../" in f"/{name}/"


def name_under(root: Location, file: Location) -> str:
    """The name that a pack keeps for a file. The root alone says where a pack may read."""
    whole, top = address(file), address(root).rstrip("/") + "/"
    if not whole.startswith(top) or may_leave(name := whole[len(top) :]):
        raise not_in_place(
            f"{file} is not under {root}, where other files of the source are",
            "pack the files of each place by themselves and join the packs with fb.concat",
        )
    return name
