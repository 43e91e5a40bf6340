"""From a trace to a cause, the evidence for it, and what to do.

A cause is named only on a signal that shows it. Stalls at a fixed period show just that supply is
below demand, and so lead to `input` like any other wait that nothing explains.
"""

from dataclasses import dataclass

from forebay._system.sizes import MIB, format_size
from forebay.diagnosis.trace import OFFLOAD, PHASES, Trace

_LEAST_WAIT, _LEAST_PHASE = 0.1, 0.2
_LEAST_BYTES = 4 * MIB
# Threads, on average, while the loop waits.
_BUSY, _BLOCKED = 0.6, 0.25
_TAKING_TURNS = 1.5
# The CPUs that one more worker needs.
_ROOM = 0.75
# In a shorter run, one hiccup of the scheduler would decide the verdict.
LEAST_SECONDS = 0.25

MEANINGS = {
    "none": "nothing holds training up",
    "storage": "the storage is too slow",
    "cache": "the data is read again and again, because it does not stay in RAM",
    "swap": "the process is swapping",
    "cpu": "preparing the samples takes too long",
    "transfer": "moving tensors to or from the device takes too long",
    "evaluation": "evaluation takes too much of the run",
    "checkpoint": "saving checkpoints takes too much of the run",
    "input": "the data comes too slowly, and the evidence does not say why",
}


@dataclass(frozen=True)
class Finding:
    """A cause of waiting, with its evidence and advice."""

    cause: str
    evidence: list[str]
    advice: list[str]


def duration(seconds: float) -> str:
    if seconds >= 100:
        return f"{seconds:,.0f} s"
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def find_cause(trace: Trace) -> Finding:
    if not trace.batches or trace.wall < LEAST_SECONDS:
        return Finding("none", [], [])
    phase = max(PHASES, key=trace.share)
    if trace.share(phase) >= max(_LEAST_PHASE, trace.share("wait")):
        took = f"took {duration(trace.seconds[phase])} of {duration(trace.wall)}"
        return Finding(phase, [f"{phase.capitalize()} {took}."], [_PHASE_ADVICE[phase]])
    if trace.share(OFFLOAD) >= max(_LEAST_WAIT, trace.share("wait")):
        waited = (
            f"Steps waited {duration(trace.seconds[OFFLOAD])} of {duration(trace.wall)} for "
            "offloaded tensors to be written or read."
        )
        advice = "Give offload a larger budget, more host_memory=, or a faster spill_dir=."
        return Finding("transfer", [waited], [advice])
    if trace.share("wait") < _LEAST_WAIT:
        return Finding("none", [], [])
    finding = (
        _swap(trace)
        or _loader_stages(trace)
        or _storage(trace)
        or _cpu(trace)
        or _unexplained(trace)
    )
    if trace.stall_period:
        _explain_period(trace, trace.stall_period, finding)
    return finding


def _explain_period(trace: Trace, period: int, finding: Finding) -> None:
    text = f"A long wait comes every {period} batches."
    if period == _signal(trace, "epoch_batches"):
        text += " That is at the start of each epoch."
        finding.advice.insert(0, "Keep the workers between epochs: persistent_workers=True.")
    elif not trace.signals or _signal(trace, "processes") > period:
        text += (
            f" That is what {period} workers do when each builds a whole batch and supply is below "
            "demand: they finish together, their batches are used up, and all are busy again. It "
            "says nothing of why they are slow."
        )
    finding.evidence.append(text)


_PHASE_ADVICE = {
    "evaluation": "Evaluate less often, on fewer samples, or with a larger batch.",
    "checkpoint": "Save less often, or to a faster disk.",
}


def _signal(trace: Trace, name: str) -> float:
    return trace.signals.get(name) or 0.0


def _rate(trace: Trace, name: str) -> float:
    return _signal(trace, name) / max(_signal(trace, "seconds"), 1e-9)


def _swap(trace: Trace) -> Finding | None:
    """Pages that lie unused in swap do no harm, so this needs traffic and faults too."""
    swapped, traffic = _signal(trace, "swapped_bytes"), _rate(trace, "swap_in_bytes")
    if swapped < _LEAST_BYTES or traffic < MIB / 4 or _rate(trace, "major_faults") < 10:
        return None
    evidence = (
        f"Up to {format_size(swapped)} of the process and its workers was in swap. Pages came back "
        f"at {format_size(traffic)} a second, with "
        f"{_rate(trace, 'major_faults'):,.0f} major faults a second."
    )
    advice = "Hold less in memory: fewer workers, less prefetching, or a smaller memory= budget."
    return Finding("swap", [evidence], [advice])


