import os
import re
from pathlib import Path

from forebay.errors import UsageError

# pathlib turns a URL's two slashes into one, so one slash is enough.
_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+:/")
_FILE_URL = re.compile(r"file:(//)?(?=/)")


def local_path(value: str | os.PathLike[str], argument: str) -> Path:
    """Return `value` as a path with `~` expanded, or raise if it is a URL.

    `argument` is what the user calls the value, such as "output=" or "--weights".
    """
    text = os.fspath(value)
    if scheme := _FILE_URL.match(text):
        return Path(text[scheme.end() :])
    if _URL.match(text):
        raise UsageError(
            f"{argument} takes a path on this machine, but {text} is a URL.\n"
            "Give a local path, and copy the files to or from the storage yourself."
        )
    return Path(text).expanduser()


def is_url_path(path: Path) -> bool:
    """Return whether `path` was made from a URL, as `Path("s3://bucket/data")` is."""
    return bool(_URL.match(str(path)))
