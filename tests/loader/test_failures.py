import gc
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import pytest
from making import image_folder, python, write_files
from outside import private_bytes

import forebay as fb
from forebay import transforms as T
from forebay.errors import DataError, ForebayWarning, StallError, UsageError


def threads():
    """The loaders' threads. Those of pools and packers have a hyphen in their names."""
    return [thread for thread in threading.enumerate() if thread.name.startswith("forebay_")]


@pytest.fixture(autouse=True)
def no_older_loaders():
    gc.collect()


def test_a_stuck_transform_is_named_and_the_process_still_exits():
    code = """
        import threading, forebay as fb
        def blocks(x):
            return threading.Event().wait() if x == 7 else x
        try:
            list(fb.Loader(range(20), 4, transform=blocks, timeout=0.3, output="numpy"))
        except fb.ForebayError as error:
            print(error)
    """
    assert "Sample 7 (range[7]) has been stuck in the transform stage" in python(code)


def test_a_script_that_ends_in_mid_epoch_exits_silently(packed):
    code = """
        import os, sys, threading, weakref, torch, forebay as fb
        from forebay import transforms as T
        crop, inside = T.RandomResizedCrop(224), threading.Event()
        def endless(x):
            inside.set()
            while True:
                torch.ones(300, 300) @ torch.ones(300, 300)
        # With so many finalizers, the walk through them at exit gives the workers a turn.
        kept = [weakref.finalize(crop, int) for _ in range(100_000)]
        for finalizer in kept:
            finalizer.atexit = False
        for transform in [crop], [crop, lambda x: x.float()], [crop, endless]:
            if os.fork():
                print(os.wait()[1], flush=True)
                continue
            loader = fb.Loader(sys.argv[1], 4, transform=transform, workers=2, timeout=0)
            if endless in transform:
                loader._engine.pipeline_at(0, 0).get(0, 0, None)
                inside.wait()
            else:
                next(batches := iter(loader))
                sys.setswitchinterval(1e-5)
            break
    """
    command = [sys.executable, "-c", textwrap.dedent(code), packed._store.path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.stdout, done.stderr, done.returncode) == ("0\n0\n0\n", "", 0)


