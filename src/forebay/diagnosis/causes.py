"""From a trace to a cause, the evidence for it, and what to do.

A cause is named only on a signal that shows it. Stalls at a fixed period show only that the loader
is slower than the model, and so lead to `input` like any other wait that nothing explains.
"""

import dataclasses

from forebay._system.sizes import MIB, format_size
from forebay.diagnosis import cpus
from forebay.diagnosis.finding import Finding, duration
from forebay.diagnosis.trace import OFFLOAD, PHASES, Trace

_LEAST_WAIT, _LEAST_PHASE = 0.1, 0.2
_LEAST_BYTES = 4 * MIB
# Threads, on average, while the loop waits.
_BUSY, _BLOCKED = 0.6, 0.25
_MOST_UNDER_THE_GIL = 1.5
# In a shorter run, one hiccup of the scheduler would decide the verdict.
LEAST_SECONDS = 0.25

_PHASE_FINDINGS = {
    "evaluation": ("Evaluation", "Evaluate less often, on fewer samples, or with a larger batch."),
    "checkpoint": ("Saving checkpoints", "Save less often, or to a faster disk."),
}
_FASTER_STORAGE = 'Move the data to a faster disk, or read a pack with shuffle="blocks".'


def find_cause(trace: Trace) -> Finding:
    """Name the cause that costs the most time."""
    if not trace.batches or trace.wall < LEAST_SECONDS:
        return Finding("none")
    finding, queued = _phase(trace) or _offload(trace) or _waiting(trace), cpus.queued_loop(trace)
    if not (finding and queued):
        return finding or queued or Finding("none")
    is_worse = cpus.queued_share(trace) > (finding.lost or trace.share("wait"))
    first, second = (queued, finding) if is_worse else (finding, queued)
    return dataclasses.replace(
        first,
        evidence=list(dict.fromkeys(first.evidence + second.evidence)),
        advice=list(dict.fromkeys(first.advice + second.advice)),
    )


def _phase(trace: Trace) -> Finding | None:
    phase = max(PHASES, key=trace.share)
    if (share := trace.share(phase)) < max(_LEAST_PHASE, trace.share("wait")):
        return None
    name, advice = _PHASE_FINDINGS[phase]
    evidence = f"{name} took {duration(trace.seconds[phase])} of {duration(trace.wall)}."
    return Finding(phase, [evidence], [advice], lost=share)


def _offload(trace: Trace) -> Finding | None:
    if (share := trace.share(OFFLOAD)) < max(_LEAST_WAIT, trace.share("wait")):
        return None
    evidence = (
        f"Steps waited {duration(trace.seconds[OFFLOAD])} of {duration(trace.wall)} for "
        "offloaded tensors to be written or read."
    )
    advice = "Give the pool a larger budget, more host_memory=, or a faster spill_dir=."
    return Finding("transfer", [evidence], [advice], lost=share)


def _waiting(trace: Trace) -> Finding | None:
    if trace.share("wait") < _LEAST_WAIT:
        return None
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
    text = f"A long wait comes every {period} batches"
    if period == trace.signal("epoch_batches"):
        text += ", at the start of each epoch."
        if not trace.loader:
            finding.advice.insert(0, "Keep the workers between epochs: persistent_workers=True.")
    elif not trace.signals or trace.signal("processes") > period:
        text += (
            f". This pattern is normal when {period} workers each build a batch and cannot keep "
            "up: they finish together, and training then waits for their next batches."
        )
    else:
        text += "."
    finding.evidence.append(text)


def _swap(trace: Trace) -> Finding | None:
    """Unused pages in swap do no harm, so this needs traffic and faults too."""
    swapped, traffic = trace.signal("swapped_bytes"), trace.rate("swap_in_bytes")
    if swapped < _LEAST_BYTES or traffic < MIB / 4 or trace.rate("major_faults") < 10:
        return None
    evidence = (
        f"Up to {format_size(swapped)} of the job's memory was in swap. Pages were read back "
        f"at {format_size(traffic)} per second, with "
        f"{trace.rate('major_faults'):,.0f} major page faults per second."
    )
    advice = "Use less memory: fewer workers, less prefetching, or a smaller memory= budget."
    return Finding("swap", [evidence], [advice])


def _loader_stages(trace: Trace) -> Finding | None:
    loader, wait = trace.loader, trace.seconds["wait"]
    if not loader:
        return None
    if loader["transfer_seconds"] >= wait / 2:
        copies = f"Copies to the device took {duration(loader['transfer_seconds'])} of the waiting."
        return Finding("transfer", [copies], ["Send uint8, and normalize on the device."])
    preparing = loader["decode_seconds"] + loader["transform_seconds"]
    # Without a store, reading is a call into someone else's dataset.
    has_store = "cached_bytes" in loader
    reading = loader["starved_seconds" if has_store else "read_seconds"]
    # Workers that cannot keep up are never all idle, so these ones were waiting for a CPU.
    if preparing + reading < (trace.seconds["step"] + wait) / 2 and _workers_lack_cpus(trace):
        evidence = f"{_stage_times(trace)} They could have kept up, but no CPU was free."
        return cpus.shortage(trace, [evidence])
    if preparing + reading < wait / 2:
        return None
    if not has_store:
        return _preparation(trace) if preparing > reading else None
    return _preparation(trace) if reading < preparing / 3 else _reads(trace, preparing)


def _workers_lack_cpus(trace: Trace) -> bool:
    return bool(trace.loader.get("workers")) and cpus.are_full(trace)