def _loader_stages(trace: Trace) -> Finding | None:
    loader = trace.loader
    if not loader:
        return None
    if loader["transfer_seconds"] >= trace.seconds["wait"] / 2:
        copies = f"Copies to the device took {duration(loader['transfer_seconds'])} of the waiting."
        return Finding("transfer", [copies], ["Send uint8, and normalise on the device."])
    preparing = loader["decode_seconds"] + loader["transform_seconds"]
    if "cached_bytes" not in loader:  # Reading is then a call into someone else's dataset.
        return _preparation(trace) if preparing > loader["read_seconds"] else None
    if (starved := loader["starved_seconds"]) < preparing / 3:
        return _preparation(trace)
    read = loader["cached_bytes"] + loader["uncached_bytes"]
    evidence = [
        f"Workers had nothing to decode for {starved / (starved + preparing):.0%} of their time, "
        f"while reads gave {format_size(read / trace.wall)} a second."
    ]
    smaller = "Make the data smaller, with resize= or max_error= when packing."
    if loader["uncached_bytes"] > read / 10 and read > 1.5 * loader["data_bytes"]:
        evidence.append(
            f"The budget keeps {format_size(loader['hot_bytes'])} of "
            f"{format_size(loader['data_bytes'])} "
            f"in RAM, so {loader['uncached_bytes'] / read:.0%} of all bytes came from the disk."
        )
        return Finding("cache", evidence, ["Raise memory=, if the machine has more.", smaller])
    return _storage(trace, evidence) or Finding("storage", evidence, [_FASTER_STORAGE, smaller])


_FASTER_STORAGE = 'Move the data to a faster disk, or read a pack with shuffle="blocks".'


def _preparation(trace: Trace) -> Finding:
    loader = trace.loader
    stage = max(("decode", "transform"), key=lambda stage: loader[f"{stage}_seconds"])
    evidence = (
        f"Workers spent {duration(loader['decode_seconds'])} decoding "
        f"and {duration(loader['transform_seconds'])} transforming, in {duration(trace.wall)}."
    )
    advice = [_more_cpus(trace)]
    if stage == "transform":
        advice.append("Make the transforms cheaper, or run the costly ones on the device.")
        advice += _past_the_gil(trace)
    elif loader.get("unpacked_images"):
        advice.append("Pack the images, so that only their crops are decoded.")
    elif loader.get("packed_images"):
        advice.append("Keep the crop first in the transform, or pack with resize=.")
    return Finding("cpu", [evidence, *_cpu_use(trace)], advice)


def _storage(trace: Trace, evidence: list[str] | None = None) -> Finding | None:
    blocked, disk = _signal(trace, "blocked_while_waiting"), _signal(trace, "disk_bytes")
    refaults = min(_signal(trace, "refault_bytes"), disk)
    again = refaults >= max(_LEAST_BYTES, disk / 3)
    # A thread that is queued for a CPU shows as running, so go by the CPU time really used.
    working = min(_running(trace), _rate(trace, "cpu_seconds") / trace.share("wait"))
    if not evidence and blocked < (_BLOCKED / 3 if again else _BLOCKED) * max(working, 0.5):
        return None
    evidence = evidence or [
        f"While the loop waited, {blocked:.1f} threads on average were blocked on a disk and "
        f"{_running(trace):.1f} were running. "
        f"Disks gave {format_size(_rate(trace, 'disk_bytes'))} a second."
    ]
    if not again:
        return Finding("storage", evidence, [_FASTER_STORAGE])
    evidence.append(
        f"Of the {format_size(disk)} read from disk, {format_size(refaults)} had been in RAM and "
        f"was evicted. The memory limit is {format_size(_signal(trace, 'memory_limit'))}."
    )
    fix = "Give the job more memory, or load a pack with fb.Loader and a memory= below the limit."
    return Finding("cache", evidence, [fix])


def _running(trace: Trace) -> float:
    if trace.loader:
        return trace.loader["worker_cpu_seconds"] / trace.wall
    return _signal(trace, "running_while_waiting") + _signal(trace, "own_cpu_while_waiting")


