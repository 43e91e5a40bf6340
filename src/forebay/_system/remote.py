"""Object storage through fsspec, as enough of `pathlib.Path` for packs and their sources.

Credentials may stand in a URL or in its options. Neither its text nor any message here shows them.
"""

import contextlib
import copy
import errno
import functools
import glob
import io
import os
import random
import re
import string
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, TypeAlias, TypeVar

from forebay._credentials import redacted
from forebay._system.file_status import RemoteStatus
from forebay._system.local_paths import is_url_path
from forebay._system.reading import PAGE, File, Stream
from forebay._system.web import RangeIgnoredError, RangeRequest, retry_after
from forebay.errors import DataError, UsageError

Value = TypeVar("Value")
Reader: TypeAlias = Callable[[int, memoryview], int]
"""Fills a buffer from an offset in a file, and returns the bytes read: fewer at the file's end."""

ATTEMPTS, FIRST_PAUSE_SECONDS = 6, 0.1
_LONGEST_PAUSE_SECONDS = 600
REQUESTS_AT_ONCE = 32
# s3fs holds ten parts of an upload at once, by default of 50 MiB each.
_PART_BYTES = 8 << 20

_URL = re.compile(r"[A-Za-z][\w+.-]+://|[A-Za-z]\w+::")
_WEB = re.compile(r"https?://")
_S3 = re.compile(r"(^|::)s3a?://")
# In fsspec's chains, these stand before the :: and the URL that they wrap.
_WRAPPER = re.compile(r"[a-z]+|(zip|tar|libarchive|dir|reference|\w*cache|cached)://.*")
_FINAL = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)


class UnreachableError(DataError):
    """The storage keeps failing. No sample is at fault, so none is skipped."""


def _cause(error: Exception, *, is_web: bool) -> BaseException:
    """Return the real error: fsspec reports any failed HTTP size request as a missing file."""
    if not is_web:
        return error
    cause = (isinstance(error, FileNotFoundError) and error.__cause__) or error
    status = getattr(cause, "status", None)
    if status in (401, 403):
        return PermissionError()
    return FileNotFoundError() if status in (404, 410) else cause


@functools.cache
def _chain_lock(process: int) -> threading.Lock:
    """fsspec's caches and archives are not safe for threads. A forked child has its own lock."""
    return threading.Lock()


def _forget(cache: Any, address: str) -> None:
    """Delete a cache's copy of a file, so that the next read fetches the file again."""
    if found := cache._check_file(address):
        os.unlink(found if isinstance(found, str) else found[1])


