"""Each fault, caused for real, with forebay's loader and with torch's."""

import contextlib
import itertools
import mmap
import os
import time

import numpy as np
import pytest
import torch
from making import encoded, picture, write_files
from outside import drop_cache, memory_cap, resident_bytes

import forebay as fb
from forebay import transforms as T
from forebay._system.reading import File
from forebay.data.stores.storage import StoreReader
from forebay.diagnosis import cpus
from forebay.loader.producers.records import RecordProducer
from forebay.media import images

pytestmark = [pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"), pytest.mark.alone]

KINDS = ["forebay", "torch"]
# These tests either fill the CPUs or the disk, or need a free CPU, and so run one after another.
# The others mostly sleep, and run beside them in a second worker.
IN_TURN = pytest.mark.xdist_group("in turn")


@pytest.fixture(autouse=True)
def only_the_fault_under_test(monkeypatch):
    """On a busy machine the report would rightly blame other processes, as test_cpus.py checks."""
    monkeypatch.setattr(cpus, "queued_loop", lambda _: None)


def make(kind, data, batch_size=4, **options):
    if kind == "forebay":
        return fb.Loader(data, batch_size, shuffle=True, workers=2, **options)
    return torch.utils.data.DataLoader(data, batch_size, shuffle=True, num_workers=2)


def watch(loader, seconds=1.5, step=0.0):
    watched, end = fb.watch(loader), None
    for _ in itertools.chain.from_iterable(itertools.repeat(watched)):
        time.sleep(step)
        end = end or time.monotonic() + seconds
        if time.monotonic() > end:
            return watched.report()
    return None


class Samples:
    def __init__(self, work=lambda index: None, count=4000):
        self.work, self.count = work, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.work(index)
        return torch.ones(2), 0


def compute(_):
    end = time.thread_time() + 0.005
    while time.thread_time() < end:
        np.sort(np.arange(20_000)[::-1])


@pytest.mark.parametrize("kind", KINDS)
@IN_TURN
def test_a_healthy_run_has_no_cause(kind):
    report = watch(make(kind, Samples()), step=0.05)
    assert (report.cause, report.stall_period, report.advice) == ("none", None, [])


@pytest.mark.parametrize("kind", KINDS)
@IN_TURN
def test_costly_preparation_is_blamed_on_the_cpu(kind):
    assert watch(make(kind, Samples(compute))).cause == "cpu"


@IN_TURN
def test_a_generator_that_computes_is_blamed_on_the_cpu():
    assert watch(map(compute, range(10**6))).cause == "cpu"


@pytest.mark.parametrize("kind", KINDS)
@IN_TURN
def test_a_wait_with_no_sign_of_a_cause_is_just_input(kind):
    assert watch(make(kind, Samples(lambda _: time.sleep(0.01)))).cause == "input"


@pytest.fixture(scope="module")
def on_disk(tmp_path_factory):
    """120 MB of files that take long to read and no time to decode, and their pack."""
    root = tmp_path_factory.mktemp("disk")
    image = encoded(picture(64, 64)).ljust(1_000_000, b"\0")
    write_files(root / "files", {f"{number}.jpg": image for number in range(120)})
    fb.pack(root / "files", root / "pack")
    drop_cache(root)
    if resident_bytes(root):
        pytest.skip("this file system keeps its files in memory")
    return root


@pytest.mark.parametrize("kind", KINDS)
@IN_TURN
def test_a_disk_that_cannot_keep_up_is_blamed(kind, on_disk):
    # Large reads into memory that is kept: small ones would be mostly work for the CPU.
    buffer = mmap.mmap(-1, 1 << 20, flags=mmap.MAP_PRIVATE)

    def read(index):
        descriptor = os.open(on_disk / f"files/{index % 120}.jpg", os.O_RDONLY | os.O_DIRECT)
        for _ in range(8):
            os.preadv(descriptor, [buffer], 0)
        os.close(descriptor)

    assert watch(make(kind, Samples(read))).cause == "storage"


@IN_TURN
def test_files_that_are_read_again_under_a_memory_cap_are_blamed_on_the_cache(on_disk):
    def read(index):
        with (on_disk / f"files/{index % 120}.jpg").open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            file.read()

    drop_cache(on_disk)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(memory_cap(90_000_000))
        except (OSError, IndexError):
            pytest.skip("no right to make a memory cgroup")
        report = watch(make("torch", Samples(read)), seconds=6)
    assert report.cause == "cache", report


@IN_TURN
def test_a_pack_that_is_read_again_past_its_budget_is_blamed_on_the_cache(on_disk, monkeypatch):
    uncached = File.read_uncached
    # As from a hard disk, whatever this machine has.
    monkeypatch.setattr(File, "read_uncached", lambda *a: time.sleep(0.02) or uncached(*a))
    drop_cache(on_disk)
    loader = make("forebay", on_disk / "pack", memory="30MB")
    for _ in range(3):
        list(loader)
    assert loader.report().cause == "cache"
    assert "in the hot set" in str(loader.report())


@pytest.mark.parametrize(
    ("owner", "name", "stage", "cause"),
    [(StoreReader, "read", "read", "storage"), (images, "decode", "decode", "cpu")],
)
@IN_TURN
def test_a_delay_in_one_stage_is_blamed_on_that_stage(
    owner, name, stage, cause, folder, monkeypatch
):
    list(make("forebay", folder, transform=T.CenterCrop(8)))
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: time.sleep(0.03) or real(*a, **k))
    loader = make("forebay", folder, transform=T.CenterCrop(8), epoch_size=200)
    list(loader)
    report = loader.report().to_dict()
    assert report["cause"] == cause
    seconds = {
        name: report["loader"][f"{name}_seconds"] for name in ("read", "decode", "transform")
    }
    assert seconds[stage] > 0.8 * sum(seconds.values())


