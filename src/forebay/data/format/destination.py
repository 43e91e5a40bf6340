"""The folder that a pack is written to: claiming it, and clearing up after a run."""

import contextlib
from collections.abc import Iterator

from forebay._system.atomic import TEMPORARY_SUFFIX, locked, sync_folder, write_bytes, writing
from forebay._system.remote import Location, Url
from forebay._system.terminal import some
from forebay.data.format import manifest
from forebay.errors import UsageError

WORK = ".forebay-packing"
"""The folder of parts and unfinished files. It marks a pack that is being written."""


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
        foreign = [name for name in unknown if name != WORK]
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


def remove_stale(folder: Location, shards: int) -> None:
    """Remove what an earlier run over a larger source left, and this one does not replace."""
    with writing(folder):
        for name in contents(folder):
            shard = manifest.SHARD_NAMES.fullmatch(name)
            if name in _OTHER_FILES or (shard and int(shard[1]) >= shards):
                (folder / name).unlink()


def _remove(work: Location, *endings: str) -> None:
    for path in list[Location](work.iterdir()):
        if path.name.endswith(endings):
            path.unlink()


def remove_work(work: Location) -> None:
    if work.is_dir() and not work.is_symlink():
        with contextlib.suppress(OSError):  # Leftovers do not harm the finished pack.
            _remove(work, ".tar.part", TEMPORARY_SUFFIX)
            work.rmdir()
