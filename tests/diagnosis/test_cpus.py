"""Runs that are short of CPUs. The kernel's counters are made up, so the real load is no factor."""

import sys
import time

import pytest
from making import write_files

import forebay as fb
from forebay._system import cgroups, processes
from forebay.diagnosis.trace import Trace


@pytest.mark.parametrize(
    ("own", "idle", "queued", "headline", "speedup"),
    [
        (1 / 9, 0, 8 / 9, "cpu. Other processes take the CPUs", 9),
        (2, 0, 0.5, "cpu. The job's own threads", 2),
        (1, 0, 0.02, "none.", 1),  # The other processes keep to the second CPU.
        (1, 1, 0, "none.", 1),
    ],
)
@pytest.mark.parametrize("steps", [4, 30])
def test_a_loop_that_never_waits_for_data_may_wait_for_a_cpu(
    steps, own, idle, queued, headline, speedup, tmp_path, monkeypatch
):
    now = [0.0]

    def set_time(seconds):
        now[0] = seconds
        files = {
            "proc/self/stat": f"1 (python) R{' 0' * 10} {round(100 * own * seconds)} 0 0 0",
            "proc/thread-self/schedstat": f"1 {round(1e9 * (7 + queued * seconds))} 1",
            "proc/stat": f"cpu0 7 0 7 {round(1 + 100 * idle * seconds)} 0\ncpu1 7 0 7 1 0\n",
        }
        write_files(tmp_path, {name: text.encode() for name, text in files.items()})

    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1}, raising=False)
    monkeypatch.setattr("forebay._system.limits.cpu_limit", lambda: 2)
    set_time(0)
    for step in (watched := fb.watch(range(99))):
        if step == steps:
            break
        set_time(now[0] + 0.2)
    report = watched.report()
    assert str(report).startswith(f"Cause: {headline}")
    assert report.to_dict()["speedup"] == pytest.approx(speedup)


def report_of(seconds, loader=None, **signals):
    """Ten seconds on two CPUs, of which none is idle."""
    usual = {"seconds": 10, "cpu_limit": 2, "idle_cpu_seconds": 0}
    trace = Trace("", batches=50, seconds=seconds, signals=usual | signals)
    if loader:
        stages = ("read", "decode", "transform", "transfer", "starved", "worker_cpu")
        trace.loader = {f"{stage}_seconds": 0 for stage in stages} | {"workers": 2} | loader
        if "decode_seconds" in loader:  # It reads a pack, and not someone else's dataset.
            trace.loader |= dict.fromkeys(("cached_bytes", "hot_bytes", "data_bytes"), 10**6)
            trace.loader["uncached_bytes"] = 0
    return fb.Report(trace)


@pytest.mark.parametrize(
    ("loader", "used", "idle", "headline"),
    [
        ({"decode_seconds": 1}, 1.9, 0, "cpu. The job's own threads"),
        ({"decode_seconds": 1}, 0.5, 0, "cpu. Other processes"),
        ({"decode_seconds": 1, "starved_seconds": 1}, 0.5, 0, "cpu. Other processes"),
        ({"decode_seconds": 1}, 0.5, 1.5, "input."),
        ({"decode_seconds": 0}, 0.5, 1.5, "input."),
        ({"decode_seconds": 19}, 0.3, 0, "cpu. Other processes"),
        ({"decode_seconds": 19}, 1.9, 0, "cpu. Preparing the samples"),
        ({"decode_seconds": 3, "workers": 0}, 1.9, 0, "cpu. Preparing the samples"),
        ({"decode_seconds": 1, "starved_seconds": 18}, 0.5, 0, "storage."),
    ],
)
def test_a_stage_is_blamed_only_if_it_explains_the_wait(loader, used, idle, headline):
    signals = {"cpu_seconds": 10 * used, "idle_cpu_seconds": 10 * idle}
    assert str(report_of({"step": 7, "wait": 3}, loader, **signals)).startswith(
        f"Cause: {headline}"
    )


@pytest.mark.parametrize(("queued", "cause"), [(3, "evaluation"), (8, "cpu")])
def test_the_larger_of_two_losses_is_the_cause_and_both_are_told(queued, cause):
    seconds = {"step": 6, "wait": 0, "evaluation": 4}
    report = report_of(seconds, cpu_seconds=2, queued_seconds=queued)
    assert report.cause == cause
    assert "Evaluation took 4 s of 10 s." in report.evidence
    assert f"had no CPU, {queued}0% of the time" in " ".join(report.evidence)


@pytest.mark.parametrize(
    ("loader", "signals"),
    [
        (None, {"own_cpu_while_waiting": 0.25, "queued_seconds": 7.5}),
        ({"read_seconds": 20, "worker_cpu_seconds": 2.5}, {"busy_share_of_waiting": 1}),
    ],
)
def test_preparation_that_gets_little_cpu_time_is_not_taken_for_a_sleep(loader, signals):
    report = report_of({"step": 1, "wait": 9}, loader, cpu_seconds=2.5, **signals)
    assert str(report).startswith("Cause: cpu. Other processes")
    assert "sleep" not in str(report)


@pytest.mark.parametrize(
    ("used", "headline"), [(7.9, "Preparing the samples"), (1, "Other processes")]
)
def test_the_other_ranks_are_part_of_the_job(used, headline):
    signals = {"cpu_limit": 64, "cpu_seconds": 10 * used, "ranks_sharing_cpus": 8}
    report = report_of({"step": 7, "wait": 3}, {"decode_seconds": 79}, **signals)
    assert str(report).startswith(f"Cause: cpu. {headline}")
    assert ("Stop the other" in " ".join(report.advice)) == (used == 1)


def test_the_ranks_on_this_machine_are_recorded(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert fb.watch(range(3)).report().to_dict()["signals"]["ranks_sharing_cpus"] == 8


@pytest.mark.parametrize(
    ("used", "idle", "headline"), [(63, 0, "The job's own threads"), (2, 2, "Other processes")]
)
def test_a_large_machine_s_shortage_is_blamed_on_whoever_uses_it(used, idle, headline):
    signals = {"cpu_limit": 64, "cpu_seconds": 10 * used, "idle_cpu_seconds": 10 * idle}
    report = report_of({"step": 10}, queued_seconds=5, **signals)
    assert str(report).startswith(f"Cause: cpu. {headline}")


def test_one_cpu_that_is_mostly_idle_is_no_shortage():
    signals = {"cpu_limit": 1, "cpu_seconds": 3, "idle_cpu_seconds": 7}
    assert report_of({"step": 7, "wait": 3}, {"decode_seconds": 1}, **signals).cause == "input"


def test_a_container_s_figures_leave_out_the_host_s_idle_cpus():
    signals = {"cpu_seconds": 15, "idle_cpu_seconds": 300}
    report = report_of({"step": 7, "wait": 3}, {"decode_seconds": 15}, **signals)
    assert "1.5 of 2 CPUs. Other processes used 0.0, and 0.5 were idle." in report.evidence[1]


def test_a_quota_is_named():
    report = report_of({"step": 10}, cpu_seconds=20, queued_seconds=5, throttled_seconds=5)
    assert str(report).startswith("Cause: cpu. A CPU quota")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the counter")
def test_this_kernel_s_counter_is_read_and_never_falls():
    if (before := processes.queued_seconds()) is None:
        pytest.skip("this kernel keeps no scheduler statistics")
    time.sleep(0.001)
    assert 0 <= before <= processes.queued_seconds() < time.monotonic()