class Url:
    """A path in fsspec. `query` is a web address's signature, which is sent but never shown."""

    def __init__(self, system: Any, path: str, text: str, query: str = "") -> None:
        self._path, self._text, self._query = path, text.rstrip("/"), query
        self._facts: dict[str, Any] | None = None
        self._made = os.getpid(), system

    @property
    def is_web(self) -> bool:
        """Whether this is plain HTTP, which gives files by name and has no folders."""
        return bool(_WEB.match(self._path))

    @property
    def _address(self) -> str:
        if not self._query:
            return self._path
        return f"{urllib.parse.quote(self._path, safe=string.punctuation)}?{self._query}"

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
        path = f"{self._path.rstrip('/')}/{name}"
        return Url(self._system, path, f"{self._text}/{name}", self._query)

    def __lt__(self, other: "Url") -> bool:
        return self._text < other._text

    @property
    def name(self) -> str:
        return self._path.rstrip("/").rpartition("/")[2]

    @property
    def parent(self) -> "Url":
        path = self._path.rstrip("/").rpartition("/")[0]
        return Url(self._system, path, self._text.removesuffix(self.name), self._query)

    def _call(self, function: Callable[..., Value], *arguments: Any, **options: Any) -> Value:
        """Call `function`, and retry with pauses that double, added to any `Retry-After`."""
        for attempt in range(ATTEMPTS):
            try:
                with _chain_lock(os.getpid()) if "::" in self._text else contextlib.nullcontext():
                    return function(*arguments, **options)
            except MemoryError:
                raise
            except RangeIgnoredError:
                raise UnreachableError(
                    f"The server of {self} sends the whole file when asked for a part.\n"
                    "Put simplecache:: before the URL, so that each file is fetched once."
                ) from None
            except TypeError as error:
                message = f"Could not use {self}: {error}.\nCheck storage_options."
                raise UsageError(message) from None
            except Exception as error:  # Each back end has errors of its own.
                if isinstance(cause := _cause(error, is_web=self.is_web), _FINAL):
                    code = errno.EACCES if isinstance(cause, PermissionError) else errno.ENOENT
                    raise type(cause)(code, os.strerror(code)) from None
                reason = f"{type(cause).__name__}: {cause}".partition("\n")[0]
            if (asked := retry_after(cause)) > _LONGEST_PAUSE_SECONDS:
                raise UnreachableError(
                    f"The server of {self} asks for a pause of {asked:,.0f} s, and forebay waits "
                    f"at most {_LONGEST_PAUSE_SECONDS} s. It gave {reason}\nTry again later."
                )
            if attempt + 1 < ATTEMPTS:
                jitter = 0.5 + random.Random().random()
                time.sleep(asked + FIRST_PAUSE_SECONDS * 2**attempt * jitter)
        raise UnreachableError(
            f"{self} could not be reached in {ATTEMPTS} tries. The last gave {reason}\n"
            "Check the endpoint, the credentials and the network."
        )

    def _info(self) -> dict[str, Any] | None:
        # A cache would look for the file in a listing of its folder, so ask what is behind it.
        system = getattr(self._system, "fs", self._system) if self.is_web else self._system
        try:
            return self._facts or self._call(system.info, self._address)
        except FileNotFoundError:
            return None
        except PermissionError:
            advice = "that its signature has not expired" if self._query else "the credentials"
            raise DataError(f"Access to {self} is denied. Check {advice}.") from None

    def exists(self) -> bool:
        return self._info() is not None

    def is_dir(self) -> bool:
        return not self.is_web and (self._info() or {}).get("type") == "directory"

    def is_file(self) -> bool:
        facts = self._info() or {}
        # A web server answers for a folder with a page, at an address that ends in a slash.
        address = facts.get("url", "").partition("?")[0]
        is_page = facts.get("mimetype") == "text/html" and address.endswith("/")
        return facts.get("type") == "file" and not is_page

    def is_symlink(self) -> bool:
        return False

    def absolute(self) -> "Url":
        return self

    def stat(self) -> Any:
        if (facts := self._info()) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        if facts["size"] is None:
            raise DataError(
                f"The server does not tell the size of {self}.\nDownload it, and give its path."
            )
        return RemoteStatus(facts, self.reader(facts["size"]))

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
        if not _S3.search(self._text):  # There it would make the bucket.
            self._call(self._system.makedirs, self._path, exist_ok=True)

    def unlink(self, *, missing_ok: bool = True) -> None:
        if self.exists():
            self._call(self._system.rm_file, self._path)

    def rmdir(self) -> None:
        if self.exists() and not list(self.iterdir()):
            self._call(self._system.rmdir, self._path)

    def open(self, mode: str = "rb") -> IO[bytes]:
        if self.is_web and (facts := self._info()) and facts["size"] is None:
            return self._call(self._system.open, self._address, mode)  # type: ignore[no-any-return]
        # fsspec's own files would not try a read again.
        file = RemoteFile(self)
        return io.BufferedReader(Stream(file.read, file.size), min(file.size + 1, _PART_BYTES))

    def reader(self, size: int) -> Reader:
        return functools.partial(self._read_range, size)

    def _read_range(self, size: int, offset: int, out: memoryview) -> int:
        done = 0
        for data in self.pieces(size, offset, offset + len(out)):
            out[done : done + len(data)] = data
            done += len(data)
        return done

    def pieces(self, size: int, start: int, stop: int) -> Iterator[bytes]:
        """Yield the replies, usually one, that hold a range of this file of `size` bytes."""
        while start < (stop := min(stop, size)):
            yield (data := self._call(self._fetch, start, stop, size))
            start += len(data)

    def _fetch(self, start: int, stop: int, size: int) -> bytes:
        """Return the bytes from `start` to `stop`, or at least the first of them."""
        system, data = self._system, b""
        if self.is_web and not hasattr(system, "fs"):
            request = RangeRequest(start, stop, size, _PART_BYTES)
            check = request.check_headers
            body = system.cat_file(self._address, start=start, end=stop, raise_for_status=check)
            return request.data_in(body)
        if self.is_web:  # One of fsspec's caches, which may have stored an error page.
            with system.open(self._address, "rb") as file:
                if (cached := file.seek(0, os.SEEK_END)) == size:
                    file.seek(start)
                    data = file.read(stop - start)
            if cached != size:
                _forget(system, self._address)
                raise OSError(f"a file of {cached:,} bytes in place of {size:,}")
        else:
            data = system.cat_file(self._address, start=start, end=stop)
        if len(data) == size > stop - start:  # The range was ignored.
            if size > _PART_BYTES:
                raise RangeIgnoredError
            return data[start:stop]
        if not 0 < len(data) <= stop - start:
            raise OSError(f"{len(data):,} bytes in place of {stop - start:,}")
        return data

    def matches(self) -> list["Url"]:
        system, chain = self._system, "".join(self._text.rpartition("::")[:2])
        return [
            Url(system, path, chain + redacted(system.unstrip_protocol(path)), self._query)
            for path in sorted(self._call(system.glob, self._path))
        ]

    def read_bytes(self) -> bytes:
        return self._call(self._system.cat_file, self._address)  # type: ignore[no-any-return]

    def upload(self, local: Path) -> None:
        """Upload a file. The object appears complete or not at all."""
        parts = {"chunksize": _PART_BYTES} if _S3.search(self._text) else {}
        self._call(self._system.put_file, str(local), self._path, **parts)


