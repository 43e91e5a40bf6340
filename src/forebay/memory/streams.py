"""All that forebay asks of a GPU's streams and events. Tests put a stand-in in its place."""

import contextlib
import ctypes
import functools
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from forebay.errors import BudgetError, UsageError

_PORTABLE = _ATTACH_GLOBAL = 1


def find_device(device: Any) -> torch.device:
    """`device` as torch's object, after proving that this machine has it. `None` is the best."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if str(device) == "cuda" and (rank := os.environ.get("LOCAL_RANK", "")).isdigit():
        is_chosen = torch.cuda.is_initialized() and torch.cuda.current_device()
        # A launcher may show each rank just its own GPU.
        if not is_chosen and int(rank) < torch.cuda.device_count():
            device = f"cuda:{rank}"
    try:
        return torch.empty(0, device=torch.device(device)).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise UsageError(f'The device {device!r} is not available: {reason}.\nUse "cpu".') from None


def streams_of(device: torch.device) -> "Streams | None":
    return Streams(device) if device.type == "cuda" else None


class Streams:
    """The caller's current stream computes. Each thread has a side stream for its copies."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._local = threading.local()

    def mark(self) -> Any:
        """An event for all that the caller has queued so far."""
        return torch.cuda.current_stream(self.device).record_event()

    def copy(self, target: Tensor, source: Tensor, after: Any) -> Any:
        """Queue a copy behind the event `after`, and return the event for its end."""
        with self._aside() as side:
            side.wait_event(after)
            target.copy_(source, non_blocking=True)
            (target if target.is_cuda else source).record_stream(side)
            return side.record_event(torch.cuda.Event(blocking=True))

    def upload(self, source: Tensor) -> tuple[Tensor, Any]:
        """A copy in new memory of the side stream's own, so that it waits for nothing."""
        with self._aside() as side:
            tensor = source.to(self.device, non_blocking=True)
            return tensor, side.record_event(torch.cuda.Event(blocking=True))

    @contextlib.contextmanager
    def _aside(self) -> Iterator[Any]:
        """This thread's side stream. A new thread starts on GPU 0, which must not be touched."""
        with torch.cuda.device(self.device):
            if not hasattr(self._local, "stream"):
                self._local.stream = torch.cuda.Stream()
            with torch.cuda.stream(self._local.stream):
                yield self._local.stream

    def use(self, tensor: Tensor, after: Any) -> None:
        """Let the caller's stream use a tensor from `after` on, and keep its memory till then."""
        current = torch.cuda.current_stream(self.device)
        if after is not None:
            current.wait_event(after)
        tensor.record_stream(current)

    def pin(self, pages: mmap.mmap) -> Any:
        """Page-lock just these pages. Returns what undoes that, to be called before they go."""
        address, runtime = np.frombuffer(pages, np.uint8).ctypes.data, torch.cuda.cudart()
        with torch.cuda.device(self.device):
            if status := int(runtime.cudaHostRegister(address, len(pages), _PORTABLE)):
                raise BudgetError(f"CUDA could not pin {len(pages):,} bytes (error {status}).")
        return functools.partial(self._unpin, address)

    def _unpin(self, address: int) -> None:
        if not sys.is_finalizing():
            with torch.cuda.device(self.device):
                torch.cuda.cudart().cudaHostUnregister(address)

    def managed(self, nbytes: int) -> Tensor:
        """Bytes of CUDA's managed memory, which the driver may page to the host."""
        driver, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint64()
        with torch.cuda.device(self.device):
            torch.cuda.current_stream().query()  # Gives this thread its context.
            size = ctypes.c_size_t(max(nbytes, 1))
            if status := driver.cuMemAllocManaged(ctypes.byref(address), size, _ATTACH_GLOBAL):
                raise BudgetError(
                    f"CUDA has no {nbytes:,} bytes of managed memory (error {status})."
                )
        block = _Managed(address.value, nbytes)
        weakref.finalize(block, _free_managed, self.device, driver, address).atexit = False
        return torch.as_tensor(block, device=self.device)


class _Managed:
    def __init__(self, address: int, nbytes: int) -> None:
        layout = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
        self.__cuda_array_interface__ = layout


def _free_managed(device: torch.device, driver: Any, address: Any) -> None:
    torch.cuda.synchronize(device)
    driver.cuMemFree_v2(address)
