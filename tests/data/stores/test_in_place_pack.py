"""A pack in place reads the source's own files, and says which of them has changed."""

import functools
import http.server
import os
import pickle
import shutil
import threading
import uuid
import zipfile

import fsspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from making import (
    encoded,
    epoch_indices,
    flip_byte,
    forge,
    index_table,
    picture,
    pillow,
    read_files,
    write_files,
    write_tar,
)

import forebay as fb
from forebay._system.reading import PAGE, File
from forebay.data.codecs import references
from forebay.data.codecs.record import Record, members_of
from forebay.data.codecs.references import KEPT
from forebay.data.files.origin import Coding, Origin, sourced
from forebay.data.packing.unpacker import unpack
from forebay.data.packing.verifier import verify
from forebay.data.stores.sharded import ShardFiles
from forebay.data.stores.source_files import SourceRoot
from forebay.data.stores.spliced import Layout, SplicedFile
from forebay.errors import DataError, ForebayWarning, UsageError

FILES = {f"c{n % 2}/{n:02d}.jpg": encoded(picture(80, 96, n), quality=95) for n in range(12)}
KEYS, VICTIM = sorted(FILES), "c1/03.jpg"
MEMBERS = {
    f"{key[3:5]}.{ending}": data
    for key in KEYS
    for ending, data in (("jpg", FILES[key]), ("cls", key[1].encode()))
}


