import json
import threading
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from making import write_files

import forebay as fb
from forebay._system import cgroups
from forebay.diagnosis.causes import find_cause
from forebay.diagnosis.curve import Curve
from forebay.diagnosis.trace import Trace
from forebay.diagnosis.waits import Waits, stall_period
from forebay.errors import ForebayWarning


@pytest.fixture
def clock(monkeypatch):
    """A clock that moves only when it is told to."""
    now = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


pytestmark = pytest.mark.alone


def test_a_known_wait_is_measured_without_the_first_batch_and_warned_of_once(clock):
    watched = fb.watch(clock(wait) for wait in [500] + [0.3] * 100)
    with pytest.warns(ForebayWarning, match="waiting for data 30%") as caught:
        [clock(0.7) for _ in watched]
    report = watched.report()
    assert report.wait_fraction == pytest.approx(0.3, abs=0.005)
    assert "up to 1.4 times faster" in " ".join(str(report).split())
    assert json.loads(json.dumps(report.to_dict()))["wait_percentiles"]["p50"] == pytest.approx(0.3)
    assert len(caught) == 1


def test_phases_are_counted_apart_from_steps(clock):
    watched = fb.watch(range(5))
    for _ in range(2):
        [clock(1) for _ in watched]
        with watched.phase("evaluation"):
            clock(15)
    assert watched.report().to_dict()["seconds"] == {
        "step": 10,
        "wait": 0,
        "evaluation": 30,
        "checkpoint": 0,
    }


def test_a_phase_inside_another_and_a_wait_that_ends_in_an_error_count_once(clock):
    watched = fb.watch((1 / n for n in (1, 1, 0) if not clock(2)), warn_above=None)
    with pytest.raises(ZeroDivisionError):
        list(watched)
    with watched.phase("evaluation"):
        clock(5)
        with watched.phase("checkpoint"):
            clock(3)
    assert list(watched.report().to_dict()["seconds"].values()) == [0, 4, 5, 3]


def test_a_pause_at_each_epochs_start_is_not_put_down_to_workers(clock):
    class Epoch:
        def __iter__(self):
            return (clock(wait) for wait in (1, 0, 0, 0, 0))

    watched = fb.watch(Epoch(), warn_above=None)
    [clock(0.1) for _ in range(6) for _ in watched]
    assert watched.report().stall_period == 5
    assert "at the start of each epoch" in watched.report().evidence[-1]


@pytest.mark.parametrize("epochs", [1, 3, 205])
def test_the_waits_add_up_to_their_total_when_epochs_end_slowly(epochs, clock):
    class Epoch:
        def __iter__(self):
            yield from (clock(0.25) for _ in range(5))
            clock(2)  # As when a DataLoader joins its workers.

    watched = fb.watch(Epoch(), warn_above=None)
    for _ in range(epochs):
        [clock(0.5) for _ in watched]
        if epochs < 5:
            watched.report()  # Asking must change nothing.
    found = watched.report().to_dict()
    total = 3.25 * epochs - 0.25
    assert found["seconds"]["wait"] == sum(wait for *_, wait in found["timeline"]) == total
    assert found["wait_percentiles"]["max"] == 2.25
    assert found["batches"] == 5 * epochs - 1


@given(st.integers(1, 3000), st.integers(0, 5000))
def test_a_curve_is_bounded_and_each_point_is_the_mean_of_its_steps(steps, start):
    curve = Curve()
    for step in range(start + 1, start + steps + 1):
        curve.add(step, 3.0 * step, 3)
    ends, means = np.transpose(curve.points())
    assert min(steps, 128) <= len(ends) <= 256
    assert ends[-1] == start + steps
    assert means.tolist() == ((np.append(start, ends[:-1]) + 1 + ends) / 2).tolist()


def test_a_watched_loader_is_still_a_loader_and_leaves_no_thread():
    watched = fb.watch(fb.Loader(range(6), 2, workers=0))
    assert (len(watched), watched.batch_size, next(iter(watched)).tolist()) == (3, 2, [0, 1])
    assert "forebay_watch" not in [thread.name for thread in threading.enumerate()]
    assert "nothing to say yet" in str(watched.report())


