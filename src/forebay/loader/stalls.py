"""Notice a sample that is stuck, and say where."""

import sys
import time
import traceback

from forebay.errors import StallError
from forebay.loader.recipe import Recipe, Worker


def check_for_stall(workers: list[Worker], recipe: Recipe, timeout: float) -> None:
    for worker in sorted(workers, key=lambda worker: worker.since):
        stage, index, seconds = worker.stage, worker.index, time.monotonic() - worker.since
        if stage is None or seconds < timeout or worker.thread is None:
            continue
        frame = sys._current_frames().get(worker.thread.ident or 0)
        stack = list(traceback.walk_stack(frame)) if frame else []
        if any(frame.f_globals.get("__name__", "").startswith("numba.") for frame, _ in stack):
            worker.since = time.monotonic()  # Compiling a kernel for its first use is no stall.
            continue
        calls = (
            f"{frame.f_code.co_name} at {frame.f_code.co_filename}:{line}" for frame, line in stack
        )
        own = next((call for call in calls if "threading.py:" not in call), "a thread")
        raise StallError(
            f"Sample {index} ({recipe.place(index)}) has been stuck in the {stage} stage for "
            f"{seconds:.1f} s, in {own}.\nIf it is only slow, pass a larger timeout=."
        )
