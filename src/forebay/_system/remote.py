"""Object storage through fsspec, as enough of `pathlib.Path` for packs and their sources.

Credentials may stand in a URL or in its options. Neither its text nor any message here shows them.
"""

import copy
import errno
import glob
import os
import random
import re
import time
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, TypeAlias, TypeVar

import xxhash

from forebay._system.reading import PAGE, File
from forebay.errors import DataError, UsageError

Value = TypeVar("Value")

ATTEMPTS, FIRST_PAUSE_SECONDS = 6, 0.1
REQUESTS_AT_ONCE = 32
# s3fs holds ten parts of an upload at once, by default of 50 MiB each.
_PART_BYTES = 8 << 20

_URL = re.compile(r"[A-Za-z][\w+.-]+(::|://)")
_SECRETS = re.compile(r"(?<=://)[^/\s]*@|(?<=\S)\?[^\s'\"]*=[^\s'\"]*")
_FINAL = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)


class UnreachableError(DataError):
    """The storage keeps failing. That is no fault of a sample's, so none is skipped for it."""


def redacted(text: str) -> str:
    return _SECRETS.sub("", text) if "://" in text else text


class Url:
    def __init__(
        self, system: Any, path: str, text: str, facts: dict[str, Any] | None = None
    ) -> None:
        self._path, self._text, self._facts = path, text.rstrip("/"), facts
        self._made = os.getpid(), system

    @property
    def _system(self) -> Any:
        """A forked child, such as a `DataLoader`'s worker, needs connections of its own."""
        if self._made[0] != os.getpid():
            self._made = os.getpid(), copy.copy(self._made[1])
        return self._made[1]

    def __str__(self) -> str:
        return self._text

    __repr__ = __str__

    def __truediv__(self, name: str) -> "Url":
        return Url(self._system, f"{self._path.rstrip('/')}/{name}", f"{self._text}/{name}")

    def __lt__(self, other: "Url") -> bool:
        return self._text < other._text

    @property
    def name(self) -> str:
        return self._path.rstrip("/").rpartition("/")[2]

    def _call(self, function: Callable[..., Value], *arguments: Any, **options: Any) -> Value:
        """With pauses that double, as servers that shed load ask for."""
        for attempt in range(ATTEMPTS):
            try:
                return function(*arguments, **options)
            except _FINAL as error:
                code = errno.EACCES if isinstance(error, PermissionError) else errno.ENOENT
                raise type(error)(code, os.strerror(code)) from None
            except MemoryError:
                raise
            except TypeError as error:
                raise UsageError(
                    redacted(f"Could not use {self}: {error}.\nCheck storage_options.")
                ) from None
            except Exception as error:  # Each back end has errors of its own.
                reason = redacted(f"{type(error).__name__}: {error}").partition("\n")[0]
            if attempt + 1 < ATTEMPTS:
                time.sleep(FIRST_PAUSE_SECONDS * 2**attempt * (0.5 + random.Random().random()))
        raise UnreachableError(
            f"{self} could not be reached in {ATTEMPTS} tries. The last gave {reason}\n"
            "Check the endpoint, the credentials and the network."
        )

    def _info(self) -> dict[str, Any] | None:
        try:
            return self._facts or self._call(self._system.info, self._path)
        except FileNotFoundError:
            return None
        except PermissionError:
            raise DataError(f"Access to {self} is denied. Check the credentials.") from None

    def exists(self) -> bool:
        return self._info() is not None

    def is_dir(self) -> bool:
        return (self._info() or {}).get("type") == "directory"

    def is_file(self) -> bool:
        return (self._info() or {}).get("type") == "file"

    def is_symlink(self) -> bool:
        return False

    def absolute(self) -> "Url":
        return self

    def stat(self) -> Any:
        if (facts := self._info()) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        version = next((facts[key] for key in ("ETag", "etag", "mtime") if key in facts), "")
        stamp = xxhash.xxh3_64_intdigest(str(version).encode()) >> 1
        return types.SimpleNamespace(st_size=facts["size"], st_mtime_ns=stamp)

    def iterdir(self) -> Iterator["Url"]:
        try:
            listed = self._call(self._system.ls, self._path, detail=True)
        except FileNotFoundError:  # A folder is there only while it holds something.
            return
        for facts in listed:
            if (path := facts["name"].rstrip("/")) != self._path.rstrip("/"):
                child = self / path.rpartition("/")[2]
                child._facts = facts
                yield child

    def mkdir(self, *, parents: bool = True, exist_ok: bool = True) -> None:
        if "s3" not in self._system.protocol:  # There it would make the bucket.
            self._call(self._system.makedirs, self._path, exist_ok=True)

    def unlink(self, *, missing_ok: bool = True) -> None:
        if self.exists():
            self._call(self._system.rm_file, self._path)

    def rmdir(self) -> None:
        if self.exists() and not list(self.iterdir()):
            self._call(self._system.rmdir, self._path)

    def open(self, mode: str = "rb") -> IO[bytes]:
        return self._call(self._system.open, self._path, mode)  # type: ignore[no-any-return]

    def read_bytes(self) -> bytes:
        return self._call(self._system.cat_file, self._path)  # type: ignore[no-any-return]

    def upload(self, local: Path) -> None:
        """An object appears whole or not at all."""
        parts = {"chunksize": _PART_BYTES} if "s3" in self._system.protocol else {}
        self._call(self._system.put_file, str(local), self._path, **parts)


