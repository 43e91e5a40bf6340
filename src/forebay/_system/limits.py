"""How much memory, how many CPUs and how many open files this process may use.

Inside a container the system-wide figures describe the host, so each is cut to the control groups.
"""

import math
import os
import resource
import sys

import psutil

from forebay._system.cgroups import ControlGroup, groups
from forebay._system.ranks import allotted_cpus
from forebay._system.ranks import local_ranks as local_ranks


def _group_limit(group: ControlGroup) -> float:
    if group.version == 2:
        limits = group.numbers("memory.max") + group.numbers("memory.high")
    else:
        inherited = group.counters("memory.stat").get("hierarchical_memory_limit")
        limits = group.numbers("memory.limit_in_bytes") + ([inherited] if inherited else [])
    return min(limits, default=math.inf)


def _group_use(group: ControlGroup) -> int:
    """What the group holds that the kernel cannot simply drop."""
    name = "memory.current" if group.version == 2 else "memory.usage_in_bytes"
    prefix = "" if group.version == 2 else "total_"
    counters = group.counters("memory.stat")
    cached = sum(counters.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
    return max(sum(group.numbers(name)) - cached, 0)


def memory_limit() -> int:
    """The bytes of RAM that this process could ever hold."""
    return int(min([psutil.virtual_memory().total, *map(_group_limit, groups("memory"))]))


def available_memory() -> int:
    """The bytes that this process could take now, without swapping or being killed."""
    room = [_group_limit(group) - _group_use(group) for group in groups("memory")]
    return max(int(min([psutil.virtual_memory().available, *room])), 0)


def cpu_limit() -> float:
    """The CPUs that this process may keep busy. A quota can make it a fraction."""
    cpus: float = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for group in groups("cpu"):
        names = ["cpu.max"] if group.version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        quota_and_period = [number for name in names for number in group.numbers(name)]
        if len(quota_and_period) == 2:
            cpus = min(cpus, quota_and_period[0] / quota_and_period[1])
    return cpus


def cpu_share() -> int:
    """How many threads this process should keep busy."""
    cpus = math.ceil(cpu_limit())
    # srun may have bound each task to its own CPUs, which must not be divided again.
    return max(min(allotted_cpus() or cpus // local_ranks(), cpus), 1)


def ranks_sharing_cpus() -> int:
    """How many ranks, including this one, run on the CPUs that this process may use."""
    if allotted := allotted_cpus():
        return min(max(math.ceil(cpu_limit()) // allotted, 1), local_ranks())
    return local_ranks()


def open_file_limit() -> int:
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft
