"""Writing that survives a kill: write aside, sync, rename."""

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from forebay._system.reading import advise
from forebay._system.remote import Location, Url
from forebay.errors import ForebayError, StorageError

TEMPORARY_SUFFIX = ".forebay-tmp"
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EBADF)


@contextlib.contextmanager
def writing(path: Location) -> Iterator[None]:
    """Report a failure of the file system as a `StorageError` about `path`."""
    try:
        yield
    except ForebayError:
        raise
    except OSError as error:
        holder = "bucket" if isinstance(path, Url) else "folder"
        failure = StorageError(
            f"Could not write {path}: {error.strerror or error}.\n"
            f"Check that the {holder} exists, is writable and has room, then try again."
        )
        failure.errno = error.errno
        raise failure from error


@contextlib.contextmanager
def write_aside(path: Location, scratch: Location | None = None) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` if the block succeeds, and otherwise leaves no trace.

    It is written in the folder `scratch`, by default the one that holds `path`. It keeps the
    permissions of the file that it replaces.
    """
    if isinstance(path, Url):
        with writing(path), tempfile.TemporaryDirectory(prefix="forebay-") as folder:
            with (local := Path(folder, "upload")).open("xb") as file:
                yield file
            path.upload(local)
        return
    parent = scratch if isinstance(scratch, Path) else path.parent
    temporary = parent / f".{secrets.token_hex(8)}{TEMPORARY_SUFFIX}"
    try:
        with writing(path):
            with _create_like(path, temporary) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, path)
            sync_folder(path.parent)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


@contextlib.contextmanager
def _create_like(original: Path, path: Path) -> Iterator[BinaryIO]:
    """Create `path` with the owner and permissions of `original`, if that file exists."""
    if not original.is_file():
        with path.open("xb") as file:
            yield file
        return
    # The file is private until it has the original's permissions, so nobody else can open it early.
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        status = original.stat()
        for owner, group in (-1, status.st_gid), (status.st_uid, -1):
            with contextlib.suppress(OSError):  # Only root may give a file away.
                os.fchown(file.fileno(), owner, group)
        with contextlib.suppress(PermissionError):  # Some file systems have no permissions.
            shutil.copystat(original, path)
            os.utime(path)
        yield file


@contextlib.contextmanager
def write_output(path: Path) -> Iterator[BinaryIO]:
    """`write_aside` for a file that the user has named, which may be a link, a pipe or a device."""
    if path == Path("/dev/stdout"):  # It may lead to a file that others write to as well.
        sys.stdout.flush()
        with writing(path), open(os.dup(1), "wb") as file:
            yield file
    elif path.exists() and not path.is_file():
        with writing(path), path.open("wb") as file:
            yield file
    else:
        with write_aside(path.resolve() if path.is_symlink() else path) as file:
            yield file


def write_through(file: BinaryIO) -> int:
    """Take a file out of the page cache, where it counts as memory. Returns its size so far."""
    file.flush()
    os.fsync(file.fileno())
    advise(file.fileno(), 0, 0, "DONTNEED")
    return file.tell()


def write_bytes(path: Location, data: bytes, scratch: Location | None = None) -> None:
    with write_aside(path, scratch) as file:
        file.write(data)


@contextlib.contextmanager
def _descriptor(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync_folder(folder: Location) -> None:
    """Make the names in a folder durable, unless its file system has no way to."""
    if isinstance(folder, Path):
        try:
            with _descriptor(folder) as descriptor:
                os.fsync(descriptor)
        except OSError as error:
            # A folder that may be written but not listed cannot even be opened.
            if error.errno not in (*_CANNOT_SYNC, errno.EACCES):
                raise


@contextlib.contextmanager
def locked(folder: Location, *, wait: bool = True, shared: bool = False) -> Iterator[None]:
    """Lock a folder against other processes that call `locked`. A kill releases the lock.

    Without `wait`, a folder that is taken raises `BlockingIOError`. Any number may hold it
    `shared`. Object storage has no locks.
    """
    if isinstance(folder, Url):
        yield
        return
    with _descriptor(folder) as descriptor:
        try:
            mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
            fcntl.flock(descriptor, mode if wait else mode | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:
            pass  # Some network file systems cannot lock a folder.
        yield
