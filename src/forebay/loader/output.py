"""What `output=` and `device=` do to a finished batch.

For a GPU, the thread that finishes a batch copies it from pinned memory on a side stream, and waits
for that copy's event before it lets the memory go. So batches are on the device before they are
asked for. Pixels cross as uint8, and become floats there when they are handed over: see `endings`.
"""

import contextlib
from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay._system.options import choice
from forebay._system.sizes import round_up
from forebay.errors import UsageError
from forebay.loader.containers import each_array
from forebay.loader.memory import LoaderMemory

_ONLY_ARRAYS = {np.ndarray}
_ALIGNMENT = 64


class Output:
    """Converts batches to the requested array type, and moves them to the device."""

    def __init__(self, output: str, device: Any, with_index: bool) -> None:
        self._with_index = with_index
        self.is_torch = choice("output", output, ["torch", "numpy"]) == "torch"
        self.transfers = device is not None and str(device) != "cpu"
        self.streams: Any = None
        self.endings: Any = None
        """For a GPU, the module `loader.endings`, which imports torch."""
        if not self.is_torch:
            if self.transfers:
                raise UsageError('device= needs output="torch": numpy arrays stay in RAM.')
            return
        import torch

        from forebay.memory import streams

        self._torch, self._device = torch, None if device is None else streams.find_device(device)
        self.streams = self._device and streams.streams_of(self._device)
        if self.streams:
            from forebay.loader import endings

            self.endings = endings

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

    def finished_on_host(self, batch: Any) -> Any:
        """Run here what a batch has left for the device."""
        return self.endings.finish_on_host(batch) if self.streams else batch

    def send(self, batch: Any, indices: Array, memory: LoaderMemory, fixed: int) -> tuple[Any, Any]:
        """Upload a batch to the GPU, if any. This runs on the thread that finished the batch.

        `fixed` is the bytes of the producer's arrays, which are held meanwhile.
        """
        if not self.streams:
            return batch, indices
        both = batch, indices if self._with_index else None
        arrays: dict[int, Any] = {}  # An array that the batch holds twice crosses once.
        each_array(both, lambda array: arrays.setdefault(id(array), array))
        sources = {key: self._torch.as_tensor(array) for key, array in arrays.items()}
        sources |= self._staged(sources, memory, fixed)
        uploads = {key: self.streams.upload(source) for key, source in sources.items()}
        for _, event in list(uploads.values())[-1:]:
            event.synchronize()

        def uploaded(array: Any) -> Any:
            # A mapping may make a new array each time that it is read. `hand_over` moves that.
            return uploads[id(array)][0] if id(array) in uploads else array

        batch, sent_indices = each_array(both, uploaded)
        return batch, sent_indices if self._with_index else indices

    def _staged(self, tensors: dict[int, Any], memory: LoaderMemory, fixed: int) -> dict[int, Any]:
        """Copy into one pinned block the tensors that lie elsewhere, as those of `collate=` do."""
        torch = self._torch
        loose = {
            key: tensor
            for key, tensor in tensors.items()
            if type(tensor) is torch.Tensor
            and (tensor.is_cpu and tensor.layout is torch.strided and tensor.numel())
            and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested)
            and not memory.is_pinned(tensor.data_ptr())
        }
        sizes = [round_up(tensor.nbytes, _ALIGNMENT) for tensor in loose.values()]
        if (block := memory.take_staging(sum(sizes), fixed)) is None:
            return {}
        staged = {}
        for (key, tensor), part in zip(
            loose.items(), torch.from_numpy(block).split(sizes), strict=True
        ):
            # The axes keep their order in memory, so that channels-last images stay so.
            axes = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
            flat = part.view(tensor.dtype)[: tensor.numel()]
            target = flat.view([tensor.shape[axis] for axis in axes])
            staged[key] = target.permute(np.argsort(axes).tolist()).copy_(tensor)
        return staged

    def hand_over(self, batch: Any) -> Any:
        """Make a batch ready for use. This runs on the caller's thread and stream."""
        if not (self.transfers or self.streams):
            return self.on_host(batch)
        batch = each_array(batch, self._on_device, self._device)
        return self.endings.finish_on_device(batch) if self.streams else batch

    def _on_device(self, array: Any) -> Any:
        tensor = self._torch.as_tensor(array, device=self._device)
        if self.streams:
            self.streams.use(tensor, None)
        return tensor
