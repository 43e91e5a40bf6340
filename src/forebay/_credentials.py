"""Removing credentials from text that mentions URLs, before the text is shown or stored."""

import re

# pathlib turns a URL's two slashes into one, so one slash is enough.
_URL = re.compile(r"(?<![\w+.-])([A-Za-z][\w+.-]+)(://?)((?:(?!::[A-Za-z][\w+.-]*:/)\S)+)")
# A password may contain any character, including the slashes of an AWS secret key.
_USER_AND_PASSWORD = re.compile(r"[^/:\[]*:.*@")
_USER = re.compile(r"[^/]*@")
_HOST_AND_PORT = re.compile(r"[\w.-]+:\d+/")
# In user:123/45@host, the start of the password looks like a port. It is taken as a password,
# unless the "user" is plainly a host or the @ is that of an image such as icon@2x.png.
_PASSWORD_LIKE_A_PORT = re.compile(r"(?!localhost:|\d+(?:\.\d+){3}:)[\w.-]+:\d+/[^?]*@(?!\d+x\.)")
_SCHEMES_WITH_PORTS = frozenset(
    {"http", "https", "ftp", "sftp", "ssh", "smb", "hdfs", "webhdfs", "webdav", "ray"}
)
_QUERY = re.compile(r"\?[^'\"]*")


def redacted(text: str) -> str:
    """Return `text` without the user names, passwords and signatures of the URLs in it."""
    return _URL.sub(_redact_url, text) if ":/" in text else text


def _redact_url(url: re.Match[str]) -> str:
    scheme, slashes, rest = url.groups()
    has_port = scheme.lower() in _SCHEMES_WITH_PORTS and _HOST_AND_PORT.match(rest)
    with_password = _PASSWORD_LIKE_A_PORT if has_port else _USER_AND_PASSWORD
    if login := with_password.match(rest) or _USER.match(rest):
        rest = rest[login.end() :]
    # Outside the web, a question mark that no "=" follows is a glob character.
    if (query := _QUERY.search(rest)) and ("=" in query[0] or scheme.lower().startswith("http")):
        rest = rest[: query.start()] + rest[query.end() :]
    return scheme + slashes + rest
