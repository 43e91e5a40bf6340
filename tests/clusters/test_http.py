import http.server
import pickle
import re
import shutil
import threading
import urllib.parse

import numpy as np
import pytest
from making import encoded, people, picture, read_files, write_table, write_tar

import forebay as fb
from forebay._system.remote import split_list
from forebay.errors import DataError, UsageError

SIGNATURE = "key=a%2Fb%7E&signature=dummy-7f3a"

pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)


class Handler(http.server.BaseHTTPRequestHandler):
    """Gives files by name, and knows no folders."""

    def do_GET(self):
        site = self.server
        name, _, query = self.path.partition("?")
        path = site.root / urllib.parse.unquote(name[1:])
        span = site.has_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        busy = site.busy_reads if span else site.busy
        if busy or query != site.query or not path.is_file():
            self.send_error(busy.pop() if busy else 403 if query != site.query else 404)
            return
        data = path.read_bytes()
        data = data[int(span[1]) : int(span[2]) + 1] if span else data
        self.send_response(206 if span else 200)
        self.send_header("Content-Length", len(data))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr("forebay._system.remote.FIRST_PAUSE_SECONDS", 0.001)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as site:
        site.root, site.url = tmp_path / "site", f"http://127.0.0.1:{site.server_port}"
        site.query, site.has_ranges, site.busy, site.busy_reads = "", True, [], []
        site.root.mkdir()
        for label, name in enumerate("ab"):
            sample = {"0.jpg": encoded(picture(8, 8, label)), "0.cls": b"%d" % label}
            write_tar(site.root / f"{name}.tar", sample)
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        yield site
        site.shutdown()


@pytest.mark.parametrize("query", ["", SIGNATURE])
@pytest.mark.parametrize("chain", ["", "filecache::", "simplecache::"])
def test_a_pack_opens_by_its_folders_address(chain, query, site, packed):
    shutil.copytree(packed._store.path, site.root / "my images.fb")
    site.query = query
    data = fb.open(f"{chain}{site.url}/my images.fb/" + (query and f"?{query}"))
    assert np.array_equal(pickle.loads(pickle.dumps(data))[7][0], packed[7][0])


def test_a_signature_is_no_part_of_a_pack_or_a_message(site, tmp_path):
    for site.query in (SIGNATURE, "dummy-7f3a"):
        a, b, both = (f"{site.url}/{name}.tar?{site.query}" for name in ("a", "b", "{a,b}"))
        for source in (both, f"{a}::{b}", [a, b]):
            data = fb.pack(source, tmp_path / "pack")
            assert [data.key(0), data.key(1)] == ["a.tar/0.jpg", "b.tar/0.jpg"]
    assert b"7f3a" not in b"".join(read_files(tmp_path / "pack").values())
    with pytest.raises(DataError, match=r"a\.tar is denied\. Check that its signature"):
        fb.pack(f"{site.url}/a.tar?{SIGNATURE}", tmp_path / "expired")
    site.busy = [503] * 99
    with pytest.raises(DataError, match=r"could not be reached.*503") as caught:
        fb.pack(a, tmp_path / "down")
    assert "7f3a" not in str(caught.value)


def test_a_busy_server_is_asked_again(site, tmp_path):
    site.busy, site.busy_reads = [503, 429] * 2, [503, 500]
    assert fb.pack(f"{site.url}/b.tar", tmp_path / "pack").labels.tolist() == [1]


def test_a_server_without_ranges_serves_small_files_and_cached_ones(site, tmp_path, monkeypatch):
    site.has_ranges = False
    assert len(fb.pack(f"{site.url}/a.tar", tmp_path / "small")) == 1
    monkeypatch.setattr("forebay._system.remote._PART_BYTES", 1000)
    with pytest.raises(DataError, match="Put simplecache:: before"):
        fb.pack(f"{site.url}/a.tar", tmp_path / "large")
    assert len(fb.pack(f"simplecache::{site.url}/a.tar", tmp_path / "large")) == 1


def test_a_table_is_packed_from_a_signed_address(site, tmp_path):
    write_table(site.root / "t.csv", people(30))
    site.query = SIGNATURE
    assert len(fb.pack(f"{site.url}/t.csv?{SIGNATURE}", tmp_path / "pack", target="rich")) == 30


def test_what_a_web_server_cannot_do_is_named(site, tmp_path):
    with pytest.raises(DataError, match=r"none\.fb/manifest\.json does not exist"):
        fb.open(f"{site.url}/none.fb")
    with pytest.raises(DataError, match=r"c\.tar does not exist"):
        fb.pack(f"{site.url}/{{a,c}}.tar", tmp_path / "pack")
    with pytest.raises(DataError, match="Name the tars"):
        fb.pack(f"{site.url}/shards/", tmp_path / "pack")
    with pytest.raises(UsageError, match="upload"):
        fb.pack(site.root / "a.tar", f"{site.url}/new.fb")


@pytest.mark.parametrize(
    "entries",
    [
        ["s3://b/a.tar", "s3://b/{0..9}.tar"],
        ["filecache::s3://b/a.tar", "b.tar"],
        ["zip://a.tar::simplecache::s3://b/all.zip"],
    ],
)
def test_a_list_is_told_from_a_chain(entries):
    assert split_list("::".join(entries)) == entries
