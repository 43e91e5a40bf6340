"""A matrix that is described and not stored: its nodes, and the tensors that they read."""

import ctypes
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import xxhash
from torch import Tensor

from forebay.errors import UsageError
from forebay.memory.layouts import Strided
from forebay.memory.tiles.nodes import Apply, Node, Operand, Read
from forebay.memory.tiles.tiler import CannotTile
from forebay.memory.unbacked import StoredInBlocks

# Each tile runs all nodes, so a loop that keeps extending a formula must end in a whole tensor.
_MOST_NODES = 128
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Formula:
    """A matrix of `rows` by `node.columns`."""

    node: Node
    rows: int
    tensors: dict[Operand, Tensor]

    @classmethod
    def combining(cls, node: Node, rows: int, *parts: "Formula", **own: Any) -> "Formula":
        """Return the formula of a node whose children are those of `parts`.

        `own` has pairs of an operand and its tensor, or `None`.
        """
        nodes = list(node.walk())
        if len(nodes) > _MOST_NODES or len({each.period for each in nodes} - {0}) > 1:
            raise CannotTile
        tensors = dict(pair for pair in own.values() if pair)
        for part in parts:
            for operand, tensor in part.tensors.items():
                # One path may have detached an operand whose gradient another needs.
                if tensor.requires_grad or operand not in tensors:
                    tensors[operand] = tensor
        return cls(node, rows, tensors)

    @classmethod
    def reading(cls, tensor: Tensor, shape: Sequence[int], *, whole_row: bool = False) -> "Formula":
        """Return an ordinary tensor, broadcast to `shape`, as a formula."""
        rows, numbers = torch.Size(shape[:-1]).numel(), None
        if tensor.ndim > 1:
            if not tensor.requires_grad:  # An expanded mask would otherwise be copied whole.
                tensor = tensor[tuple(slice(None if step else 1) for step in tensor.stride()[:-1])]
            leading, tensor = tensor.shape[:-1], tensor.flatten(0, -2)
            if len(tensor) not in (1, rows):
                numbers = torch.arange(len(tensor), device=tensor.device).view(leading)
                numbers = numbers.expand(tuple(shape[:-1])).flatten()
        operand = Operand(tensor.shape)
        node = Read(shape[-1], operand, numbers, whole_row, temporaries=0)
        return cls(node, rows, {operand: tensor})

    def apply(self, function: Callable[..., Tensor], *others: "Formula", **how: Any) -> "Formula":
        """Return a function of this formula's tiles and of the others'."""
        children = [each.node for each in (self, *others)]
        node = Apply(self.node.columns, function, children=children, **how)
        return Formula.combining(node, self.rows, self, *others)

    def detached(self) -> "Formula":
        kept = {key: tensor.detach() for key, tensor in self.tensors.items() if not key.is_edge}
        return Formula(self.node, self.rows, kept)

    @property
    def weight_bytes(self) -> int:
        """The bytes of the weights that whole rows need at once."""
        nodes = (each for each in self.node.walk() if not each.period)
        return sum(each.weight_bytes_a_column * each.columns for each in nodes)

    def stamp(self) -> None:
        """Note what the tensors hold, for a formula that is run later."""
        for operand, tensor in self.tensors.items():
            if operand.stamp is None and not operand.is_edge:
                operand.stamp = _version(tensor), _checksum(tensor)

    def check_unchanged(self, *, may_wait: bool) -> None:
        """Raise if a tensor has been written to. On a GPU, to compare checksums is to wait."""
        on_device: list[tuple[Tensor, Tensor]] = []
        for operand, tensor in self.tensors.items():
            if operand.stamp is None:
                continue
            version, checksum = operand.stamp
            if version != _version(tensor):
                raise _changed(tensor)
            if not isinstance(checksum, Tensor):
                if checksum != _checksum(tensor):
                    raise _changed(tensor)
            elif may_wait:
                on_device.append((tensor, checksum != _checksum(tensor)))
        if on_device:
            tensors, differences = zip(*on_device, strict=True)
            for tensor in itertools.compress(tensors, torch.stack(differences).tolist()):
                raise _changed(tensor)


def _changed(tensor: Tensor) -> UsageError:
    return UsageError(
        "This activation was too large for the memory budget, so it is computed from its inputs "
        f"when it is used. One of them, of shape {list(tensor.shape)}, has been changed in place "
        "since, as by an optimizer's step.\nUse the activation before that, or keep its clone(), "
        "or pass tile=False to fb.offload."
    )


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _checksum(tensor: Tensor) -> Any:
    """A write through `.data`, or by a fused optimizer, leaves a tensor's version as it was."""
    if isinstance(tensor, StoredInBlocks):
        return tensor.revision()
    tensor = tensor.detach()
    if not tensor.is_cpu:
        return _device_checksum(tensor)
    if Strided.of(tensor).span != tensor.numel():
        tensor = tensor.contiguous()
    return xxhash.xxh3_64_intdigest((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


def _device_checksum(tensor: Tensor) -> Tensor:
    """Return a checksum that stays on the tensor's device, and that needs no wider copy of it.

    The sum of the values alone misses a step of SGD on a softmax's weights, whose gradient adds up
    to zero. The sum of the bits alone misses an even number of changed signs.
    """
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    tensor, integer = tensor.resolve_neg(), _INTEGERS[tensor.itemsize]
    checksum = tensor.view(integer).sum(dtype=integer).long()
    if tensor.is_floating_point():
        total = tensor.sum(dtype=torch.float64 if tensor.itemsize == 8 else torch.float32)
        checksum = checksum * 3 + total.view(_INTEGERS[total.itemsize])
    return checksum