def test_memory_stays_bounded():
    waits, trace = Waits(), Trace("")
    tracemalloc.start()
    for _ in range(300_000):
        waits.add(1.0, 0.5)
    assert tracemalloc.get_traced_memory()[1] < 300_000
    tracemalloc.stop()
    waits.describe(trace)
    assert np.sum(trace.timeline, axis=0).tolist() == [300_000, 300_000, 150_000]


@given(st.integers(2, 40), st.integers(0, 39), st.integers(0, 99))
def test_a_period_is_found_in_jitter_and_not_in_noise(period, phase, seed):
    random = np.random.default_rng(seed)
    waits = random.uniform(0, 0.02, 400)
    assert stall_period(waits) is None
    waits[phase % period :: period] += random.uniform(1, 2)
    assert stall_period(waits) == period


def proc_files(second, swap_kb, pages_a_second):
    stat = f"9 (python (a b)) S {'0 ' * 8}{pages_a_second // 4 * second} 0 {10 * second} 0 0 0"
    files = {
        "proc/self/stat": "1 (python) S" + " 0" * 14,
        "proc/self/task/1/children": "9",
        "proc/9/stat": stat,
        "proc/9/status": f"VmRSS:\t 900000 kB\nVmSwap:\t {swap_kb} kB\n",
        "proc/self/cgroup": "0::/\n",
        "proc/self/mountinfo": "30 24 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n",
        "sys/fs/cgroup/memory.stat": f"pswpin {pages_a_second * second}\n",
    }
    return {name: text.encode() for name, text in files.items()}


@pytest.mark.parametrize(
    ("swap_kb", "pages", "cause"),
    [(3_000_000, 9000, "swap"), (3_000_000, 0, "input"), (0, 9000, "input")],
)
def test_swap_needs_pages_of_our_own_and_traffic(
    swap_kb, pages, cause, clock, tmp_path, monkeypatch
):
    def batches():
        for second in range(20):
            write_files(tmp_path, proc_files(second, swap_kb, pages))
            yield clock(1)

    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    list(watched := fb.watch(batches(), warn_above=None))
    report = watched.report()
    assert report.cause == cause
    assert ("3.07 GB" in str(report)) == (cause == "swap")
    assert report.to_dict()["missing"] == ["CPU throttling", "bytes read", "refaults"]


@pytest.mark.parametrize(("busy_share", "cause"), [(0.1, "input"), (0.9, "cpu")])
def test_a_burst_of_running_threads_does_not_explain_a_long_wait(busy_share, cause):
    signals = {"seconds": 10, "running_while_waiting": 1.0, "busy_share_of_waiting": busy_share}
    trace = Trace("", batches=50, seconds={"step": 1, "wait": 9}, signals=signals)
    assert find_cause(trace).cause == cause


@pytest.mark.parametrize("own_cpu", [0.3, 0.9])
@pytest.mark.parametrize("idle", [0.0, 0.9])
def test_more_workers_are_advised_only_if_cpus_are_idle(idle, own_cpu):
    signals = {"seconds": 10, "cpu_limit": 2, "cpu_seconds": 10 * own_cpu}
    signals |= {"idle_cpu_seconds": 10 * idle, "own_cpu_while_waiting": own_cpu}
    signals |= {"running_while_waiting": 0}
    trace = Trace("", batches=50, seconds={"step": 1, "wait": 9}, signals=signals)
    advice = " ".join(find_cause(trace).advice).lower()
    assert ("more workers" in advice, "other processes" in advice) == (idle > 0, idle == 0)


def test_idle_time_is_that_of_the_cpus_that_the_process_may_use(clock, tmp_path, monkeypatch):
    def batches():
        for second in range(1, 6):
            lines = f"cpu0 7 0 7 {100 * second} 0\ncpu1 7 0 7 {20 * second} {5 * second}\n"
            write_files(tmp_path, {"proc/stat": lines.encode()})
            yield clock(1)

    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {1}, raising=False)
    list(watched := fb.watch(batches(), warn_above=None))
    assert watched.report().to_dict()["signals"]["idle_cpu_seconds"] == pytest.approx(4 * 0.25)


@pytest.mark.parametrize("phase", [0, 0.1])
def test_a_very_short_run_gets_no_verdict(phase, clock):
    list(watched := fb.watch(clock(0.002) for _ in range(11)))
    with watched.phase("checkpoint"):
        clock(phase)
    report = watched.report()
    assert (report.cause, report.advice, report.stall_period) == ("none", [], None)
    assert "too short to judge" in str(report)
