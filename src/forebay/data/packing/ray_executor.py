from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

from forebay.errors import UsageError


class RayExecutor(Executor):
    """Runs tasks on a Ray cluster. Ray runs a task again if its worker dies."""

    def __init__(self, address: str) -> None:
        try:
            import ray
        except ImportError:
            raise UsageError("--ray needs Ray: pip install ray") from None
        try:
            ray.init(address, log_to_driver=False, logging_level="ERROR")
        except (ConnectionError, ValueError) as error:
            raise UsageError(f"Could not reach Ray at {address}: {error}") from None
        self._ray = ray

    def submit(
        self, function: Callable[..., Any], /, *arguments: Any, **options: Any
    ) -> Future[Any]:
        return self._ray.remote(function).remote(*arguments, **options).future()  # type: ignore[no-any-return]

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._ray.shutdown()