def test_a_stuck_read_is_named(packed, monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(
        "forebay.data.stores.storage.StoreReader.read", lambda *_: release.wait() and 0
    )
    with pytest.raises(StallError, match=r"\.jpg in .*shard-00000.tar\) .* read stage"):
        list(fb.Loader(packed, 4, timeout=0.2))
    release.set()


def test_a_slow_batch_is_no_stall_while_its_samples_move():
    loader = fb.Loader(
        range(30), 30, transform=lambda x: time.sleep(0.04) or x, workers=1, timeout=0.5
    )
    assert len(next(iter(loader))) == 30


def test_a_forked_child_starts_threads_of_its_own():
    code = """
        import os, signal, forebay as fb
        loader = fb.Loader(range(40), 2, output="numpy")
        list(loader)
        if os.fork():
            os.wait()
        else:
            signal.alarm(60)
            print(len(list(loader)))
    """
    assert python(code) == "20\n"


def test_ctrl_c_ends_a_wait():
    code = (
        "import time, forebay as fb\n"
        "slow = lambda x: (print(flush=True), time.sleep(600))\n"
        "list(fb.Loader(range(4), transform=slow, output='numpy', workers=1))"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in child.communicate(timeout=30)[1]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_comes_at_its_batch_with_its_sample_and_stops_the_threads(workers):
    batches = iter(
        fb.Loader(range(20), 4, transform=lambda x: 1 / (x - 9), workers=workers, on_error="skip")
    )
    next(batches), next(batches)
    with pytest.raises(ZeroDivisionError, match="sample 9"):
        next(batches)
    assert not threads()


def test_threads_end_with_close_and_with_the_last_reference(packed):
    with fb.Loader(packed, 50) as loader:
        list(loader)
        assert threads()
    assert not threads()
    loader.close()
    with pytest.raises(UsageError, match="closed"):
        list(loader)
    list(fb.Loader(packed, 50))
    assert not threads()


def test_leaving_a_loop_hundreds_of_times_leaks_nothing(packed):
    loader = fb.Loader(packed, 4, shuffle=True, transform=T.RandomResizedCrop(128))

    def leave(times):
        for _ in range(times):
            next(iter(loader))
        return len(os.listdir("/proc/self/fd")), private_bytes()

    (files, memory), (files_later, memory_later) = leave(50), leave(300)
    assert not threads()
    assert files_later == files
    assert memory_later - memory < 6e6


def test_many_shards_and_many_kept_batches_need_few_descriptors(tmp_path, monkeypatch):
    monkeypatch.setattr("forebay.data.packing.shards._SMALLEST", 1)
    monkeypatch.setattr("forebay.data.packing.shards._FEWEST", 10**6)
    fb.pack(image_folder(tmp_path / "source", 500, side=8), tmp_path / "pack")
    assert len(list((tmp_path / "pack").glob("*.tar"))) == 500
    code = """
        import resource, sys, forebay as fb
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        loader = fb.Loader(sys.argv[1], 1, shuffle=True, epoch_size=1500, workers=8, output="numpy")
        print(len(list(loader)))
    """
    assert python(code, tmp_path / "pack") == "1500\n"


def test_a_killed_run_leaves_nothing_in_the_way_of_four_more(packed, folder):
    code = (
        "import sys, forebay as fb\n"
        "loader = fb.Loader(sys.argv[1], 8, shuffle=True, with_index=True, output='numpy')\n"
        "for *_, index in loader:\n"
        "    print(index.sum(), flush=True), input()"
    )
    command, pipes = (
        [sys.executable, "-c", code, folder.parent / "images.fb"],
        {"stdin": -1, "stdout": -1},
    )
    with subprocess.Popen(command, **pipes) as child:
        child.stdout.readline()
        child.kill()
    children = [subprocess.Popen(command, **pipes) for _ in range(4)]
    totals = [sum(map(int, child.communicate(b"\n" * 13)[0].split())) for child in children]
    assert totals == [sum(range(103))] * 4


@pytest.fixture
def partly_bad(tmp_path):
    """Twelve files, of which 0 to 3 and 5 are bad."""
    folder = image_folder(tmp_path, 12, classes=1)
    cut = (folder / "class0/0000.jpg").read_bytes()[:900]
    bad = {0: b"", 1: cut, 2: b"<html>", 3: b"", 5: cut}
    return write_files(folder, {f"class0/{number:04d}.jpg": data for number, data in bad.items()})


@pytest.mark.parametrize("tail", [[], [lambda x: x]])
def test_skipping_leaves_bad_samples_out_lists_them_and_keeps_ranks_in_step(partly_bad, tail):
    def run(batch_size, **options):
        loader = fb.Loader(
            partly_bad,
            batch_size,
            transform=[T.CenterCrop(8), *tail],
            on_error="skip",
            with_index=True,
            **options,
        )
        with pytest.warns(ForebayWarning, match="Skipping"):
            batches = list(loader)
        for x, _, indices in batches:
            assert x.shape == (len(indices), 3, 8, 8)
            for image, index in zip(x, indices.tolist(), strict=True):
                whole = loader.dataset[index][0]
                top, left = (round((side - 8) / 2) for side in whole.shape[:2])
                assert image[:, 0, 0].tolist() == whole[top, left].tolist()
        return [indices.tolist() for *_, indices in batches], loader.skipped

    batches, skipped = run(4)
    assert batches == [[4, 6, 7], [8, 9, 10, 11]]
    assert list(skipped) == [0, 1, 2, 3, 5]
    assert "0002.jpg is a web page" in skipped[2]
    assert run(2, rank=0, world_size=2)[0] == [[], [4], [8, 9]]
    assert run(2, rank=1, world_size=2)[0] == [[], [6, 7], [10, 11]]


def test_skipping_has_a_cap(partly_bad):
    with pytest.warns(ForebayWarning), pytest.raises(DataError, match="at most 4 may be skipped"):
        list(fb.Loader(partly_bad, 4, on_error="skip", max_errors=4))


def test_a_data_sets_own_error_keeps_its_type_and_can_be_skipped():
    data = {0: 0, 1: 1, 3: 3, 9: 9}
    with pytest.raises(KeyError, match=r"dict\[2\]"):
        list(fb.Loader(data, 4))
    with pytest.warns(ForebayWarning, match="KeyError"):
        assert next(iter(fb.Loader(data, 4, on_error="skip"))).tolist() == [0, 1, 3]


def test_a_stuck_collate_function_is_named_by_the_timeout():
    released = threading.Event()

    def never_ends(samples):
        released.wait(60)

    with fb.Loader(range(4), 2, collate=never_ends, timeout=0.3) as loader:
        with pytest.raises(fb.errors.StallError, match=r"collate stage .* never_ends"):
            list(loader)
        released.set()
