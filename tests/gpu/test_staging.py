"""The way between a GPU and the disk: what overlaps, what never waits, and what it costs."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import forebay as fb
from forebay._system.sizes import MIB
from forebay.memory.blocks import Blocks
from forebay.memory.budget import Reservation
from forebay.memory.staging import Staging

PATIENCE = 20  # Seconds, which only a failing test spends.


def staging_in(budget, streams):
    reservation = Reservation(fb.Budget(budget), "a test", "do without")
    return Staging(streams, Blocks(streams.pin), reservation), reservation


def random_bytes(count):
    generator = torch.Generator().manual_seed(count)
    return torch.randint(255, (count,), dtype=torch.uint8, generator=generator)


def through(staging, source, event=1):
    """Write a tensor to a list of parts, and read it back."""
    disk, target = [], torch.empty_like(source)
    staging.write(source, event, lambda part: disk.append(part.copy()))
    staging.read(target, event, lambda number, out: out.__setitem__(..., disk[number]))
    return target


@pytest.fixture
def copies(streams, monkeypatch):
    """Each copy's bytes, and whether it has been waited for."""
    queue, found = streams.copy, []

    def copy(target, source, after):
        end, state = queue(target, source, after), {"bytes": len(source), "is_done": False}
        synchronize = end.synchronize
        end.synchronize = lambda: (synchronize(), state.update(is_done=True))
        found.append(state)
        return end

    monkeypatch.setattr(streams, "copy", copy)
    return found


def running(copies):
    return sum(not copy["is_done"] for copy in copies)


@pytest.mark.parametrize("count", [0, 1, 4095, 4096, 4097, 8192, 20_001])
def test_each_byte_crosses_once_each_way(count, streams, copies):
    source = random_bytes(count)
    assert torch.equal(through(staging_in("100kB", streams)[0], source), source)
    assert (sum(copy["bytes"] for copy in copies), running(copies)) == (2 * count, 0)


def test_the_bus_works_on_one_part_while_the_disk_works_on_another(streams, copies):
    (staging, _), seen = staging_in("100kB", streams), []
    source = random_bytes(4 * staging.part_bytes)
    staging.write(source, 1, lambda part: seen.append(running(copies)))
    staging.read(source, 1, lambda number, out: seen.append(running(copies)))
    assert seen == [1, 1, 1, 0, 0, 1, 1, 1]


def test_a_failing_disk_leaves_no_copy_running_and_loses_no_buffer(streams, copies):
    def fail_at(last):
        counted = iter(range(9))

        def disk(*_):
            if next(counted) == last:
                raise OSError("full")

        return disk

    staging, source = staging_in("100kB", streams)[0], random_bytes(20_000)
    for transfer in staging.write, staging.read:
        with pytest.raises(OSError, match="full"):
            transfer(source.clone(), 1, fail_at(2))
        assert not running(copies)
    assert torch.equal(through(staging, source), source)
    assert streams.pins == 2


@pytest.mark.parametrize(
    ("budget", "stuck", "count"),
    [
        ("100kB", "computing", 2),
        ("100kB", "writing", 1),
        ("1GB", "writing", 2),
        ("1GB", "reading", 2),
    ],
)
def test_stuck_transfers_hold_no_others_up(budget, stuck, count, streams, monkeypatch):
    (staging, reservation), source = staging_in(budget, streams), random_bytes(10_000)
    arrived, freed, late = threading.Semaphore(0), threading.Event(), 2

    def stick(*_):
        arrived.release()
        freed.wait()

    monkeypatch.setattr(streams, "wait", lambda event: event == late and stick())
    transfer = {
        "computing": lambda: staging.write(source, late, len),
        "writing": lambda: staging.write(source, 1, stick),
        "reading": lambda: staging.read(source.clone(), 1, stick),
    }[stuck]
    with ThreadPoolExecutor(count + 1) as threads:
        try:
            waiting = [threads.submit(transfer) for _ in range(count)]
            assert all(arrived.acquire(timeout=PATIENCE) for _ in waiting)
            if count == 1:  # The only pair for writes is taken.
                other = threads.submit(staging.read, source.clone(), 1, lambda *_: None)
                other.result(PATIENCE)
            else:
                assert torch.equal(
                    threads.submit(through, staging, source).result(PATIENCE), source
                )
            assert sum(streams.pinned) <= reservation.nbytes
        finally:
            freed.set()
    assert not any(each.exception() for each in waiting)


@pytest.mark.parametrize("budget", [200_000, 5 * MIB, 70 * MIB, 100 * MIB, 1000 * MIB])
def test_the_buffers_take_at_most_an_eighth_of_the_budget(budget, streams):
    most = min(budget // 8, 48 * MIB)
    assert most / 2 < staging_in(budget, streams)[1].nbytes <= most
    assert not streams.pinned


@pytest.mark.filterwarnings("ignore:.*shadow buffer is full")
def test_tensors_of_many_parts_come_back_from_the_disk_when_copies_are_late(gpu):
    gpu.delay_copies()
    values = [random_bytes(300_000 + number).to(gpu.device) for number in range(12)]
    with fb.Pool("1MB", device=gpu.device, host_memory="1MB") as pool:
        gpu.keep_busy(50)
        handles = [pool.put(each + 1) for each in values]
        pool.plan(handles)
        for handle, expected in zip(handles, values, strict=True):
            with handle.read() as tensor:
                assert torch.equal(tensor, expected + 1)
        assert pool.stats.to_dict()["disk_to_device"]["count"] >= 6
