"""The control groups of this process, in either version, as folders to read counters from."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

ROOT = Path("/")
"""Where /proc and /sys are found. Tests point it at recorded files."""


def read_text(path: Path) -> str:
    """The file's text, or nothing where this system has no such file."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def read_counters(path: Path) -> dict[str, int]:
    """Parse a file of `name value` lines."""
    rows = (line.split() for line in read_text(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


@dataclass(frozen=True)
class ControlGroup:
    """One control group's folder, and its cgroup version."""

    folder: Path
    version: int

    def numbers(self, name: str) -> list[int]:
        """The numbers in a one-line file. Words such as `max` and -1 mean that there is none."""
        words = read_text(self.folder / name).split()
        return [int(word) for word in words] if all(map(str.isdigit, words)) else []

    def counters(self, name: str) -> dict[str, int]:
        return read_counters(self.folder / name)


def groups(controller: str) -> list[ControlGroup]:
    """This process's group for a controller, then each ancestor that it can see."""
    paths = {}
    for line in read_text(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), PurePosixPath(path)))
    # A controller that is mounted in version 1 is absent from the unified tree.
    version = 1 if controller in paths else 2
    full = paths.get(controller, paths.get(""))
    if full is None:
        return []
    for line in read_text(ROOT / "proc/self/mountinfo").splitlines():
        mount, _, system = (part.split() for part in line.partition(" - "))
        if system[0] != ("cgroup", "cgroup2")[version - 1]:
            continue
        if version == 1 and controller not in system[-1].split(","):
            continue
        # In a container, the mount may start at the container's own group.
        inner = full.relative_to(mount[3]) if full.is_relative_to(mount[3]) else PurePosixPath()
        top = ROOT / mount[4].lstrip("/")
        return [ControlGroup(top / path, version) for path in (inner, *inner.parents)]
    return []