def make_source(kind, folder):
    folder.mkdir()
    if kind == "folder":
        return write_files(folder, FILES)
    if kind == "tar":
        return write_tar(folder / "all.tar", MEMBERS)
    with zipfile.ZipFile(folder / "all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for key in KEYS:
            archive.writestr(key, FILES[key])
    return folder / "all.zip"


def packed_in_place(kind, tmp_path):
    source = make_source(kind, tmp_path / "source")
    return source, fb.pack(source, tmp_path / "d.fb", copy=False)


def uploaded(folder):
    url = f"memory://{uuid.uuid4().hex}"
    for name, data in read_files(folder).items():
        fsspec.filesystem("memory").pipe_file(f"{url}/{name}", data)
    return url


def assert_loads_the_files(data, **options):
    with fb.Loader(data, 5, output="numpy", with_index=True, **options) as loader:
        found = {int(i): x for xs, _, indices in loader for x, i in zip(xs, indices, strict=True)}
    assert len(found) == len(KEYS)
    for index, key in enumerate(KEYS):
        assert np.array_equal(found[index].transpose(1, 2, 0), pillow(FILES[key]))


@pytest.fixture
def requests(monkeypatch):
    """The sizes of the replies from memory://."""
    sizes, kind = [], type(fsspec.filesystem("memory"))
    cat_file = kind.cat_file

    def counted(*arguments, **options):
        sizes.append(len(data := cat_file(*arguments, **options)))
        return data

    monkeypatch.setattr(kind, "cat_file", counted)
    return sizes


@settings(max_examples=40)
@given(st.data())
def test_any_range_of_the_spliced_file_has_the_bytes_of_the_records(tmp_path_factory, data):
    """The sizes straddle the limits of a reference, of one kept read and of one buffer."""
    folder, random = tmp_path_factory.mktemp("spliced"), np.random.default_rng(0)
    sizes = st.sampled_from([0, 1, 63, 64, 5000, 70_000, 300_000])
    members = st.lists(st.tuples(sizes, st.sampled_from([None, *list(Coding)[:3]])), max_size=3)
    shared, shard, whole, rows, starts = bytearray(), bytearray(), bytearray(), [], [0]
    for number, described in enumerate(data.draw(st.lists(members, min_size=1, max_size=3))):
        (record := Record(number, folder)).add("cls", b"1")
        values = [b"1"]
        for size, coding in described:
            values.append(value := random.bytes(size))
            if coding is Coding.WHOLE:
                (path := folder / uuid.uuid4().hex).write_bytes(value)
                value = sourced(value, Origin(path, 0, size, coding))
            elif coding is not None:
                held = zipfile.zlib.compress(value, 1, -15) if coding else value
                value = sourced(value, Origin(folder / "shared", len(shared), len(held), coding))
                shared += held + b"gap"
            record.add("bin", value)
        content, kept = b"".join(record.pieces), b"".join(record.kept())
        listed = members_of(memoryview(content), in_place=True)
        assert [content[start : start + size] for _, start, size in listed] == values
        rows.append((0, len(shard), len(kept), len(content), number))
        shard += kept
        whole += content
        starts.append(len(whole))
    write_files(folder, {"shared": shared, "shard-00000.tar": shard})
    names = "shard", "offset", KEPT, "length", "stored"
    columns = dict(zip(names, np.array(rows).T, strict=True))
    root = SourceRoot(folder, None)
    if data.draw(st.booleans()):
        root = SourceRoot.of(folder, "", uploaded(folder), None)
    shards = ShardFiles(folder, [len(shard)], None)
    file = SplicedFile(Layout(shards, root, columns, np.array(starts)))
    ends = st.lists(st.integers(0, len(whole)), min_size=2, max_size=2).map(sorted)
    for start, stop in [(0, len(whole)), *data.draw(st.lists(ends, min_size=3, max_size=3))]:
        assert file.read(start, memoryview(out := bytearray(stop - start))) == stop - start
        assert out == whole[start:stop]
        pages = memoryview(bytearray(stop - start + PAGE))
        file.read_uncached(start, stop - start, pages)
        assert pages[start % PAGE :][: stop - start] == whole[start:stop]


@pytest.mark.parametrize("kind", ["folder", "tar", "zip"])
def test_a_moved_source_is_followed_with_root(kind, tmp_path):
    _, data = packed_in_place(kind, tmp_path)
    moved = (tmp_path / "source").rename(tmp_path / "moved")
    with pytest.raises(DataError, match=r"(?s)needs the file .*source/.* does not exist.*root="):
        data[0]
    before = read_files(moved)
    for root in (moved, uploaded(moved)):
        data = pickle.loads(pickle.dumps(fb.open(tmp_path / "d.fb", root=root)))
        assert_loads_the_files(data, shuffle="blocks")
        assert verify(tmp_path / "d.fb", root) == (12, [])
    assert read_files(moved) == before


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize(
    ("kind", "change"),
    [("folder", change) for change in ("flip", "grow", "cut", "delete")]
    + [("tar", "flip"), ("tar", "cut"), ("zip", "flip")],
)
def test_a_changed_file_is_named_and_spoils_only_its_own_samples(kind, change, is_remote, tmp_path):
    source, _ = packed_in_place(kind, tmp_path)
    path, bad = source / VICTIM if kind == "folder" else source, [KEYS.index(VICTIM)]
    at = path.read_bytes().find(FILES[VICTIM])
    if kind == "zip":
        with zipfile.ZipFile(path) as archive:
            at = archive.getinfo(VICTIM).header_offset
    if change == "flip":
        flip_byte(path, at + 2000)
    elif change == "delete":
        path.unlink()
    else:
        os.truncate(path, at + len(FILES[VICTIM]) + (1 if change == "grow" else -1))
        bad = list(range(bad[0], 12)) if kind == "tar" else bad
    root = uploaded(tmp_path / "source") if is_remote else None
    data = fb.open(tmp_path / "d.fb", root=root)
    fault = "does not exist" if change == "delete" else "has changed"
    message = rf"(?s)needs the file \S*/{path.name}, which {fault}.*update=True"
    with pytest.raises(DataError, match=message):
        data[bad[0]]
    with pytest.raises(DataError, match=message):
        epoch_indices(data, shuffle="blocks")
    with pytest.warns(ForebayWarning):
        loaded = np.concatenate(epoch_indices(data, shuffle="blocks", on_error="skip"))
    assert set(range(12)) - set(loaded.tolist()) == set(bad)
    faults = verify(tmp_path / "d.fb", root)[1]
    assert sorted(fault.key for fault in faults) == sorted(map(data.key, bad))
    assert all(fault.file.endswith(path.name) for fault in faults)


@pytest.mark.parametrize("at", [0, 5, 20, 70, -1])
def test_damage_to_the_pack_is_not_blamed_on_the_source(at, tmp_path):
    _, data = packed_in_place("folder", tmp_path)
    row = index_table(tmp_path / "d.fb").to_pylist()[3]
    flip_byte(tmp_path / "d.fb/shard-00000.tar", row["offset"] + at % row[KEPT])
    with pytest.raises(DataError, match=r"(?s)is damaged.*forebay verify"):
        data[3]
    assert [(f.file, f.key) for f in verify(tmp_path / "d.fb")[1]] == [("shard-00000.tar", KEYS[3])]


def test_a_folder_keeps_no_descriptor_for_its_files(tmp_path):
    source, data = packed_in_place("folder", tmp_path)
    with fb.Loader(data, 4, shuffle=True, workers=0, output="numpy") as loader:
        assert len(list(loader)) == 3
        held = {os.path.realpath(f"/dev/fd/{number}") for number in os.listdir("/dev/fd")}
    assert not [path for path in held if path.startswith(str(source))]


def test_tars_sorted_by_class_are_well_mixed_by_few_requests(tmp_path, requests):
    data, members = encoded(picture(8, 8)).ljust(8000, b"\0"), {}
    for number in range(960):
        members |= {f"{number}.jpg": data, f"{number}.cls": b"%d" % (number // 24)}
    (tmp_path / "source").mkdir()
    fb.pack(write_tar(tmp_path / "source/all.tar", members), tmp_path / "d.fb", copy=False)
    remote = fb.open(tmp_path / "d.fb", root=uploaded(tmp_path / "source"))
    requests.clear()
    batches = epoch_indices(remote, 64, shuffle="blocks")
    assert np.median(requests) >= 16 * len(data)
    # A full shuffle gives 32 of the 40 classes in a batch, and 16 blocks could give only 16.
    assert np.mean([len(set(remote.labels[batch])) for batch in batches]) > 27


def test_a_disk_cache_spares_the_requests_and_is_repaired(tmp_path, requests):
    packed_in_place("tar", tmp_path)
    options = {"root": uploaded(tmp_path / "source"), "cache_dir": tmp_path / "c", "disk": "10MB"}
    assert_loads_the_files(data := fb.open(tmp_path / "d.fb", **options))
    requests.clear()
    assert_loads_the_files(pickle.loads(pickle.dumps(data)))
    assert not requests
    flip_byte(next((tmp_path / "c").glob("*/shard-00000.tar")), 3000)
    assert_loads_the_files(data)
    assert requests


def test_a_remote_index_is_fetched_once_for_a_disk_cache(tmp_path, requests):
    packed_in_place("tar", tmp_path)
    url, nbytes = uploaded(tmp_path / "d.fb"), (tmp_path / "d.fb/index.arrow").stat().st_size
    options = {"cache_dir": tmp_path / "c", "disk": "10MB"}
    for _ in range(2):
        assert fb.open(url, **options).key(0) == "00.jpg"
        assert requests.count(nbytes) == 1
    flip_byte(next((tmp_path / "c").glob("*/index.arrow")), nbytes // 2)
    assert_loads_the_files(fb.open(url, **options))
    assert requests.count(nbytes) == 2


@pytest.mark.parametrize("outside", ["../moved", "{}/moved", "file://{}/moved", "the bucket"])
def test_a_forged_name_cannot_lead_out_of_the_root(outside, tmp_path, monkeypatch):
    source = make_source("folder", tmp_path / "source")
    outside = uploaded(source) if outside == "the bucket" else outside.format(tmp_path)
    monkeypatch.setattr(
        references, "name_under", lambda root, file: f"{outside}/{file.relative_to(root)}"
    )
    fb.pack(source, tmp_path / "d.fb", copy=False)
    shutil.copytree(source, tmp_path / "moved")
    with pytest.raises(DataError, match=r"is damaged|does not exist"):
        fb.open(tmp_path / "d.fb")[0]
    assert len(verify(tmp_path / "d.fb")[1]) == 12


def test_odd_names_are_found_after_a_move_to_a_web_server(tmp_path):
    files = {f"c/{name}.jpg": FILES[KEYS[n]] for n, name in enumerate(["a#1", "b%20c", "d?e f"])}
    fb.pack(source := write_files(tmp_path / "source", files), tmp_path / "d.fb", copy=False)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=source)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            data = fb.open(tmp_path / "d.fb", root=f"http://127.0.0.1:{server.server_port}")
            for index, file in enumerate(files.values()):
                assert np.array_equal(data[index][0], pillow(file))
        finally:
            server.shutdown()


def test_a_pack_at_a_url_finds_its_source_and_unpacks_it(tmp_path):
    packed_in_place("tar", tmp_path)
    data = fb.open(uploaded(tmp_path / "d.fb"))
    assert_loads_the_files(data, shuffle=True)
    unpack(data._store, tmp_path / "out")
    assert read_files(tmp_path / "out") == MEMBERS


def test_arguments_that_would_do_nothing_are_refused(packed, tmp_path):
    packed_in_place("folder", tmp_path)
    for path in (packed._store.path, tmp_path / "source"):
        with pytest.raises(UsageError, match="copy=False"):
            fb.open(path, root=tmp_path)
    for options in ({"cache_dir": tmp_path / "c", "disk": "1MB"}, {"storage_options": {"a": 1}}):
        with pytest.raises(UsageError, match="go with a URL"):
            fb.open(tmp_path / "d.fb", **options)


@pytest.mark.parametrize("root", ["zip://a::memory://b", "reference://a", "relative/folder"])
def test_a_stored_root_that_is_no_plain_address_must_be_given_by_the_user(root, tmp_path):
    source, _ = packed_in_place("folder", tmp_path)
    shutil.copytree(tmp_path / "d.fb", pack := tmp_path / "forged.fb")
    forge(pack, lambda manifest, _: manifest.update(root=root))
    with pytest.raises(DataError, match="root="):
        fb.open(pack)
    assert fb.open(pack, root=source).key(0) == KEYS[0]


def test_an_update_takes_in_a_changed_file_and_a_moved_source(tmp_path):
    source, _ = packed_in_place("folder", tmp_path)
    moved = source.rename(tmp_path / "moved")
    fb.pack(moved, tmp_path / "d.fb", update=True)
    assert_loads_the_files(fb.open(tmp_path / "d.fb"), shuffle=True)
    write_files(moved, {VICTIM: (new := encoded(picture(80, 96, 99)))})
    fb.pack(moved, tmp_path / "d.fb", update=True)
    assert np.array_equal(fb.open(tmp_path / "d.fb")[KEYS.index(VICTIM)][0], pillow(new))
    assert verify(tmp_path / "d.fb") == (12, [])


def test_a_saved_state_resumes_after_the_source_has_moved(tmp_path):
    _, data = packed_in_place("tar", tmp_path)
    options = {"shuffle": True, "with_index": True, "output": "numpy"}
    with fb.Loader(data, 4, **options) as loader:
        next(batches := iter(loader))
        state, rest = loader.state_dict(), [batch[-1].tolist() for batch in batches]
    moved = fb.open(tmp_path / "d.fb", root=(tmp_path / "source").rename(tmp_path / "moved"))
    with fb.Loader(moved, 4, **options) as loader:
        loader.load_state_dict(state)
        assert [batch[-1].tolist() for batch in loader] == rest


def test_a_shrinking_hot_set_drops_the_pages_of_the_source(tmp_path, monkeypatch):
    source, data = packed_in_place("tar", tmp_path)
    dropped = []
    monkeypatch.setattr(File, "drop", lambda file, *ends: dropped.append((file.size, *ends)))
    _, (start,), (length,) = data._store.extents(np.array([KEYS.index(VICTIM)]))
    data._store.open_file(0).drop(start, start + length)
    at, size = source.read_bytes().find(FILES[VICTIM]), source.stat().st_size
    assert [ends for nbytes, *ends in dropped if nbytes == size] == [[at, at + len(FILES[VICTIM])]]


def test_a_clip_names_the_one_frame_that_has_changed(tmp_path):
    frames = {f"a/video/{n:02d}.jpg": FILES[key] for n, key in enumerate(KEYS)}
    source = write_files(tmp_path / "source", frames)
    data = fb.pack(source, tmp_path / "d.fb", frames=True, copy=False)
    flip_byte(source / "a/video/00.jpg", 2000)
    with fb.Loader(data, transform=fb.transforms.CenterClip(2), output="numpy") as loader:
        clip = next(iter(loader))[0][0].transpose(0, 2, 3, 1)
    assert np.array_equal(clip, [pillow(FILES[key]) for key in KEYS[5:7]])
    flip_byte(source / "a/video/06.jpg", 2000)
    with pytest.raises(DataError, match=r"(?s)video/06\.jpg, which has changed.*update=True"):
        epoch_indices(data, transform=fb.transforms.CenterClip(2))
