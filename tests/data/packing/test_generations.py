"""An update commits atomically, and readers keep the generation that they opened."""

import itertools
import os
import pickle
import shutil

import pytest
from making import read_files

import forebay as fb
from forebay.data.format import generations, manifest
from forebay.data.packing.verifier import verify
from forebay.errors import DataError, ForebayError, ForebayWarning

pytestmark = pytest.mark.usefixtures("small_shards")


def samples(version, count=6):
    """From one version to the next, most samples change."""
    return [(b"%d " % (n + 100 * version * (n % 4 > 0)) * (600 + n), n % 2) for n in range(count)]


class Killed(BaseException):
    pass


def test_a_kill_at_any_step_leaves_the_old_pack_or_the_new_one(tmp_path, monkeypatch):
    fb.pack(samples(0), original := tmp_path / "original")
    fb.pack(samples(1), unbroken := shutil.copytree(original, tmp_path / "whole"), update=True)
    outcomes = []
    monkeypatch.setattr(os, "fsync", lambda _: None)  # Syncing only takes time here.
    for last in itertools.count():
        pack, steps = shutil.copytree(original, tmp_path / str(last)), itertools.count()

        def fatal(function, steps=steps, last=last):
            def step(*arguments, **options):
                if next(steps) >= last:  # A killed process cannot clean up either.
                    raise Killed
                return function(*arguments, **options)

            return step

        with monkeypatch.context() as patch:
            for name in ("fsync", "replace", "unlink", "rmdir", "mkdir"):
                patch.setattr(os, name, fatal(getattr(os, name)))
            try:
                fb.pack(samples(1), pack, update=True)
                break
            except Killed:
                pass
        outcomes.append([samples(0), samples(1)].index(list(fb.open(pack))))
        fb.pack(samples(1), pack, update=True)
        assert read_files(pack) == read_files(unbroken)
    assert outcomes == sorted(outcomes)
    assert set(outcomes) == {0, 1}


def test_readers_keep_their_samples_until_the_last_has_gone(tmp_path):
    first = fb.pack(samples(0), pack := tmp_path / "p")
    second = fb.pack(samples(1), pack, update=True)
    pickled = pickle.dumps(first)
    fb.pack(samples(2), pack, update=True)
    copy = pickle.loads(pickled)
    del first
    fb.pack(samples(3), pack, update=True)
    assert (list(copy), list(second), list(fb.open(pack))) == tuple(map(samples, (0, 1, 3)))

    del copy, second
    data = fb.pack(samples(3), pack, update=True)
    assert sum(map(len, read_files(pack).values())) == data.nbytes + len(
        (pack / "manifest.json").read_bytes()
    )
    with pytest.raises(DataError, match="updated while no process had it open"):
        pickle.loads(pickled)


def test_a_users_files_in_the_pack_stay(tmp_path):
    fb.pack(samples(0), pack := tmp_path / "p")
    names = ["notes.txt", "index-20240101.arrow", "skipped-20240101.jsonl", "retired-20240101.json"]
    names += "shard-00099.tar", "shard-000000.tar", "skipped.jsonl", "skipped-00001.jsonl"
    for name in names:
        (pack / name).write_text("mine")
    fb.pack(samples(1), pack, update=True)
    for name in ("shard-00000.tar", "index.arrow"):  # The pack has stopped using these names.
        with (pack / name).open("x") as file:
            file.write("mine")
        names.append(name)
    assert list(fb.pack(samples(2), pack, update=True)) == samples(2)
    (pack / "retired-00001.json").write_text("mine")
    names.append("retired-00001.json")
    assert list(fb.pack(samples(3), pack, update=True)) == samples(3)
    assert {(pack / name).read_text() for name in names} == {"mine"}


@pytest.mark.parametrize("name", ["shard-{:05d}.tar", "index-00001.arrow", "retired-00000.json"])
def test_an_update_does_not_write_over_a_users_file(name, tmp_path):
    fb.pack(samples(0), pack := tmp_path / "p")
    (mine := pack / name.format(len(list(pack.glob("*.tar"))))).write_text("mine")
    with pytest.raises(DataError, match=f"{mine.name}, which packing did not put there"):
        fb.pack(samples(1), pack, update=True)
    assert list(fb.pack(samples(0), pack)) == samples(0)
    assert mine.read_text() == "mine"
    mine.unlink()
    assert list(fb.pack(samples(1), pack, update=True)) == samples(1)


@pytest.mark.parametrize("name", ["shard-00099.tar", "skipped.jsonl"])
def test_a_users_file_beside_a_stopped_pack_stays(name, tmp_path, monkeypatch):
    def kill(*_):
        raise Killed

    with monkeypatch.context() as patch:
        patch.setattr(manifest.Manifest, "to_bytes", kill)
        with pytest.raises(Killed):
            fb.pack(samples(0, 40), pack := tmp_path / "p")
    (pack / name).write_text("mine")
    with pytest.raises(ForebayError, match=f"holds {name}, which packing did not put there"):
        fb.pack(samples(0), pack)
    (pack / name).unlink()
    with pytest.warns(ForebayWarning, match="will be redone"):
        fb.pack(samples(0), pack)
    fb.pack(samples(0), tmp_path / "fresh")
    assert read_files(pack) == read_files(tmp_path / "fresh")


def test_a_running_loader_keeps_its_samples_and_its_state_is_for_them_only(tmp_path):
    pack, expected = tmp_path / "p", [x for x, _ in samples(0)]
    with fb.Loader(fb.pack(samples(0), pack), 2, output="numpy") as loader:
        state = loader.state_dict()
        updated = fb.pack(samples(1), pack, update=True)
        assert [x for batch, _ in loader for x in batch] == expected
    with (
        fb.Loader(updated, 2, output="numpy") as loader,
        pytest.raises(ForebayError, match="updated"),
    ):
        loader.load_state_dict(state)


def test_opening_a_pack_while_an_update_commits_gives_the_new_one(tmp_path, monkeypatch):
    fb.pack(samples(0), pack := tmp_path / "p")
    read = manifest.read_manifest

    def read_and_be_overtaken(folder):
        monkeypatch.setattr(manifest, "read_manifest", read)
        stale = read(folder)
        fb.pack(samples(1), pack, update=True)
        return stale

    monkeypatch.setattr(manifest, "read_manifest", read_and_be_overtaken)
    assert list(fb.open(pack)) == samples(1)


def test_object_storage_keeps_an_old_generation_for_a_time(tmp_path, monkeypatch):
    import fsspec

    url = f"memory://{tmp_path.name}/p"
    old = fb.pack(samples(0), url)
    new = fb.pack(samples(1), url, update=True)
    assert (list(pickle.loads(pickle.dumps(old))), list(new)) == (samples(0), samples(1))
    monkeypatch.setattr(generations, "KEPT_SECONDS", -1)
    fb.pack(samples(1), url, update=True)
    system = fsspec.filesystem("memory")
    assert system.du(url) == new.nbytes + system.size(f"{url}/manifest.json")
    assert list(fb.open(url, cache_dir=tmp_path, disk="1MB")) == samples(1)
    assert verify(new._store.path) == (6, [])
    system.rm(url, recursive=True)
