"""Threads for one solver, and joblib for problems that are independent of each other."""

import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

# Less work than this does not repay waking a thread.
_LEAST_CYCLES = 500_000


class Threads:
    """Splits a range of work between the calling thread and `count - 1` others."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._pool = ThreadPoolExecutor(count - 1, "forebay-svm") if count > 1 else None

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()

    def run(
        self, function: Callable[..., None], items: int, cycles: float, *arguments: Any
    ) -> None:
        """Call `function(first, last, *arguments)` for ranges that cover `range(items)`."""
        parts = int(min(self.count, items, cycles // _LEAST_CYCLES))
        if parts < 2 or self._pool is None:
            function(0, items, *arguments)
            return
        ends = [items * part // parts for part in range(parts + 1)]
        futures = [
            self._pool.submit(function, *ends[at : at + 2], *arguments) for at in range(1, parts)
        ]
        try:
            function(0, ends[1], *arguments)
        finally:
            for future in futures:
                future.result()


@functools.cache
def _blas() -> Any:
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def one_blas_thread() -> Any:
    """Limit BLAS in a `with` block: its threads compete with ours, and change a sum's order."""
    return _blas().limit(limits=1)


def runs_here() -> bool:
    """Whether jobs stay in this process, as they do unless `joblib.parallel_config` says not."""
    import joblib

    backend, _ = joblib.parallel.get_active_backend(prefer="threads")
    return getattr(backend, "supports_sharedmem", False)


def spread(
    function: Callable[..., Any], jobs: Sequence[tuple[Any, ...]], workers: int
) -> Iterator[Any]:
    """Each job's result, in order: on threads, or on whatever `joblib.parallel_config` names."""
    if len(jobs) <= 1:
        yield from (function(*job) for job in jobs)
        return
    import joblib

    is_local = runs_here()
    calls = (joblib.delayed(function)(*job) for job in jobs)
    if is_local and workers == 1:
        yield from (function(*job) for job in jobs)
    elif is_local:
        yield from joblib.Parallel(workers, prefer="threads", return_as="generator")(calls)
    else:
        yield from joblib.Parallel(joblib.parallel.get_active_backend(prefer="threads")[1] or -1)(
            calls
        )
