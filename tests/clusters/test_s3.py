import itertools
import logging
import os
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest
from making import flow_tree, people, python, read_files, write_table, write_tar
from moto.server import create_backend_app
from werkzeug.serving import make_server

import forebay as fb
from forebay import transforms as T
from forebay._system.remote import locate
from forebay.errors import DataError, UsageError

SECRET = "dummy-secret-7f3a"

pytestmark = pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)


class Server:
    """moto's S3 on loopback. `faults` says what goes wrong with each request for a shard."""

    def __init__(self):
        self._s3 = create_backend_app("s3")
        self.faults, self.ranges = itertools.repeat(None), []

    def __call__(self, environ, start):
        if not (environ["PATH_INFO"].endswith(".tar") and "HTTP_RANGE" in environ):
            return self._s3(environ, start)
        first, last = map(int, environ["HTTP_RANGE"][6:].split("-"))
        self.ranges.append(last + 1 - first)
        if (fault := next(self.faults)) == "503":
            start("503 Service Unavailable", [("Content-Length", "0")])
            return []
        if fault == "short":
            environ["HTTP_RANGE"] = f"bytes={first}-{(first + last) // 2}"
        body = b"".join(self._s3(environ, start))
        return [body[: len(body) // 2] if fault == "dropped" else body]


@pytest.fixture(scope="module")
def started(packed):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    listener = make_server("127.0.0.1", 0, server := Server(), threaded=True)
    threading.Thread(target=listener.serve_forever, daemon=True).start()
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{listener.port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        patch.setattr("forebay._system.remote.FIRST_PAUSE_SECONDS", 0.001)
        server.options = {
            "endpoint_url": variables["AWS_ENDPOINT_URL"],
            "key": "dummy",
            "secret": SECRET,
        }
        server.files = fsspec.filesystem("s3", use_listings_cache=False, **server.options)
        server.files.mkdir("bucket")
        server.files.put(str(packed._store.path), "bucket/images.fb", recursive=True)
        yield server
    listener.shutdown()


@pytest.fixture
def s3(started):
    started.faults, started.ranges = itertools.repeat(None), []
    started.open = lambda name="images.fb", **more: fb.open(
        f"s3://bucket/{name}", storage_options=started.options, **more
    )
    return started


def epoch(data, shuffle="blocks", **options):
    options |= {"transform": T.RandomResizedCrop(16), "output": "numpy", "shuffle": shuffle}
    with fb.Loader(data, 20, **options) as loader:
        return np.concatenate([x for x, _ in loader])


def test_batches_equal_local_ones_and_blocks_take_few_requests(s3, packed):
    data = pickle.loads(pickle.dumps(s3.open()))
    assert np.array_equal(epoch(data, workers=0), epoch(packed))
    assert len(s3.ranges) < 10
    assert np.array_equal(epoch(data, True), epoch(packed, True))
    assert np.array_equal(data[7][0], packed[7][0])


def test_four_ranks_together_fetch_the_pack_once(s3, packed):
    for rank in range(4):  # With no workers, nothing of the next epoch is fetched ahead.
        epoch(s3.open(), "rank_blocks", rank=rank, world_size=4, workers=0)
    assert 0.8 * packed.nbytes < sum(s3.ranges) < 1.1 * packed.nbytes
    assert len(s3.ranges) < 30


def test_more_than_botocores_ten_requests_are_in_flight_at_once(s3, packed):
    together = threading.Barrier(12, timeout=60)

    class Meeting:
        def __next__(self):
            together.wait()

    data, s3.faults = s3.open(), Meeting()
    with ThreadPoolExecutor(12) as pool:
        assert [y for _, y in pool.map(data.__getitem__, range(12))] == packed.labels[:12].tolist()


def test_dropped_connections_503s_and_short_replies_lose_nothing(s3, packed):
    s3.faults = itertools.cycle(["dropped", "503", "short", None])
    assert np.array_equal(epoch(s3.open(), workers=0), epoch(packed))
    s3.faults = itertools.repeat("503")
    with pytest.raises(DataError, match="in 6 tries") as caught:
        epoch(s3.open(), on_error="skip", workers=0)
    assert SECRET not in str(caught.value)


def on_disk(folder):
    return sum(path.stat().st_blocks * 512 for path in folder.rglob("*") if path.is_file())


@pytest.mark.long
def test_the_cache_keeps_its_limit_and_a_fixed_hot_set_for_several_processes(s3, packed, tmp_path):
    (tmp_path / "mine.txt").touch()
    limit, expected = packed.nbytes * 2 // 3, epoch(packed)
    code = """
        import sys, forebay as fb
        data = fb.open("s3://bucket/images.fb", cache_dir=sys.argv[1], disk=int(sys.argv[2]))
        print(sum(len(y) for _, y in fb.Loader(data, 8, shuffle=True, output="numpy")))
    """
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda _: python(code, tmp_path, limit), range(2))) == ["103\n"] * 2
    assert 0.5 * limit < on_disk(tmp_path) <= limit
    s3.ranges.clear()
    data = s3.open(cache_dir=tmp_path, disk=limit)
    assert np.array_equal(epoch(data, workers=0), expected)
    assert len(data[0]) == 2
    assert max(s3.ranges) < packed.nbytes - 0.5 * limit

    other = fb.pack(
        (np.ones((limit // 100, 20)),), "s3://bucket/rows.fb", storage_options=s3.options
    )
    for in_use in (True, False):
        assert (
            len(list(fb.Loader(s3.open("rows.fb", cache_dir=tmp_path, disk=limit), len(other))))
            == 1
        )
        assert on_disk(tmp_path) <= limit
        data = data if not in_use else None
    assert (tmp_path / "mine.txt").exists()


@pytest.mark.parametrize("kind", ["images", "flow", "rows"])
def test_a_damaged_cache_mends_itself(kind, s3, tmp_path):
    flow_tree(tmp_path / "flow", {"a/1": 3, "b/2": 3}, 8, 8)
    sources = {"flow": tmp_path / "flow", "rows": (np.arange(900.0).reshape(-1, 3), np.arange(300))}
    if kind in sources:
        fb.pack(sources[kind], f"s3://bucket/cached-{kind}.fb", storage_options=s3.options)
    name, cache = f"cached-{kind}.fb" if kind in sources else "images.fb", tmp_path / "cache"

    def samples():
        data = s3.open(name, cache_dir=cache, disk="50MB")
        with fb.Loader(data, output="numpy", workers=0) as loader:
            return [x.tobytes() for x, _ in loader]

    expected = samples()
    for pattern in ("*.tar", "*.arrow"):
        for path in cache.rglob(pattern):
            path.write_bytes(b"x" * path.stat().st_size)
    assert samples() == expected
    for path in cache.rglob("*.tar"):
        path.unlink()
    assert samples() == expected


def test_a_cache_that_is_deleted_while_in_use_is_passed_by(s3, packed, tmp_path):
    data = s3.open(cache_dir=tmp_path / "cache", disk="50MB")
    shutil.rmtree(tmp_path / "cache")
    with pytest.warns(fb.errors.ForebayWarning, match="pass it by"):
        assert np.array_equal(epoch(data, workers=0), epoch(packed))


@pytest.mark.long
def test_a_remote_dataset_works_in_forked_workers(s3, packed):
    code = """
        import torch, forebay as fb
        data = fb.open("s3://bucket/images.fb").subset([3, 50])
        loader = torch.utils.data.DataLoader(data, num_workers=1, multiprocessing_context="fork")
        print([int(y) for _, y in loader])
    """
    assert python(code) == f"{packed.labels[[3, 50]].tolist()}\n"


def shards(files):
    return {
        name.rpartition("/")[2]: data
        for name, data in files.items()
        if name.endswith((".tar", ".arrow"))
    }


def test_each_kind_of_source_is_packed_from_and_to_a_bucket(s3, folder, tmp_path, small_shards):
    images = dict(itertools.islice(read_files(folder).items(), 0, 103, 15))
    write_tar(tmp_path / "a.tar", images | {name[:-3] + "cls": b"1" for name in images})
    flow_tree(tmp_path / "flow", {"a/1": 2, "b/2": 2}, 8, 8)
    write_table(tmp_path / "t.csv", people(30))
    s3.files.put(f"{tmp_path}/", "bucket/sources/", recursive=True)
    s3.files.pipe({f"bucket/sources/images/{name}": data for name, data in images.items()})
    for name, data in images.items():
        (tmp_path / "images" / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / "images" / name).write_bytes(data)
    # An index records its source's times for updates, so the two sources must agree in those too.
    bucket = locate("s3://bucket/sources", s3.options)
    for name in s3.files.find("bucket/sources"):
        name = name.removeprefix("bucket/sources/")
        os.utime(tmp_path / name, ns=(0, (bucket / name).stat().st_mtime_ns))
    for number, name in enumerate(["images", "*.tar", "flow", "t.csv"]):
        options = {"target": "rich"} if name == "t.csv" else {}
        fb.pack(str(tmp_path / name), tmp_path / f"{number}.fb", **options)
        for _ in range(2):
            fb.pack(
                f"s3://bucket/sources/{name}",
                f"s3://bucket/{number}.fb",
                storage_options=s3.options,
                **options,
            )
        stored = s3.files.cat(s3.files.find(f"bucket/{number}.fb"))
        assert shards(stored) == shards(read_files(tmp_path / f"{number}.fb"))
        assert len(stored) == len(read_files(tmp_path / f"{number}.fb"))
        assert SECRET.encode() not in b"".join(stored.values())
    with pytest.raises(UsageError, match="did not put there"):
        fb.pack(folder, "s3://bucket/sources", storage_options=s3.options)


def test_like_takes_the_storage_options(s3, tmp_path, monkeypatch):
    write_table(table := tmp_path / "t.csv", people(30))
    train = fb.pack(table, "s3://bucket/like.fb", target="rich", storage_options=s3.options)
    asked, make = [], fsspec.url_to_fs
    monkeypatch.setattr(
        fsspec, "url_to_fs", lambda url, **options: asked.append(options) or make(url, **options)
    )
    test = fb.pack(table, tmp_path / "test", like="s3://bucket/like.fb", storage_options=s3.options)
    assert np.array_equal(test[3][0], train[3][0])
    assert {options.get("secret") for options in asked} == {SECRET}


def test_a_cache_in_front_of_a_bucket_takes_the_buckets_options(s3, packed, tmp_path):
    options = {"s3": s3.options, "cache_storage": str(tmp_path)}
    data = fb.open("filecache::s3://bucket/images.fb", storage_options=options)
    assert np.array_equal(epoch(data, True), epoch(packed, True))


def test_the_commands_take_urls_and_keep_credentials_out(s3, command, tmp_path):
    url = "s3://bucket/images.fb"
    assert "103" in command("info", url).out
    flags = ["--model", "cnn", "--image-size", 16, "--max-steps", 2, "--shuffle", "blocks"]
    flags += ["--cache-dir", tmp_path / "cache", "--disk", "10MB", "--output", tmp_path / "run"]
    printed = command("train", "--data-train", url, *flags)
    assert SECRET.encode() not in b"".join(read_files(tmp_path).values()) + printed.err.encode()
    with pytest.raises(DataError, match=r"^memory://host/none does not exist"):
        fb.open(f"memory://user:{SECRET}@host/none?token={SECRET}")
