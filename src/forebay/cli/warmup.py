import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

import forebay
from forebay._system.options import choice
from forebay.cli.printing import say
from forebay.errors import StorageError

_PARTS = "images, dense, video, text, tables and svm"


def warmup(
    parts: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PART]...", help=f"Any of {_PARTS}. By default, all."),
    ] = None,
) -> None:
    """Compile the kernels ahead of time, for example while building a container image."""
    from numba.core.registry import cpu_target

    from forebay._system import kernel_cache
    from forebay.cli.warmup_jobs import JOBS

    chosen = [choice("PART", part, JOBS) for part in dict.fromkeys(parts or JOBS)]
    folders = kernel_cache.folders(Path(forebay.__file__))
    if not (kept := next(filter(kernel_cache.is_writable, folders), None)):
        raise StorageError(
            f"The kernels cannot be kept: {' and '.join(map(str, folders))} cannot be written.\n"
            "Run this as the user who installed forebay, or set NUMBA_CACHE_DIR to a writable "
            "folder, here and wherever forebay runs."
        )
    for part in chosen:
        started = time.perf_counter()
        with tempfile.TemporaryDirectory(prefix="forebay-") as folder:
            JOBS[part](Path(folder))
        say(f"{part}: ready after {time.perf_counter() - started:.0f} s")
    _, cpu, _ = cpu_target.target_context.codegen().magic_tuple()
    say(f"These kernels are for the CPU {cpu}. Any other kind of CPU compiles its own.")
    if kept.name != "__pycache__":
        say(f"They are in {kept.parent}, which must be there when forebay runs.")
