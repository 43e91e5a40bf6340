"""Every use of CUDA streams and events in forebay. Tests replace it with a stand-in."""

import contextlib
import ctypes
import functools
import mmap
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from forebay._system.ranks import local_rank
from forebay.errors import BudgetError, UsageError

_PORTABLE = _ATTACH_GLOBAL = _CAPTURE_MODE_THREAD_LOCAL = 1
# ROCm builds of torch call their GPUs "cuda" too. These functions take the same arguments there.
_HIP_NAMES = {
    "cuThreadExchangeStreamCaptureMode": "hipThreadExchangeStreamCaptureMode",
    "cuMemHostRegister_v2": "hipHostRegister",
    "cuMemHostUnregister": "hipHostUnregister",
    "cuMemAllocManaged": "hipMallocManaged",
    "cuMemFree_v2": "hipFree",
}


def find_device(device: Any) -> torch.device:
    """Return `device` as a `torch.device`, checking that it exists. `None` picks the best one.

    Under torchrun or srun, "cuda" is the process's own GPU, unless the program has set another.
    """
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if str(device) == "cuda" and (rank := local_rank()) is not None:
        is_chosen = torch.cuda.is_initialized() and torch.cuda.current_device()
        # A launcher may show each process just its own GPU, or start more than there are GPUs.
        if not is_chosen and (count := torch.cuda.device_count()):
            device = f"cuda:{rank % count}"
    try:
        return torch.empty(0, device=torch.device(device)).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise UsageError(f'The device {device!r} is not available: {reason}.\nUse "cpu".') from None


def streams_of(device: torch.device) -> "Streams | None":
    return Streams(device) if device.type == "cuda" else None


@functools.cache
def _driver() -> Any:
    """Load the CUDA driver. Unlike the runtime's, its errors never surface in a later kernel."""
    try:
        return _hip_as_driver() if torch.version.hip else ctypes.CDLL("libcuda.so.1")
    except (AttributeError, OSError) as error:
        raise UsageError(
            f"forebay could not load the GPU's driver, which it pins memory with: {error}.\n"
            'Add the driver\'s folder to LD_LIBRARY_PATH, or use device="cpu".'
        ) from None


def _hip_as_driver() -> Any:
    """Return ROCm's functions under the names of CUDA's driver."""
    # A wheel of torch brings its own HIP runtime, and the library's name may load the system's.
    # A search that starts at torch's extension finds the one that torch uses.
    runtime = ctypes.CDLL(torch._C.__file__)

    def clear_error(status: int, *_: Any) -> int:
        if status:  # torch would otherwise raise it after the thread's next kernel.
            runtime.hipGetLastError()
        return status

    functions = {name: getattr(runtime, hip_name) for name, hip_name in _HIP_NAMES.items()}
    for function in functions.values():
        function.errcheck = clear_error
    return types.SimpleNamespace(**functions)


@functools.cache
def _side(device: torch.device, purpose: str) -> Any:
    """Return a side stream. The process shares it, as torch caches freed memory for each stream."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _beside_captures() -> Iterator[None]:
    """Keep this thread's waits and allocations from spoiling another thread's graph capture."""
    mode = ctypes.c_int(_CAPTURE_MODE_THREAD_LOCAL)
    _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    try:
        yield
    finally:
        _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


class _End:
    """An event at the end of everything that a stream has queued so far."""

    def __init__(self, stream: Any) -> None:
        self._event = stream.record_event(torch.cuda.Event(blocking=True))

    def synchronize(self) -> None:
        with _beside_captures():
            self._event.synchronize()


class Streams:
    """One GPU's side streams. The caller's current stream does the computing.

    Uploads, copies in and copies out have a stream each, so that they do not block each other.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def mark(self) -> Any:
        """An event for all that the caller has queued so far."""
        # A thread that waits for a blocking event sleeps, and does not spin.
        return torch.cuda.current_stream(self.device).record_event(torch.cuda.Event(blocking=True))

    def wait(self, event: Any) -> None:
        """Block this thread until the GPU has reached an event from `mark`."""
        with torch.cuda.device(self.device), _beside_captures():
            event.synchronize()

    def copy(self, target: Tensor, source: Tensor, after: Any) -> Any:
        """Queue a copy behind the event `after`, and return what waits for its end."""
        with self._aside("in" if target.is_cuda else "out") as side:
            side.wait_event(after)
            target.copy_(source, non_blocking=True)
            (target if target.is_cuda else source).record_stream(side)
            return _End(side)

    def upload(self, source: Tensor) -> tuple[Tensor, Any]:
        """A copy in new memory of the side stream's own, so that it waits for nothing."""
        with self._aside("upload") as side:
            return source.to(self.device, non_blocking=True), _End(side)

    @contextlib.contextmanager
    def _aside(self, purpose: str) -> Iterator[Any]:
        """Select the device and a side stream. A new thread would otherwise touch GPU 0."""
        with torch.cuda.device(self.device), _beside_captures():
            side = _side(self.device, purpose)
            with torch.cuda.stream(side):
                yield side

    def _call(self, name: str, *arguments: Any) -> int:
        """One of the driver's functions. Returns its error, or 0."""
        with self._aside("upload") as side:
            side.query()  # Gives this thread its context.
            return int(getattr(_driver(), name)(*arguments))

    def use(self, tensor: Tensor, after: Any) -> None:
        """Let the caller's stream use a tensor from `after` on, and keep its memory till then."""
        current = torch.cuda.current_stream(self.device)
        if after is not None:
            current.wait_event(after)
        tensor.record_stream(current)

    def pin(self, pages: mmap.mmap) -> Any:
        """Page-lock just these pages. Returns what undoes that, to be called before they go."""
        address = ctypes.c_void_p(np.frombuffer(pages, np.uint8).ctypes.data)
        size = ctypes.c_size_t(len(pages))
        if status := self._call("cuMemHostRegister_v2", address, size, _PORTABLE):
            raise BudgetError(f"CUDA could not pin {len(pages):,} bytes (error {status}).")
        return functools.partial(self._unpin, address)

    def _unpin(self, address: ctypes.c_void_p) -> None:
        if not sys.is_finalizing():
            self._call("cuMemHostUnregister", address)

    def managed(self, nbytes: int) -> Tensor:
        """Bytes of CUDA's managed memory, which the driver may page to the host."""
        address, size = ctypes.c_uint64(), ctypes.c_size_t(max(nbytes, 1))
        if status := self._call("cuMemAllocManaged", ctypes.byref(address), size, _ATTACH_GLOBAL):
            raise BudgetError(f"CUDA has no {nbytes:,} bytes of managed memory (error {status}).")
        block = _Managed(address.value, nbytes)
        weakref.finalize(block, self._free_managed, address).atexit = False
        return torch.as_tensor(block, device=self.device)

    def _free_managed(self, address: ctypes.c_uint64) -> None:
        torch.cuda.synchronize(self.device)
        self._call("cuMemFree_v2", address)


class _Managed:
    """Exposes CUDA managed memory to torch."""

    def __init__(self, address: int, nbytes: int) -> None:
        layout = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
        self.__cuda_array_interface__ = layout
