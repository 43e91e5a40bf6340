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
from forebay.data.format import destination, manifest
from forebay.data.format.manifest import Manifest
from forebay.errors import DataError, ForebayError

KEPT_SECONDS = 7 * 24 * 3600

_RETIRED = re.compile(r"retired-(\d{5,})\.json")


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
    path = destination.reserve(folder, retired_name(current.generation), work)
    write_bytes(path, json.dumps(content).encode(), work)


def read_retired(folder: Location, generation: int) -> tuple[Manifest, int]:
    """A retired generation's manifest, and when it was retired, in seconds since 1970."""
    content = manifest.read_json(path := folder / retired_name(generation))
    if not (isinstance(content, dict) and isinstance(content.get("retired"), int)):
        raise manifest.damaged(path, "it does not say when it was retired")
    return manifest.checked(path, content.get("manifest")), content["retired"]


def reclaim(
    folder: Location, current: Manifest, work: Location, *, keeps_uncommitted: bool = False
) -> None:
    """Delete the pack's own files that neither the current generation nor a reader needs.

    The caller holds the folder's lock. `keeps_uncommitted` spares the files of a stopped update.
    """
    with writing(folder):
        names, reserved = {path.name for path in folder.iterdir()}, destination.reserved(work)
        needed = _files_of(current) | ({manifest.SKIPPED_NAME} if current.skipped else set())
        ours, ended = set() if keeps_uncommitted else set(reserved), []
        for match in filter(None, map(_RETIRED.fullmatch, sorted(names))):
            name, generation = match[0], int(match[1])
            if generation < current.generation and name == retired_name(generation):
                try:
                    retired, since = read_retired(folder, generation)
                except DataError:
                    if manifest.index_name(generation) in names:
                        raise
                    continue  # That generation is gone, and someone else has taken its name.
                if _remove_index(folder / retired.index_name, since):
                    ours |= _files_of(retired)
                    ended.append(name)
                else:
                    needed |= _files_of(retired) | {name}
        listed = skipped_name(current.generation)
        if current.generation and current.skipped and listed in names & reserved:
            write_bytes(folder / manifest.SKIPPED_NAME, (folder / listed).read_bytes(), work)
        # A retired manifest goes last, because it is the proof that its shards are the pack's.
        for name in [*sorted((ours & names) - needed - set(ended)), *ended]:
            (folder / name).unlink(missing_ok=True)
        sync_folder(folder)


def clear_up(folder: Location, work: Location) -> None:
    """Remove what this run and stopped ones have left beside a finished pack, where possible."""
    if work.is_dir() and not work.is_symlink():
        with contextlib.suppress(ForebayError):  # Leftovers do not harm the finished pack.
            reclaim(folder, manifest.read_manifest(folder), work)
            destination.remove_work(work)


def _files_of(generation: Manifest) -> set[str]:
    sizes = enumerate(generation.shard_bytes)
    return {generation.index_name, *(manifest.shard_name(n) for n, nbytes in sizes if nbytes)}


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
