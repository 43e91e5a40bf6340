import errno
import os
import random
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from pool import TRACES, belady, moved

import forebay as fb
from forebay.errors import BudgetError, DataError, ForebayWarning, StorageError, UsageError
from forebay.memory.layouts import Layout
from forebay.memory.policies import POLICIES

UNIT = 1 << 18


def filled(pool, count, units=None):
    sizes = units or [1] * count
    return [pool.put(torch.full((n * UNIT // 4,), float(at))) for at, n in enumerate(sizes)]


def value(handle):
    with handle.read() as tensor:
        assert (tensor == tensor[0]).all()
        return tensor[0].item()


def count(pool, event):
    return pool.stats.to_dict()[event]["count"]


@settings(max_examples=60, stateful_step_count=60)
class AgainstADict(RuleBasedStateMachine):
    LIMIT = 700_000
    picks = st.integers(0, 99)

    @initialize(policy=st.sampled_from(POLICIES), host=st.sampled_from([None, 300_000]))
    def start(self, policy, host):
        self.pool = fb.Pool(self.LIMIT, policy=policy, host_memory=host)
        self.expected = {}

    def pick(self, number):
        return list(self.expected)[number % len(self.expected)]

    @rule(
        size=st.sampled_from([0, 1, 1000, 33_000, 50_001]),
        dtype=st.sampled_from([torch.int32, torch.bfloat16]),
    )
    def put(self, size, dtype):
        tensor = torch.randint(100, (size,)).to(dtype)
        self.expected[self.pool.put(tensor.clone())] = tensor

    @precondition(lambda self: self.expected)
    @rule(numbers=st.tuples(picks, picks))
    def read_two(self, numbers):
        one, other = map(self.pick, numbers)
        with one.read() as first, other.read() as second:
            assert (one.tier, other.tier) == ("device", "device")
            assert torch.equal(first, self.expected[one])
            assert torch.equal(second, self.expected[other])

    @precondition(lambda self: self.expected)
    @rule(number=picks, action=st.sampled_from(["write", "prefetch", "free", "drop"]))
    def act(self, number, action):
        handle = self.pick(number)
        if action == "write":
            with handle.write() as tensor:
                tensor += 1
            self.expected[handle] += 1
        elif action == "prefetch":
            handle.prefetch()
        else:
            del self.expected[handle]
            if action == "free":
                handle.free()

    @precondition(lambda self: self.expected)
    @rule(numbers=st.lists(picks))
    def plan(self, numbers):
        self.pool.plan(map(self.pick, numbers))

    @invariant()
    def keeps_its_limits(self):
        stats = self.pool.stats.to_dict()
        assert stats["device"]["peak_bytes"] <= self.LIMIT
        assert stats["host"]["peak_bytes"] <= 300_000

    def teardown(self):
        if hasattr(self, "pool"):
            for handle, expected in self.expected.items():
                with handle.read() as tensor:
                    assert torch.equal(tensor, expected)
            self.pool.close()
            assert [self.pool.stats.to_dict()[t]["bytes"] for t in ("device", "host", "disk")] == [
                0
            ] * 3


TestAgainstADict = pytest.mark.filterwarnings("ignore:.*shadow buffer is full")(
    AgainstADict.TestCase
)


@pytest.mark.parametrize(
    ("policy", "victim"), [("lru", 1), ("mru", 0), ("lfu", 2), ("min_evict", 3)]
)
def test_each_policys_first_victim(policy, victim):
    with fb.Pool(10 * UNIT, policy=policy) as pool:
        handles = filled(pool, 4, [1, 4, 3, 2])
        for at in (1, 1, 2, 3, 3, 0, 0):
            value(handles[at])
        handles += filled(pool, 1, [2])
        assert handles[victim].tier == "disk"
        assert sum(handle.tier == "disk" for handle in handles) == (2 if policy == "mru" else 1)


def test_align_memory_evicts_the_highest_address():
    with fb.Pool(3 * UNIT, policy="align_memory") as pool:
        tensors = [torch.zeros(UNIT // 4) for _ in range(4)]
        handles = list(map(pool.put, tensors))
        assert handles[max(range(3), key=lambda at: tensors[at].data_ptr())].tier == "disk"


@pytest.mark.parametrize("name", TRACES)
def test_planned_moves_the_least_and_is_near_the_optimum(name):
    found = {policy: moved(name, policy, 4096) for policy in POLICIES}
    assert found["planned"] == min(found.values())
    assert found["planned"] <= 1.05 * belady(name)


def test_an_order_that_repeats_is_learned_and_one_that_ends_is_forgotten():
    with fb.Pool(8 * UNIT) as pool:
        handles, reads = filled(pool, 18), []
        for part in [handles[:12]] * 8 + [handles[12:]] * 12:
            before = count(pool, "disk_to_device")
            assert list(map(value, part)) == list(map(handles.index, part))
            reads.append(count(pool, "disk_to_device") - before)
        assert max(reads[3:8]) <= 5
        assert reads[-1] == 0
        assert count(pool, "device_to_disk") <= 18
        assert count(pool, "reuse") > count(pool, "allocate")


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_tensors_of_every_layout_come_back_through_the_shadow_and_the_disk():
    square = torch.randn(300, 300, dtype=torch.float64)
    tensors = [
        square.T,
        square[::2, 5:],
        square.relu().to_sparse_csr(),
        square > 0,
        torch.tensor(3j).conj(),
    ]
    with fb.Pool("1MB", host_memory="800kB") as pool:
        with pytest.warns(ForebayWarning, match="shadow buffer is full") as caught:
            handles = [pool.put(tensor) for tensor in tensors * 2]
        assert (len(caught), handles[0].tier, handles[1].tier) == (1, "host", "disk")
        for handle, expected in zip(handles, tensors * 2, strict=True):
            with handle.read() as found:
                torch.testing.assert_close(found, expected, rtol=0, atol=0)
    with fb.Pool("400kB", precision="float32") as pool, pool.put(square).read() as found:
        assert torch.equal(found, square.float())


def test_locks_conflict_and_running_out_shows_what_holds_the_memory():
    with fb.Pool(2 * UNIT) as pool:
        first, second = filled(pool, 2)
        with first.read(), first.read(), second.write():
            for attempt in (first.write().__enter__, second.read().__enter__, first.free):
                with pytest.raises(UsageError, match="locked"):
                    attempt()
            with pytest.raises(BudgetError, match=r"(?s)no room for 262 kB.*locked +524 kB  in 2"):
                filled(pool, 1)
        with pytest.raises(UsageError, match="Use write"), first.read() as tensor:
            tensor.zero_()
        with pytest.raises(BudgetError, match="no room"):
            filled(pool, 1, [3])
        assert "device to disk" in str(pool.stats)
    with pytest.raises(UsageError, match="closed"):
        value(first)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_write_cannot_reshape_and_no_storage_is_taken_twice():
    with fb.Pool(UNIT) as pool:
        sparse, zeros = pool.put(torch.eye(4).to_sparse_csr()), torch.zeros(2, 3)
        with pytest.raises(UsageError, match="stored values"), sparse.write() as tensor:
            tensor.add_(torch.ones(4, 4).to_sparse_csr())
        with sparse.write() as tensor:
            tensor.values().mul_(2)
        with sparse.read() as tensor:
            assert torch.equal(tensor.to_dense(), 2 * torch.eye(4))
        one, other = pool.put(zeros), pool.put(zeros)
        with pytest.raises(UsageError, match="shape"), one.write() as tensor:
            tensor.add_(1).t_()
        with other.read() as tensor:
            assert not tensor.any()


def test_prefetching_gives_way_to_demand():
    with fb.Pool(UNIT) as pool:
        handles = filled(pool, 9)
        for at, handle in enumerate(handles):
            for ahead in handles[at + 1 :]:
                ahead.prefetch()
            assert value(handle) == at
        handles[0].prefetch()
        deadline = time.monotonic() + 20
        while handles[0].tier != "device" and time.monotonic() < deadline:
            time.sleep(0.001)
        assert handles[0].tier == "device"


def test_threads_lose_no_write():
    def work(seed):
        for at in random.Random(seed).choices(range(8), k=150):
            handles[at - 1].prefetch()
            with handles[at].write() as tensor:
                tensor += 1

    with fb.Pool(3 * UNIT) as pool:
        handles = filled(pool, 8)
        threads = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
        assert sum(map(value, handles)) == sum(range(8)) + 600


@pytest.mark.parametrize("fault", ["full", "short", "limit"])
def test_a_failed_write_raises_and_leaves_the_tensors_readable(fault, monkeypatch):
    real, calls = os.pwritev, []

    def failing(descriptor, buffers, offset):
        calls.append(offset)
        if fault == "full":
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(descriptor, [buffers[0][:4096]], offset) if len(calls) == 1 else 0

    with fb.Pool(2 * UNIT, disk=UNIT - 1 if fault == "limit" else None) as pool:
        handles = filled(pool, 2)
        monkeypatch.setattr(os, "pwritev", failing)
        with pytest.raises(BudgetError if fault == "limit" else StorageError):
            filled(pool, 1)
        assert list(map(value, handles)) == [0, 1]
        assert pool.stats.to_dict()["disk"]["bytes"] == 0


def test_a_changed_spill_file_is_noticed_and_one_without_direct_io_works(monkeypatch):
    monkeypatch.setattr("forebay._system.scratch_file.ScratchFile._set_direct", lambda *_: False)
    with fb.Pool(UNIT) as pool:
        handles = filled(pool, 3)
        assert value(handles[1]) == 1
        os.pwrite(pool._core.tiers.spill._file._descriptor, b"!", 5000)
        with pytest.raises(DataError, match="checksum"):
            value(handles[0])


def test_a_kill_leaves_nothing_behind_and_other_files_alone(tmp_path):
    (tmp_path / "mine.txt").write_text("kept")
    code = f"""import os, torch, forebay as fb
pool = fb.Pool(4096, spill_dir={str(tmp_path)!r})
handles = [pool.put(torch.ones(1024)) for _ in range(3)]
assert handles[0].tier == "disk"
os.kill(os.getpid(), 9)"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"mine.txt": "kept"}


def test_a_pool_gives_way_to_a_loader_on_the_same_budget(packed):
    budget = fb.Budget(40 * UNIT)
    with fb.Pool(budget) as pool:
        handles = filled(pool, 40)
        with fb.Loader(packed, 8, transform=fb.transforms.CenterCrop(8), memory=budget) as loader:
            assert len(list(loader)) == 13
            assert handles[0].tier == "disk"
            assert list(map(value, handles)) == list(range(40))


def test_a_handle_may_be_dropped_while_its_thread_claims_disk(monkeypatch):
    """The collector may run a finalizer anywhere."""
    pool = fb.Pool(UNIT)
    handles, spill = filled(pool, 2), pool._core.tiers.spill

    class Limit(int):
        def __lt__(self, other):
            del handles[:1]
            return False

    monkeypatch.setattr(spill, "limit", Limit())
    thread = threading.Thread(target=pool.put, args=(torch.ones(UNIT // 4),), daemon=True)
    thread.start()
    thread.join(10)
    assert (thread.is_alive(), len(handles)) == (False, 1)
    monkeypatch.undo()
    with handles[0].read() as tensor:
        assert (tensor == 1).all()


def test_statistics_leave_out_a_tensor_that_was_dropped_during_its_transfer(monkeypatch):
    is_writing, write = threading.Event(), os.pwritev

    def slow_write(*arguments):
        if threading.current_thread() is not threading.main_thread():
            is_writing.set()
            time.sleep(0.1)
        return write(*arguments)

    monkeypatch.setattr(os, "pwritev", slow_write)
    with fb.Pool(8 * UNIT) as pool:
        handles = filled(pool, 9)
        is_writing.wait()
        del handles
        stats = pool.stats.to_dict()
        assert [stats[name]["bytes"] for name in ("other", "device", "disk")] == [0, 0, 0]


def test_a_put_copies_without_the_lock_and_a_failed_copy_leaves_nothing(monkeypatch):
    strided, copied, was_locked = torch.arange(UNIT / 2)[::2], Layout.copied, []

    def watched(*arguments):
        was_locked.append(pool._core.mutex.locked())
        if len(was_locked) <= 8:
            raise MemoryError
        return copied(*arguments)

    monkeypatch.setattr(Layout, "copied", watched)
    with fb.Pool(4 * UNIT, device="cpu") as pool:
        for _ in range(8):  # These would fill the pool twice.
            with pytest.raises(MemoryError):
                pool.put(strided)
        with pool.put(strided).read() as tensor:
            assert torch.equal(tensor, strided)
    assert was_locked == [False] * 9
