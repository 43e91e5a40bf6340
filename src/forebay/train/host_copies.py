"""Reads a GPU's small tensors on the host without emptying the GPU's queue.

`tensor.item()` waits for all queued work, and the GPU then idles until the host has queued more.
A `Reading` waits only for the work that was queued before it began. A step begins its readings
early, and takes their values once the GPU has later work to do.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from forebay.memory import streams


def is_queued(device: torch.device) -> bool:
    """Whether the device works through a queue, which the host can run ahead of."""
    return streams.streams_of(device) is not None


class Reading:
    """A tensor's present values, on their way to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._values, self._copy = tensor.detach(), None
        if side := streams.streams_of(tensor.device):
            source = self._values.clone()  # Later work may write to the tensor during the copy.
            self._values = torch.empty(source.shape, dtype=source.dtype, pin_memory=source.is_cuda)
            self._copy = side.copy(self._values, source, side.mark())

    def result(self) -> Tensor:
        if self._copy is not None:
            self._copy.synchronize()
            self._copy = None
        return self._values


class _HostCopy(NamedTuple):
    version: int
    values: Tensor | Reading


# A loss gets labels through the user's code, so their copies are found by the tensors' identity.
_copies: Any = WeakIdKeyDictionary()


def _copy_of(tensor: Tensor) -> Tensor | Reading | None:
    copy: _HostCopy | None = _copies.get(tensor) if _copies else None
    return copy.values if copy and copy.version == tensor._version else None


def note_source(tensor: Tensor, source: Tensor) -> None:
    """Note that `tensor` was copied from `source`. If that is on the host, it need not be read."""
    if tensor is not source and source.is_cpu and not tensor.is_inference():
        _copies[tensor] = _HostCopy(tensor._version, source)


def read_ahead(tensor: Tensor) -> None:
    """Begin to read a tensor that `on_host` may be asked for."""
    has_source = isinstance(_copy_of(tensor), Tensor)
    if not has_source and is_queued(tensor.device) and not tensor.is_inference():
        _copies[tensor] = _HostCopy(tensor._version, Reading(tensor))


def on_host(tensor: Tensor) -> Tensor:
    """Return the tensor's values on the host. With no copy of them, this waits for the device."""
    copy = _copy_of(tensor)
    if copy is None:
        return tensor.cpu()
    return copy.result() if isinstance(copy, Reading) else copy


def on_both(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Return `function(tensor)`, and apply the function to the host's copy too, if there is one."""
    result = function(tensor)
    if _copy_of(tensor) is not None:
        note_source(result, function(on_host(tensor)))
    return result
