"""Who used the CPUs that a job may run on, and what to do when there are too few."""

from forebay.diagnosis.finding import Finding, duration
from forebay.diagnosis.trace import Trace

# The CPUs that one more worker needs.
_ROOM = 0.75
# Any busy machine delays a thread now and then, so both limits must be passed.
_LEAST_QUEUED_SHARE, _LEAST_QUEUED_SECONDS = 0.25, 0.25
_LEAST_THROTTLED_SHARE, _LEAST_TAKEN_SHARE = 0.2, 0.15

OTHER_JOBS = "Stop the other processes, or give this job CPUs of its own."
_MORE_CPUS = "Give the job more CPUs."
_ONE_AT_A_TIME = (
    "Your dataset or transform is called for one sample at a time, and print(loader) says why. "
    "Pass processes= to the loader, or workers= if that code is thread-safe."
)


def queued_share(trace: Trace) -> float:
    """The share of the time in which the training loop had work but no CPU, if that is notable."""
    share = min(trace.rate("queued_seconds"), 1)
    is_long = trace.signal("queued_seconds") >= _LEAST_QUEUED_SECONDS
    return share if is_long and share >= _LEAST_QUEUED_SHARE else 0.0


def is_throttled(trace: Trace) -> bool:
    return trace.rate("throttled_seconds") >= _LEAST_THROTTLED_SHARE


def _spare(trace: Trace) -> float:
    """The CPUs that the job may use and did not."""
    return trace.signal("cpu_limit") - trace.rate("cpu_seconds")


def _idle(trace: Trace) -> float | None:
    is_known = trace.signal("seconds") and trace.signals.get("idle_cpu_seconds") is not None
    return trace.rate("idle_cpu_seconds") if is_known else None


def _used_elsewhere(trace: Trace) -> float:
    """How many of the job's CPUs went to any other process, including other ranks."""
    idle = _idle(trace)
    return 0.0 if idle is None else max(_spare(trace) - idle, 0)


def _other_ranks(trace: Trace) -> float:
    return max(trace.signal("ranks_sharing_cpus") - 1, 0)


def _used_by_job(trace: Trace) -> float:
    """Ranks do the same work, so each is taken to use as many CPUs as this one."""
    return trace.rate("cpu_seconds") * (1 + _other_ranks(trace))


def _taken(trace: Trace) -> float:
    """How many of the job's CPUs went to other jobs."""
    return max(_used_elsewhere(trace) - _other_ranks(trace) * trace.rate("cpu_seconds"), 0)


def are_full(trace: Trace) -> bool:
    """Whether one more thread would have found no CPU."""
    # A job that has one CPU or less would otherwise count as full when it is mostly idle.
    idle, room = _idle(trace), _ROOM * min(trace.signal("cpu_limit") / 2, 1)
    return idle is not None and min(idle, _spare(trace)) < room


def is_crowded(trace: Trace) -> bool:
    """Whether other processes take the CPUs that this job leaves unused."""
    if (idle := _idle(trace)) is None:
        is_queued = trace.signal("running_while_waiting") > 1.5 * trace.rate("cpu_seconds")
        return is_queued and _spare(trace) >= _ROOM
    # On a large machine, the kernel and a few daemons take a whole CPU without doing harm.
    least = max(_ROOM / 2, _LEAST_TAKEN_SHARE * trace.signal("cpu_limit"))
    return idle < _ROOM and _taken(trace) >= least


def is_crowded_out(trace: Trace) -> bool:
    """Whether other processes got much more of the CPUs than this job did."""
    return is_crowded(trace) and _taken(trace) > 1.5 * _used_by_job(trace)


def usage(trace: Trace) -> list[str]:
    if not trace.signal("seconds"):
        return []
    used, allowed = trace.rate("cpu_seconds"), trace.signal("cpu_limit")
    text = f"This process and its child processes used {used:.1f} of {allowed:g} CPUs."
    if (idle := _idle(trace)) is not None:
        others = "The other ranks and other processes" if _other_ranks(trace) else "Other processes"
        # Under a quota, the machine's idle CPUs can be more than the job may use.
        idle = min(idle, max(_spare(trace), 0))
        text += f" {others} used {_used_elsewhere(trace):.1f}, and {idle:.1f} were idle."
    if throttled := trace.signal("throttled_seconds"):
        text += f" A CPU quota paused the job's threads for a total of {duration(throttled)}."
    return [text]


def shortage(trace: Trace, evidence: list[str], lost: float | None = None) -> Finding:
    """Blame a shortage of CPUs, and name who took them."""
    if is_throttled(trace):
        summary = "A CPU quota keeps pausing the job."
        advice = ["Raise the quota, or run fewer workers and fewer torch threads."]
    elif is_crowded(trace) or _taken(trace) > _used_by_job(trace):
        summary, advice = "Other processes take the CPUs that training needs.", [OTHER_JOBS]
    else:
        summary = "The job's own threads and child processes compete for the CPUs."
        advice = [
            "Give the job more CPUs, or end any child process that it does not need.",
            "If the model runs on the CPU, leave some CPUs to the loader with "
            "torch.set_num_threads.",
        ]
    return Finding("cpu", [*evidence, *usage(trace)], advice, summary, lost)


def queued_loop(trace: Trace) -> Finding | None:
    """A loop that is short of CPUs has slow steps, so its waits for data look small."""
    if not (share := queued_share(trace)):
        return None
    evidence = f"The training loop was ready to run, but had no CPU, {share:.0%} of the time."
    return shortage(trace, [evidence], share)


def how_to_get_more(trace: Trace) -> str:
    if trace.loader.get("calls_in_turn"):
        return _ONE_AT_A_TIME
    if trace.signal("seconds"):
        if is_crowded(trace):
            return OTHER_JOBS
        if _spare(trace) < _ROOM or are_full(trace):
            return _MORE_CPUS
        if _idle(trace) is not None:
            more = "processes" if trace.loader.get("processes") else "workers"
            return f"Use more {more}, because CPUs are idle."
    return "Check whether CPUs are idle. If they are, use more workers. If not, add CPUs."
