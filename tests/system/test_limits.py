import os

import pytest
from making import write_files

from forebay._system import cgroups, limits

MB = 10**6

VERSION_2 = {
    "proc/self/cgroup": "0::/jobs/mine\n",
    "proc/self/mountinfo": "30 24 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n",
    "sys/fs/cgroup/jobs/mine/memory.max": "max\n",
    "sys/fs/cgroup/jobs/mine/cpu.max": "max 100000\n",
    "sys/fs/cgroup/jobs/memory.max": f"{500 * MB}\n",
    "sys/fs/cgroup/jobs/memory.current": f"{400 * MB}\n",
    "sys/fs/cgroup/jobs/memory.stat": f"anon 1\nactive_file {100 * MB}\ninactive_file {200 * MB}\n",
    "sys/fs/cgroup/jobs/cpu.max": "50000 100000\n",
}
# In a container, the group's own folder is the root of each mount.
VERSION_1 = {
    "proc/self/cgroup": "5:memory:/docker/1f\n3:cpu,cpuacct:/docker/1f\n0::/\n",
    "proc/self/mountinfo": (
        "40 30 0:31 /docker/1f /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
        "41 30 0:32 /docker/1f /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
    ),
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{400 * MB}\n",
    "sys/fs/cgroup/memory/memory.stat": (
        f"hierarchical_memory_limit {500 * MB}\ntotal_inactive_file {300 * MB}\n"
    ),
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2], ids=["v1", "v2"])
def test_limits_come_from_the_control_group_and_its_ancestors(files, tmp_path, monkeypatch):
    write_files(tmp_path, {name: text.encode() for name, text in files.items()})
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    assert limits.memory_limit() == 500 * MB
    assert limits.available_memory() == 400 * MB
    assert limits.cpu_limit() == 0.5
    assert limits.cpu_share() == 1


def test_without_control_groups_the_machine_is_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    assert limits.memory_limit() == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