def _reads(trace: Trace, preparing: float) -> Finding:
    loader = trace.loader
    read, starved = loader["cached_bytes"] + loader["uncached_bytes"], loader["starved_seconds"]
    evidence = [
        f"The workers spent {starved / (starved + preparing):.0%} of their time waiting for "
        f"reads, which delivered {format_size(read / trace.wall)} per second."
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


def _stage_times(trace: Trace) -> str:
    return (
        f"In {duration(trace.wall)}, the workers spent a total of "
        f"{duration(trace.loader['decode_seconds'])} decoding and "
        f"{duration(trace.loader['transform_seconds'])} transforming."
    )


def _preparation(trace: Trace) -> Finding:
    loader, advice = trace.loader, []
    if loader["transform_seconds"] > loader["decode_seconds"]:
        advice.append("Make the transforms cheaper, or run the costly ones on the device.")
        advice += _past_the_gil(trace)
    elif loader.get("unpacked_images"):
        advice.append("Pack the images, so that only their crops are decoded.")
    elif loader.get("packed_images"):
        advice.append("Keep the crop first in the transform, or pack with resize=.")
    return _busy_workers(trace, _stage_times(trace), advice)


def _busy_workers(trace: Trace, evidence: str, advice: list[str]) -> Finding:
    """A worker that is queued for a CPU looks as busy as one that has a CPU."""
    if cpus.is_crowded_out(trace):
        finding = cpus.shortage(trace, [evidence])
        return dataclasses.replace(finding, advice=finding.advice + advice)
    return Finding("cpu", [evidence, *cpus.usage(trace)], [cpus.how_to_get_more(trace), *advice])


def _storage(trace: Trace, evidence: list[str] | None = None) -> Finding | None:
    blocked, disk = trace.signal("blocked_while_waiting"), trace.signal("disk_bytes")
    refaults = min(trace.signal("refault_bytes"), disk)
    again = refaults >= max(_LEAST_BYTES, disk / 3)
    # A thread that is queued for a CPU shows as running, so go by the CPU time really used.
    working = min(_running(trace), trace.rate("cpu_seconds") / trace.share("wait"))
    if not evidence and blocked < (_BLOCKED / 3 if again else _BLOCKED) * max(working, 0.5):
        return None
    evidence = evidence or [
        f"While training waited, on average {blocked:.1f} threads were blocked on a disk and "
        f"{_running(trace):.1f} were running. "
        f"The disks delivered {format_size(trace.rate('disk_bytes'))} per second."
    ]
    if not again:
        return Finding("storage", evidence, [_FASTER_STORAGE])
    evidence.append(
        f"Of the {format_size(disk)} read from disk, {format_size(refaults)} had been in RAM and "
        f"was evicted. The memory limit is {format_size(trace.signal('memory_limit'))}."
    )
    fix = "Give the job more memory, or load a pack with fb.Loader and a memory= below the limit."
    return Finding("cache", evidence, [fix])


def _running(trace: Trace) -> float:
    if trace.loader:
        return trace.loader["worker_cpu_seconds"] / trace.wall
    return trace.signal("running_while_waiting") + _loop_at_work(trace)


def _loop_at_work(trace: Trace) -> float:
    """The share of the waiting in which the loop's own thread computed, or was queued to."""
    used = trace.signal("cpu_seconds")
    slowdown = 1 + trace.signal("queued_seconds") / used if used else 1
    return min(trace.signal("own_cpu_while_waiting") * slowdown, 1)


def _cpu(trace: Trace) -> Finding | None:
    # Many workers that start or exit together lift the mean, though they explain little waiting.
    busy = trace.signal("busy_share_of_waiting") + _loop_at_work(trace)
    if trace.loader:
        # CPU time is the better measure, unless other processes left the workers little of it.
        busy = max(_running(trace), busy if cpus.is_crowded_out(trace) else 0)
    # A quota stops threads that would run, so they do not show as running.
    if busy < _BUSY and not cpus.is_throttled(trace):
        return None
    evidence = f"While training waited, on average {_running(trace):.1f} threads were running."
    advice = "Make each sample cheaper to prepare. For JPEGs, pack them and use fb.Loader."
    return _busy_workers(trace, evidence, [advice, *_past_the_gil(trace)])


def _past_the_gil(trace: Trace) -> list[str]:
    """Advise processes if several Python threads keep only one CPU busy, as the GIL would."""
    has_one_cpu = _BUSY <= _running(trace) < _MOST_UNDER_THE_GIL
    if trace.loader.get("python_workers", 0) < 2 or not has_one_cpu:
        return []
    return ["If your transform or dataset holds the GIL, pass processes= to the loader."]


def _unexplained(trace: Trace) -> Finding:
    if not trace.signals:
        evidence = "A log has only times, which cannot tell slow storage from swap or too few CPUs."
        checks = [
            "Run vmstat 1 during training. Values above 0 under si or so mean swapping, a high wa "
            "means a slow disk, and an id near 0 means too few CPUs.",
            "Or wrap the loader in fb.watch, which measures all three.",
        ]
        return Finding("input", [evidence], checks)
    if cpus.is_crowded(trace):
        evidence = "Other processes filled the CPUs, which can hide the cause of a wait."
        advice = "If training still waits, look for a network call, a lock or a sleep."
        return Finding("input", [evidence, *cpus.usage(trace)], [cpus.OTHER_JOBS, advice])
    if trace.signals.get("running_while_waiting") is None:
        evidence = "The states of the threads during the waits were not sampled."
        advice = "Wrap the loader in fb.watch, and let it run for a few seconds."
    else:
        evidence = "While training waited, the threads were mostly neither busy nor reading a disk."
        advice = "Look for a network call, a lock or a sleep. More workers can overlap such waits."
    return Finding("input", [evidence, *cpus.usage(trace)], [advice])