def _cpu(trace: Trace) -> Finding | None:
    # Many workers that start or exit together lift the mean, though they explain little waiting.
    busy = _signal(trace, "busy_share_of_waiting") + _signal(trace, "own_cpu_while_waiting")
    busy = _running(trace) if trace.loader else busy
    # A quota stops threads that would run, so they do not show as running.
    if busy < _BUSY and _rate(trace, "throttled_seconds") < 0.2:
        return None
    evidence = f"While the loop waited, {_running(trace):.1f} threads on average were running."
    advice = "Make each sample cheaper to prepare. For JPEGs, pack them and use fb.Loader."
    fixes = [_more_cpus(trace), advice, *_past_the_gil(trace)]
    return Finding("cpu", [evidence, *_cpu_use(trace)], fixes)


def _past_the_gil(trace: Trace) -> list[str]:
    """Advise processes if several Python threads keep only one CPU busy, as the GIL would."""
    if trace.loader.get("python_workers", 0) < 2 or not _BUSY <= _running(trace) < _TAKING_TURNS:
        return []
    return ["If your transform or dataset holds the GIL, give the loader processes=."]


def _cpu_use(trace: Trace) -> list[str]:
    if not _signal(trace, "seconds"):
        return []
    used, allowed = _rate(trace, "cpu_seconds"), _signal(trace, "cpu_limit")
    text = f"The process and its workers used {used:.1f} of {allowed:g} CPUs."
    if trace.signals.get("idle_cpu_seconds") is not None:
        text += f" On average {_rate(trace, 'idle_cpu_seconds'):.1f} were idle."
    if throttled := _signal(trace, "throttled_seconds"):
        text += f" A CPU quota stopped them for {duration(throttled)}."
    return [text]


def _is_crowded(trace: Trace) -> bool:
    """Whether the CPUs that this job leaves unused are taken by others."""
    spare = _signal(trace, "cpu_limit") - _rate(trace, "cpu_seconds")
    if trace.signals.get("idle_cpu_seconds") is None:
        is_queued = _signal(trace, "running_while_waiting") > 1.5 * _rate(trace, "cpu_seconds")
        return is_queued and spare >= _ROOM
    idle = _rate(trace, "idle_cpu_seconds")
    return bool(_signal(trace, "seconds")) and idle < _ROOM and spare - idle >= _ROOM / 2


_OTHER_JOBS = "Other processes fill the CPUs. Stop them, or give this job CPUs of its own."
_IN_TURN = (
    "Your dataset or transform is called one sample at a time, and print(loader) says why. "
    "Give the loader processes=, or workers= if that code is safe on threads."
)


def _more_cpus(trace: Trace) -> str:
    if trace.loader.get("calls_in_turn"):
        return _IN_TURN
    if _signal(trace, "seconds"):
        if _is_crowded(trace):
            return _OTHER_JOBS
        if _signal(trace, "cpu_limit") - _rate(trace, "cpu_seconds") < _ROOM:
            return "Give the job more CPUs."
        if trace.signals.get("idle_cpu_seconds") is not None:
            has_room = _rate(trace, "idle_cpu_seconds") >= _ROOM
            more = "processes" if trace.loader.get("processes") else "workers"
            return f"Use more {more}: CPUs are idle." if has_room else "Give the job more CPUs."
    return "See whether CPUs are idle. If so, use more workers, and if not, more CPUs."


def _unexplained(trace: Trace) -> Finding:
    if not trace.signals:
        evidence = "A log has only times, which cannot tell slow storage from swap or too few CPUs."
        checks = [
            "While it runs, check for swap with vmstat 1: the columns si and so should stay at "
            "0. A high wa column points to the disk, and an id column near 0 to the CPUs.",
            "Or wrap the loader in fb.watch, which measures all of these.",
        ]
        return Finding("input", [evidence], checks)
    if _is_crowded(trace):
        evidence = "With no CPU to spare, a wait for one looks like any other wait."
        advice = "If it still waits then, look for waits on a network, a lock or a sleep."
        return Finding("input", [evidence, *_cpu_use(trace)], [_OTHER_JOBS, advice])
    if trace.signals.get("running_while_waiting") is None:
        evidence = "What the threads were doing during the waits was not seen."
        advice = "Wrap the loader in fb.watch, and let it run for some seconds."
    else:
        evidence = "While the loop waited, no thread was seen to be busy or blocked on a disk."
        advice = "Look for waits on a network, a lock or a sleep. More workers would overlap them."
    return Finding("input", [evidence, *_cpu_use(trace)], [advice])
