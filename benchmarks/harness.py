"""What the benchmarks share: data, fresh processes, alternating pairs and the table of results."""

import io
import itertools
import json
import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from PIL import Image

DATA = Path(os.environ.get("FOREBAY_TEST_DATA", "../shared/data"))
WORK = Path(os.environ.get("FOREBAY_BENCH_DIR", "build/benchmarks"))
PAIRS = int(os.environ.get("FOREBAY_BENCH_PAIRS", "3"))

_missed = []


def photo_folder(name: str, copies: int, **jpeg_options: int) -> Path:
    """The photographs, `copies` times over as classes, saved anew if options are given."""
    folder = WORK / name
    if folder.exists():
        return folder
    photos = sorted((DATA / "photos").glob("*.jpg"))
    if not photos:
        sys.exit(f"No JPEGs are in {DATA / 'photos'}. Set FOREBAY_TEST_DATA.")
    aside = folder.with_suffix(".partial")
    for photo in photos:
        data = photo.read_bytes()
        if jpeg_options:
            Image.open(photo).save(buffer := io.BytesIO(), "JPEG", **jpeg_options)
            data = buffer.getvalue()
        for copy in range(copies):
            (aside / f"class{copy:03d}").mkdir(parents=True, exist_ok=True)
            (aside / f"class{copy:03d}" / photo.name).write_bytes(data)
    return aside.rename(folder)


def isolated(function: Callable, *arguments: object, env: dict | None = None):
    """Call a function of the running script in a fresh process. Values travel as JSON."""
    call = json.dumps([function.__name__, arguments], default=str)
    done = subprocess.run(
        [sys.executable, sys.argv[0], "--call", call],
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
    )
    if done.returncode:
        raise ChildProcessError(f"{function.__name__} ended with {done.returncode}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def rate(epoch: Callable[[], Iterable[int]], seconds: float = 3.0) -> float:
    """Samples a second over whole epochs, after one that warms up. `epoch` yields batch sizes."""
    sum(epoch())
    samples, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        samples += sum(epoch())
    return samples / elapsed


def steady_rate(loader: Iterable, samples_in: Callable, seconds: float = 4.0) -> float:
    """`rate` for epochs that are too long to wait for. Two workers' batches come in pairs."""
    batches = map(samples_in, itertools.chain.from_iterable(itertools.repeat(loader)))
    sum(itertools.islice(batches, 6))
    samples, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        samples += sum(itertools.islice(batches, 2))
    return samples / elapsed


def alternate(runs: dict[str, Callable[[], float]], pairs: int = PAIRS) -> dict[str, list[float]]:
    """Each run's figure in each round. Every other round goes in reverse."""
    figures = {name: [] for name in runs}
    for turn in range(pairs):
        for name in list(runs)[:: -1 if turn % 2 else 1]:
            figures[name].append(runs[name]())
    return figures


def report(name: str, value: float, *, least=None, most=None, detail: str = "") -> None:
    target = "" if least is None else f"target >= {least:g}"
    target += "" if most is None else f"target <= {most:g}"
    missed = (least is not None and value < least) or (most is not None and value > most)
    _missed.extend([name] * missed)
    print(f"{name:<62} {value:>9.4g}  {target:<16}{'MISSED  ' * missed}{detail}", flush=True)


def report_ratio(name: str, ours: list[float], theirs: list[float], **target: float) -> float:
    """The median of the rounds' ratios."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    detail = (
        f"{statistics.median(ours):,.4g} against {statistics.median(theirs):,.4g}; "
        f"rounds {min(ratios):.2f} to {max(ratios):.2f}"
    )
    report(name, statistics.median(ratios), detail=detail, **target)
    return statistics.median(ratios)


def part(function: Callable[[str], None], name: str) -> Callable[[], None]:
    """A part for `main` that is called `name`, and passes that name to `function`."""

    def run() -> None:
        function(name)

    run.__name__ = name
    return run


def main(*parts: Callable[[], None]) -> None:
    """Run the parts that the command line names, or all. Exits 1 if a target is missed."""
    if sys.argv[1:2] == ["--call"]:
        name, arguments = json.loads(sys.argv[2])
        print(json.dumps(getattr(sys.modules["__main__"], name)(*arguments)))
        return
    WORK.mkdir(parents=True, exist_ok=True)
    print(f"{platform.platform()}, {os.cpu_count()} CPUs, Python {platform.python_version()}")
    for part in parts:
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
    sys.exit(bool(_missed))