class Slow(torch.nn.Linear):
    def __init__(self, slow):
        super().__init__(2, 2)
        self.slow = slow

    def forward(self, x):
        time.sleep(0.06 if self.training else 0.15 * (self.slow == "evaluation"))
        return super().forward(x)

    def state_dict(self):
        time.sleep(self.slow == "checkpoint")
        return super().state_dict()


@pytest.mark.parametrize("slow", ["evaluation", "checkpoint", pytest.param("none", marks=IN_TURN)])
@pytest.mark.parametrize("kind", KINDS)
def test_fit_blames_the_slow_phase_and_prints_its_verdict(kind, slow, tmp_path, capsys):
    loaders = make(kind, Samples(count=100)), make("forebay", Samples(count=40))
    result = fb.fit(Slow(slow), *loaders, output=tmp_path, epochs=1)
    assert result.report.cause == slow
    assert f"Cause: {slow}." in capsys.readouterr().err
    assert f">{slow}</span>" in (tmp_path / "report.html").read_text()


def test_short_epochs_of_a_pack_open_with_no_pause(packed, monkeypatch):
    fill = RecordProducer.fill
    monkeypatch.setattr(RecordProducer, "fill", lambda *given: (time.sleep(0.02), fill(*given)))
    loader = fb.Loader(packed.subset(range(3)), 1, workers=1)
    for _ in range(6):
        for _ in loader:
            time.sleep(0.06)
    assert loader.report().wait_fraction < 0.05  # A pause at each epoch would make it 0.1.


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_ten_slow_workers_stall_every_ten_batches_and_swap_is_not_guessed():
    watched = fb.watch(
        torch.utils.data.DataLoader(Samples(lambda _: time.sleep(1), 60), num_workers=10)
    )
    list(watched)
    assert (watched.report().stall_period, watched.report().cause) == (10, "input")
    waits = watched.report().to_dict()["wait_percentiles"]
    assert waits["p99"] > 10 * waits["p50"]
