"""What a GPU's solver exchanges with the host: arrays in both directions, and times."""

import time
from typing import Any

import numpy as np
import torch
from torch import Tensor

from forebay._system.arrays import Array
from forebay._system.sizes import MIB

# torch keeps the pinned memory that it has once handed out, so a large tile goes without.
_MOST_PINNED_BYTES = 16 * MIB


class Transfers:
    """Copies arrays to and from a device, and counts their bytes. Only `down` waits for it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._is_cuda = device, device.type == "cuda"
        self.sent = self.received = 0

    def up(self, array: Array) -> Tensor:
        self.sent += array.nbytes
        dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
        pins = self._is_cuda and array.nbytes <= _MOST_PINNED_BYTES
        staged = torch.empty(array.shape, dtype=dtype, pin_memory=pins)
        staged.numpy()[...] = array
        return staged.to(self._device, non_blocking=True)

    def down(self, *tensors: Tensor) -> list[Array]:
        """Fetch the tensors in one copy, as flat float64, which holds any row number exactly."""
        joined = torch.cat([tensor.reshape(-1).double() for tensor in tensors])
        self.received += joined.nbytes
        return np.split(joined.cpu().numpy(), np.cumsum([t.numel() for t in tensors[:-1]], 0, int))

    def now(self) -> Any:
        """The moment at which the device finishes what is queued so far."""
        if not self._is_cuda:
            return time.perf_counter()
        stream = torch.cuda.current_stream(self._device)
        return stream.record_event(torch.cuda.Event(enable_timing=True))

    def seconds(self, start: Any, end: Any) -> float:
        """The time between two moments. A call of `down` must have followed both."""
        return float(start.elapsed_time(end) / 1000 if self._is_cuda else end - start)
