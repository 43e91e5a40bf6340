"""The folder that a pack is written to: claiming it, and clearing up after a run.

A file's name does not show who made it. So a run *reserves* each name before it writes that file,
by a marker in its work folder. Only files that are reserved, or that a manifest lists, are ever
replaced or deleted.
"""

import contextlib
import re
from collections.abc import Iterator

from forebay._system.atomic import TEMPORARY_SUFFIX, locked, sync_folder, write_bytes, writing
from forebay._system.remote import Location, Url
from forebay._system.terminal import some
from forebay.data.format import manifest
from forebay.errors import DataError, UsageError

WORK = ".forebay-packing"
"""The folder of parts and unfinished files. It marks a pack that is being written."""

_MARKER = ".reserved"
_OF_A_PACK = re.compile(r"(shard|index|skipped|retired)(-\d{5,})?\.\w+")
_OTHER_FILES = (manifest.INDEX_NAME, manifest.SKIPPED_NAME)
# What a desktop or a fresh file system puts into a folder that its owner thinks empty.
_HARMLESS = (".DS_Store", "Thumbs.db", "desktop.ini", "lost+found")


def contents(folder: Location) -> list[str]:
    return sorted(path.name for path in folder.iterdir() if path.name not in _HARMLESS)


def is_finished(folder: Location) -> bool:
    return (folder / manifest.NAME).exists() and has_index(folder)


def has_index(folder: Location) -> bool:
    """Whether the folder holds the index of a pack of any generation."""
    if (folder / manifest.INDEX_NAME).exists():
        return True
    return (folder / manifest.NAME).exists() and any(
        manifest.INDEX_NAMES.fullmatch(path.name) for path in folder.iterdir()
    )


def check_destination(folder: Location) -> None:
    """Refuse a destination that holds anything but a finished or partly written pack."""
    if isinstance(folder, Url) and folder.is_web:
        raise UsageError(f"{folder} is on a web server. Pack into a folder, and upload that.")
    if not folder.exists():
        return
    if not folder.is_dir():
        raise UsageError(f"{folder} is a file, and a pack is a folder. Choose another name.")
    with writing(folder):
        foreign = contents(folder)
    if is_finished(folder):
        return
    unknown = [
        name
        for name in foreign
        if name not in _OTHER_FILES and not manifest.SHARD_NAMES.fullmatch(name)
    ]
    has_metadata = manifest.NAME in foreign or manifest.INDEX_NAME in foreign
    if WORK in foreign and not (folder / WORK).is_symlink():
        foreign = sorted(set(foreign) - reserved(folder / WORK) - {WORK})
    elif has_metadata and set(unknown) <= {manifest.NAME} and len(foreign) > 1:
        raise UsageError(
            f"{folder} looks like a pack that has lost its manifest or its index.\n"
            "Delete it to pack anew, or choose another folder."
        )
    if foreign:
        raise UsageError(
            f"{folder} holds {some(foreign)}, which packing did not put there.\n"
            "Pack into a new or empty folder."
        )


@contextlib.contextmanager
def claimed(folder: Location, *, updates: bool = False) -> Iterator[Location]:
    """Hold the folder for one packer, after waiting for any other. Yields its work folder."""
    with contextlib.ExitStack() as stack:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(folder))
            check_destination(folder)
            if updates and (folder / WORK).is_symlink():
                raise UsageError(
                    f"{folder / WORK} is a link, which packing did not make. Remove it."
                )
            if updates or not is_finished(folder):
                (folder / WORK).mkdir(exist_ok=True)
                sync_folder(folder)
                _remove(folder / WORK, TEMPORARY_SUFFIX)
                if isinstance(folder, Url):  # Object storage has no empty folders.
                    write_bytes(folder / WORK / "begun.tar.part", b"")
        yield folder / WORK


def reserve(folder: Location, name: str, work: Location, *, is_listed: bool = False) -> Location:
    """The path of a file that this run may write. Raises if someone else's file is there.

    `is_listed` says that the manifest lists the file, which proves that packing made it.
    """
    path, marker = folder / name, work / (name + _MARKER)
    with writing(folder):
        if marker.exists():
            return path
        is_taken = not is_listed and (path.exists() or path.is_symlink())
        if is_taken and not (work / f"{name}.part").exists():
            raise DataError(
                f"{folder} holds {name}, which packing did not put there, and the pack needs that "
                "name.\nMove the file out of the folder, and run the same job again."
            )
    write_bytes(marker, b"")
    return path


def reserved(work: Location) -> set[str]:
    """The names that unfinished runs have reserved. Earlier releases left only parts to go by."""
    with writing(work):
        names = [path.name for path in work.iterdir()] if work.is_dir() else []
    stems = {name.rpartition(".")[0] for name in names if name.endswith((_MARKER, ".tar.part"))}
    return set(filter(_OF_A_PACK.fullmatch, stems))


def _remove(work: Location, *endings: str) -> None:
    for path in list[Location](work.iterdir()):
        if path.name.endswith(endings):
            path.unlink()


def remove_work(work: Location) -> None:
    with contextlib.suppress(OSError):  # Leftovers do not harm the finished pack.
        _remove(work, ".tar.part", _MARKER, TEMPORARY_SUFFIX)
        work.rmdir()
