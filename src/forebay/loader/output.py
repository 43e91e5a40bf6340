"""What `output=` and `device=` do to a finished batch.

For a GPU, the thread that finishes a batch copies it from pinned memory on a side stream, and waits
for that copy's event before it lets the memory go. So batches are on the device before they are
asked for. Pixels cross as uint8, and are normalised there when they are handed over.
"""

import contextlib
from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay._system.options import choice
from forebay.errors import UsageError
from forebay.loader.containers import each_array

_ONLY_ARRAYS = {np.ndarray}


class Output:
    """Converts batches to the requested array type, and moves them to the device."""

    def __init__(self, output: str, device: Any, with_index: bool) -> None:
        self._with_index = with_index
        self.is_torch = choice("output", output, ["torch", "numpy"]) == "torch"
        self.transfers = device is not None and str(device) != "cpu"
        self.streams: Any = None
        self._scaling: Any = None
        if not self.is_torch:
            if self.transfers:
                raise UsageError('device= needs output="torch": numpy arrays stay in RAM.')
            return
        import torch

        from forebay.memory import streams

        self._torch, self._device = torch, None if device is None else streams.find_device(device)
        self.streams = self._device and streams.streams_of(self._device)

    def on_host(self, batch: Any) -> Any:
        """Convert to the requested array type, without moving anything to the device."""
        if self.is_torch:  # Most batches are just arrays of numbers.
            with contextlib.suppress(TypeError):
                if type(batch) is tuple and set(map(type, batch)) == _ONLY_ARRAYS:
                    return tuple(map(self._torch.from_numpy, batch))
                if type(batch) is dict and set(map(type, batch.values())) == _ONLY_ARRAYS:
                    return {name: self._torch.from_numpy(array) for name, array in batch.items()}
        return each_array(batch, self._as_tensor if self.is_torch else lambda array: array)

    def _as_tensor(self, array: Any) -> Any:
        return self._torch.from_numpy(array) if isinstance(array, np.ndarray) else array

    def normalise_on_device(self, scaling: Array) -> None:
        """Normalise each batch's first item on the device, by these means and deviations."""
        mean, deviation = self._torch.as_tensor(scaling[:, :, None, None], device=self._device)
        self._scaling = self._torch.full_like(mean, 255), mean, deviation

    def send(self, batch: Any, indices: Array) -> tuple[Any, Any]:
        """Upload a batch to the GPU, if any. This runs on the thread that finished the batch."""
        if not self.streams:
            return batch, indices
        events = []

        def upload(array: Any) -> Any:
            tensor, event = self.streams.upload(self._torch.as_tensor(array))
            events.append(event)
            return tensor

        sent = each_array(batch, upload), upload(indices) if self._with_index else indices
        for event in events[-1:]:
            event.synchronize()
        return sent

    def hand_over(self, batch: Any) -> Any:
        """Make a batch ready for use. This runs on the caller's thread and stream."""
        if not (self.transfers or self.streams):
            return self.on_host(batch)
        batch = each_array(batch, self._on_device, self._device)
        if self._scaling is None:
            return batch
        peak, mean, deviation = self._scaling
        return (batch[0] / peak).sub_(mean).div_(deviation), *batch[1:]

    def _on_device(self, array: Any) -> Any:
        tensor = self._torch.as_tensor(array, device=self._device)
        if self.streams:
            self.streams.use(tensor, None)
        return tensor