Location: TypeAlias = Path | Url


def locate(location: Any, options: Mapping[str, Any] | None = None) -> Location:
    """A path, or a URL with fsspec's `options`."""
    if isinstance(location, Url):
        return location
    if not (isinstance(location, str) and _URL.match(location)):
        if is_url_path(path := Path(location)):
            raise UsageError(
                f"{path} is a URL that was turned into a path, and has lost a slash.\n"
                "Give the URL as a string."
            )
        return path.expanduser()
    import fsspec
    from fsspec.implementations.local import LocalFileSystem

    given, innermost = dict(options or {}), location.rpartition("::")[2]
    query = innermost.partition("?")[2] if _WEB.match(innermost) else ""
    # In a chain, the options of the storage itself stand under the name of its protocol.
    if innermost != location and "://" in innermost:
        protocol = innermost.partition("://")[0]
        given[protocol] = _with_defaults(innermost, given.get(protocol, {}))
    else:
        given = _with_defaults(location, given)
    try:
        system, path = fsspec.url_to_fs(location, **given)
    except ImportError as error:
        raise UsageError(f"{location} needs a package that is not installed: {error}.") from None
    except (OSError, TypeError, ValueError) as error:
        raise UsageError(f"Could not use {location}: {error}.") from None
    if isinstance(system, LocalFileSystem):
        return Path(path)
    text = redacted(location.removesuffix(f"?{query}"))
    if _WEB.match(path):
        return Url(system, path.partition("?")[0], text, query)
    return Url(system, path, text)


def _with_defaults(url: str, given: Mapping[str, Any]) -> dict[str, Any]:
    import fsspec

    options = {"use_listings_cache": False, **given}
    if _S3.match(url):  # botocore would keep to ten connections.
        config = (fsspec.config.conf.get("s3", {}) | options).get("config_kwargs") or {}
        options["config_kwargs"] = {"max_pool_connections": REQUESTS_AT_ONCE, **config}
    elif _WEB.match(url):
        # A signature must be sent as it is spelled, and a range must be of the stored bytes.
        options.setdefault("encoded", "?" in url)
        configured = fsspec.config.conf.get("http", {}) | options
        # aiohttp reads http_proxy, https_proxy and no_proxy only when it is told to.
        options["client_kwargs"] = {"trust_env": True, **(configured.get("client_kwargs") or {})}
        options["headers"] = {"Accept-Encoding": "identity", **(options.get("headers") or {})}
    return options


def split_list(text: str) -> list[str]:
    """The entries of WebDataset's `a.tar::b.tar`. Each may be one of fsspec's chains."""
    entries, chain = [], []
    for part in text.split("::"):
        chain.append(part)
        if not _WRAPPER.fullmatch(part):
            entries.append("::".join(chain))
            chain = []
    return [*entries, "::".join(chain)] if chain else entries


def matches(pattern: Location) -> list[Location]:
    if isinstance(pattern, Path):
        return list(map(Path, sorted(glob.glob(str(pattern), recursive=True))))
    return list(pattern.matches())


class RemoteFile:
    """An object, read by ranges, with the methods of a `File`."""

    def __init__(self, url: Url, size: int | None = None) -> None:
        self.size = url.stat().st_size if size is None else size
        self._read = url.reader(self.size)

    def read(self, offset: int, out: memoryview) -> int:
        return self._read(offset, out)

    def read_uncached(self, offset: int, length: int, pages: memoryview) -> int:
        return self.read(offset, pages[offset % PAGE : offset % PAGE + length])

    def stop_read_ahead(self) -> None:
        """No page cache is involved."""

    def drop(self, start: int, stop: int) -> None:
        """No page cache is involved."""


def open_file(path: Location, *, follow_links: bool = True) -> File | RemoteFile:
    return RemoteFile(path) if isinstance(path, Url) else File(path, follow_links=follow_links)
