"""The generations of a pack: each update makes one, and readers keep the one that they opened.

A generation is a manifest, its index and the shards that the manifest lists. No file of a
generation is ever changed, and no name is used for other content once it has been committed. An
update writes new shards and a new index, saves the manifest as a *retired* one, and commits by
replacing `manifest.json`.

A reader holds a shared lock on its index. A retired generation is deleted when nobody holds that
lock, or, on storage that has no locks, a week after it was retired.
"""

import contextlib
import errno
import fcntl
import json
import os
import re
import time
from pathlib import Path

from forebay._system.atomic import sync_folder, write_bytes, writing
from forebay._system.reading import File
from forebay._system.remote import Location
from forebay.data.format import manifest
from forebay.data.format.manifest import Manifest

KEPT_SECONDS = 7 * 24 * 3600

_RETIRED = re.compile(r"retired-(\d{5,})\.json")
_SKIPPED = re.compile(r"skipped-(\d{5,})\.jsonl")
_OF_GENERATION = re.compile(r"(?:index|retired|skipped)-(\d+)\.\w+")


def retired_name(generation: int) -> str:
    return f"retired-{generation:05d}.json"


def skipped_name(generation: int) -> str:
    """Where an update lists its bad samples until `reclaim` makes that list `skipped.jsonl`."""
    return f"skipped-{generation:05d}.jsonl" if generation else manifest.SKIPPED_NAME


def hold(index: File) -> None:
    """Keep a generation for as long as its index is open, unless it has just been deleted."""
    with contextlib.suppress(OSError):  # Without locks, `reclaim` goes by the time.
        fcntl.flock(index.descriptor, fcntl.LOCK_SH)


def retire(folder: Location, current: Manifest, work: Location) -> None:
    """Save the manifest that is about to be replaced, for the readers of its generation."""
    content = {"retired": int(time.time()), "manifest": json.loads(current.to_bytes())}
    write_bytes(folder / retired_name(current.generation), json.dumps(content).encode(), work)


def read_retired(folder: Location, generation: int) -> tuple[Manifest, int]:
    """A retired generation's manifest, and when it was retired, in seconds since 1970."""
    content = manifest.read_json(path := folder / retired_name(generation))
    if not (isinstance(content, dict) and isinstance(content.get("retired"), int)):
        raise manifest.damaged(path, "it does not say when it was retired")
    return manifest.checked(path, content.get("manifest")), content["retired"]


def reclaim(
    folder: Location, current: Manifest, work: Location, *, keeps_uncommitted: bool = False
) -> None:
    """Delete what neither the current generation nor a reader needs.

    The caller holds the folder's lock. `keeps_uncommitted` spares the shards of a stopped update.
    """
    with writing(folder):
        names = sorted(
            path.name for path in folder.iterdir() if not _is_foreign(path.name, current)
        )
        in_use = [current]
        for name in names:
            if match := _RETIRED.fullmatch(name):
                if (generation := int(match[1])) < current.generation:
                    retired, since = read_retired(folder, generation)
                    if not _remove_index(folder / retired.index_name, since):
                        in_use.append(retired)
                        continue
                (folder / name).unlink()
        needed = {described.index_name for described in in_use}
        for described in in_use:
            sizes = enumerate(described.shard_bytes)
            needed.update(manifest.shard_name(number) for number, nbytes in sizes if nbytes)
        for name in set(names) - needed:
            shard = manifest.SHARD_NAMES.fullmatch(name)
            if shard and keeps_uncommitted and int(shard[1]) >= len(current.shard_bytes):
                continue
            if shard or manifest.INDEX_NAMES.fullmatch(name):
                (folder / name).unlink(missing_ok=True)
        _publish_skipped(folder, current, names, work)
        sync_folder(folder)


def _is_foreign(name: str, current: Manifest) -> bool:
    """Whether a name like a generation's has a number that no update has used, such as a date."""
    match = _OF_GENERATION.fullmatch(name)
    return match is not None and int(match[1]) > current.generation + 1


def _remove_index(path: Location, retired: int) -> bool:
    """Delete a retired index unless it may have a reader, and return whether it is gone."""
    if not path.exists():
        return True
    with contextlib.ExitStack() as stack:
        try:
            if not isinstance(path, Path):
                raise OSError(errno.ENOLCK, "object storage has no locks")
            # NFS gives an exclusive lock only to a file that is open for writing.
            mode = "r+b" if os.access(path, os.W_OK) else "rb"
            fcntl.flock(stack.enter_context(path.open(mode)), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:
            if time.time() < retired + KEPT_SECONDS:
                return False
        path.unlink()
    return True


def _publish_skipped(folder: Location, current: Manifest, names: list[str], work: Location) -> None:
    for name in filter(_SKIPPED.fullmatch, names):
        if name == skipped_name(current.generation) and current.skipped:
            write_bytes(folder / manifest.SKIPPED_NAME, (folder / name).read_bytes(), work)
        (folder / name).unlink()
    if not current.skipped:
        (folder / manifest.SKIPPED_NAME).unlink(missing_ok=True)
