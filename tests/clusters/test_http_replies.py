"""What a web server may answer, other than the bytes that were asked for."""

import http.server
import io
import re
import threading
import types

import numpy as np
import pytest
from making import write_tar

import forebay as fb
from forebay._system import remote
from forebay._system.remote import RemoteFile, locate
from forebay.errors import DataError

CONTENT = bytes(range(200))
PAGE = b"<html>Back soon</html>"

pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves one file under every name. A GET first takes the next of the scripted replies."""

    def do_GET(self):
        site = self.server
        site.asked.append(self.path)
        status, headers, body = 200, site.headers, site.content
        if site.scripted and self.command == "GET":
            status, headers, body = site.scripted.pop(0)
        elif "/folder?" in self.path:
            status, headers = 301, {"Location": self.path.replace("?", "/?")}
        elif "/folder/" in self.path:
            headers = {"Content-Type": "text/html"}
        elif span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            status, headers = 206, {"Content-Range": f"bytes {span[1]}-{span[2]}/{len(body)}"}
            body = body[int(span[1]) : int(span[2]) + 1]
        self.send_response_only(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET


def serve():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        site.url = f"http://127.0.0.1:{site.server_port}"
        site.content, site.headers, site.scripted, site.asked = CONTENT, {}, [], []
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        yield site
        site.shutdown()


site, proxy = pytest.fixture(serve, name="site"), pytest.fixture(serve, name="proxy")


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(remote, "time", types.SimpleNamespace(sleep=(pauses := []).append))
    return pauses


def read_part(url, options=None):
    out = bytearray(len(PAGE))
    RemoteFile(locate(url, options)).read(10, memoryview(out))
    return out


@pytest.mark.parametrize(
    "reply",
    [
        (200, {}, PAGE),
        (200, {}, PAGE[:5]),
        (202, {}, PAGE),
        (206, {}, PAGE[:5]),
        (206, {"Content-Range": "bytes 11-32/200"}, CONTENT[11:33]),
        (206, {"Content-Range": "bytes 0-21/200"}, CONTENT[:22]),
        (206, {"Content-Range": "bytes 10-31/300"}, PAGE),
        (206, {"Content-Range": "bytes 10-31/200"}, PAGE[:5]),
        (206, {"Content-Range": "bytes 10-14/200"}, CONTENT[10:15]),
        (206, {"Content-Range": "nonsense"}, PAGE),
        (200, {}, CONTENT),
    ],
)
def test_only_the_requested_bytes_are_data(reply, site):
    site.scripted = [reply]
    assert read_part(f"{site.url}/a.bin") == CONTENT[10:32]


@pytest.mark.parametrize("cache", ["simplecache", "filecache"])
def test_a_cache_does_not_keep_an_error_page(cache, site, tmp_path):
    site.scripted = [(200, {}, PAGE * 2)]
    options = {cache: {"cache_storage": str(tmp_path)}}
    assert read_part(f"{cache}::{site.url}/a.bin", options) == CONTENT[10:32]


def test_an_error_page_that_stays_raises(site):
    site.scripted = [(200, {}, PAGE)] * 6
    with pytest.raises(DataError, match="22 bytes in place of 200"):
        read_part(f"{site.url}/a.bin")


@pytest.mark.parametrize(
    ("asked", "seconds"), [("40", 40), ("Mon, 01 Jan 2024 00:01:30 GMT", 90), ("soon", 0)]
)
def test_retry_after_is_waited_for(asked, seconds, site, pauses):
    site.scripted = [(429, {"Retry-After": asked, "Date": "Mon, 01 Jan 2024 00:00:00 GMT"}, b"")]
    assert read_part(f"{site.url}/a.bin") == CONTENT[10:32]
    assert [int(pause) for pause in pauses] == [seconds]


def test_a_pause_of_hours_raises(site):
    site.scripted = [(503, {"Retry-After": "7200"}, b"")]
    with pytest.raises(DataError, match="a pause of 7,200 s"):
        read_part(f"{site.url}/a.bin")


def test_the_proxy_variables_apply(site, proxy, monkeypatch):
    monkeypatch.setenv("http_proxy", proxy.url)
    read_part(f"{site.url}/direct.bin")
    monkeypatch.setenv("no_proxy", "")
    read_part(f"{site.url}/proxied.bin")
    assert set(site.asked) == {"/direct.bin"}
    assert set(proxy.asked) == {f"{site.url}/proxied.bin"}


def test_a_signed_folder_is_not_a_file(site):
    assert not locate(f"{site.url}/folder?signature=1").is_file()
    assert locate(f"{site.url}/a.csv?signature=1").is_file()


@pytest.mark.parametrize("header", ["ETag", "Last-Modified", "X-Unrelated"])
def test_a_changed_file_of_the_same_size_is_noticed(header, site, tmp_path):
    def publish(number):
        np.save(array := io.BytesIO(), np.full(3, number))
        write_tar(tmp_path / "a.tar", {"0.npy": array.getvalue()})
        site.content, site.headers = (tmp_path / "a.tar").read_bytes(), {header: f"v{number}"}

    def pack():
        return fb.pack(f"{site.url}/a.tar", tmp_path / "pack", fields={"x": "npy"})

    publish(1)
    assert pack()[0]["x"].tolist() == pack()[0]["x"].tolist() == [1, 1, 1]
    publish(2)
    with pytest.raises(fb.ForebayError, match="its source has changed"):
        pack()
