"""Refuse, before any work is done, to write what cannot fit on its disk."""

import errno
import os
from pathlib import Path

from forebay._system.remote import Location
from forebay._system.sizes import format_size
from forebay.data.files.spool import scratch_folder
from forebay.errors import StorageError

_MAKE_ROOM = "Free some space, or pack to another disk."
_OR_IN_PLACE = (
    "Pass copy=False to write only an index and leave the data where it is, or free some space."
)


def free_bytes(dest: Location | None) -> int | None:
    """The room on the disk that holds `dest`, or `None` if that is unknown."""
    if not isinstance(dest, Path):
        return None
    try:
        disk = os.statvfs(scratch_folder(dest))
    except OSError:
        return None
    # The superuser may also fill the reserved blocks. Some mounts of buckets report no size at all.
    blocks = disk.f_bavail if os.geteuid() else disk.f_bfree
    return blocks * disk.f_frsize if disk.f_blocks else None


def check_room(dest: Location | None, needed: int, *, could_stay_in_place: bool = False) -> None:
    """Raise if the disk of `dest` cannot take `needed` more bytes, which must be a lower bound."""
    if (free := free_bytes(dest)) is None or needed <= free:
        return
    failure = StorageError(
        f"{dest} needs at least {format_size(needed)} more for the pack, and its disk has "
        f"{format_size(free)} free.\n{_OR_IN_PLACE if could_stay_in_place else _MAKE_ROOM}"
    )
    failure.errno = errno.ENOSPC
    raise failure
