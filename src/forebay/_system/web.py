"""The rules of HTTP that fsspec leaves to its caller: range replies and `Retry-After`."""

import email.utils
import re
import time
from typing import Any

_CONTENT_RANGE = re.compile(r"bytes[ =](\d+)-(\d+)/(\d+|\*)", re.IGNORECASE)


class RangeIgnoredError(Exception):
    """The server has begun to send a large file whole, when it was asked for a part."""


class RangeRequest:
    """A request for bytes `start` to `stop` of a file of `size` bytes, which checks its reply.

    A server may send the whole file instead, if the file has at most `most_whole_bytes`.
    """

    def __init__(self, start: int, stop: int, size: int, most_whole_bytes: int) -> None:
        self._start, self._stop, self._size = start, stop, size
        self._accepts_whole = size <= max(most_whole_bytes, stop - start)
        self._sent = range(start, stop)

    async def check_headers(self, reply: Any) -> None:
        """aiohttp calls this before it reads the body."""
        reply.raise_for_status()
        if reply.status not in (200, 206):
            raise OSError(f"status {reply.status} in place of a part of the file")
        if stated := reply.headers.get("Content-Range"):
            parts = _CONTENT_RANGE.fullmatch(stated.strip())
            self._sent = range(int(parts[1]), int(parts[2]) + 1) if parts else range(0)
            if not parts or self._start not in self._sent or parts[3] not in ("*", str(self._size)):
                raise OSError(
                    f"the range {stated!r} in place of {self._start}-{self._stop - 1}/{self._size}"
                )
        elif reply.status == 200:
            self._sent = range(self._size)
            if not self._accepts_whole and reply.content_length in (None, self._size):
                raise RangeIgnoredError

    def data_in(self, body: bytes) -> bytes:
        """Return the requested bytes, or the first of them if the server chose to send fewer."""
        if len(body) != len(self._sent):
            raise OSError(f"a reply of {len(body):,} bytes in place of {len(self._sent):,}")
        return body[self._start - self._sent.start : self._stop - self._sent.start]


def retry_after(error: BaseException) -> float:
    """The seconds for which the reply behind `error` asks the client to wait, or else 0."""
    headers = getattr(error, "headers", None) or {}
    text = str(headers.get("Retry-After", "")).strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
        return float(text)
    if (until := _timestamp(text)) is None:
        return 0.0
    # The server's clock may differ from this machine's.
    return max(until - (_timestamp(headers.get("Date", "")) or time.time()), 0.0)


def _timestamp(date: str) -> float | None:
    try:
        parsed = email.utils.parsedate_tz(date)
        return email.utils.mktime_tz(parsed) if parsed else None
    except (ValueError, OverflowError):
        return None