Location: TypeAlias = Path | Url


def locate(place: Any, options: Mapping[str, Any] | None = None) -> Location:
    """A path, or a URL with fsspec's `options`."""
    if isinstance(place, Url):
        return place
    if not (isinstance(place, str) and _URL.match(place)):
        return Path(place).expanduser()
    import fsspec

    options = {"use_listings_cache": False, **(options or {})}
    if place.startswith(("s3://", "s3a://")):  # botocore would keep to ten connections.
        given = (fsspec.config.conf.get("s3", {}) | options).get("config_kwargs") or {}
        options["config_kwargs"] = {"max_pool_connections": REQUESTS_AT_ONCE, **given}
    try:
        system, path = fsspec.url_to_fs(place, **options)
    except ImportError as error:
        raise UsageError(
            f"{redacted(place)} needs a package that is not installed: {error}."
        ) from None
    except (OSError, TypeError, ValueError) as error:
        raise UsageError(redacted(f"Could not use {place}: {error}.")) from None
    return Path(path) if "file" in system.protocol else Url(system, path, redacted(place))


def matches(pattern: Location) -> list[Location]:
    if isinstance(pattern, Path):
        return list(map(Path, sorted(glob.glob(str(pattern), recursive=True))))
    system = pattern._system
    paths = sorted(pattern._call(system.glob, pattern._path))
    return [Url(system, path, redacted(system.unstrip_protocol(path))) for path in paths]


class RemoteFile:
    """An object, read by ranges, with the methods of a `File`."""

    def __init__(self, url: Url, size: int | None = None) -> None:
        self._url, self.size = url, url.stat().st_size if size is None else size

    def read(self, offset: int, out: memoryview) -> int:
        wanted, done = max(min(len(out), self.size - offset), 0), 0

        def some(start: int) -> bytes:
            system, path = self._url._system, self._url._path
            data: bytes = system.cat_file(path, start=start, end=offset + wanted)
            if not 0 < len(data) <= offset + wanted - start:
                raise OSError(f"{len(data):,} bytes in place of {offset + wanted - start:,}")
            return data

        while done < wanted:
            data = self._url._call(some, offset + done)
            out[done : done + len(data)] = data
            done += len(data)
        return done

    def read_uncached(self, offset: int, length: int, pages: memoryview) -> int:
        return self.read(offset, pages[offset % PAGE : offset % PAGE + length])

    def stop_read_ahead(self) -> None:
        """No page cache is involved."""

    def drop(self, start: int, stop: int) -> None:
        """No page cache is involved."""


def open_file(place: Location, *, follow_links: bool = True) -> File | RemoteFile:
    return RemoteFile(place) if isinstance(place, Url) else File(place, follow_links=follow_links)
