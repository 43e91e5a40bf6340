"""The part of a pool's budget that is left free for the running operator."""

import math
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from forebay._system.sizes import KIB, MIB, format_size
from forebay.errors import BudgetError
from forebay.memory.core import PoolCore
from forebay.memory.unbacked import StoredInBlocks

_LEAST_COUNTED_BYTES = 64 * KIB
# The allocator alone makes a process vary by megabytes, so small needs are neither met nor refused.
_LEAST_SHARE_BYTES, _LEAST_REFUSED_BYTES = MIB, 8 * MIB


class OperatorShare:
    """Learns how much memory a step takes outside the pool, and tells the pool to leave it free.

    It follows the tensors that a forward pass makes until they die or enter the pool. Backward
    runs unobserved. There, an operator is taken to need its tensors once more, for their gradients.
    """

    def __init__(self, core: PoolCore) -> None:
        self._core = core
        self._live: dict[int, tuple[weakref.ref[UntypedStorage], int]] = {}
        """The storages of the activations outside the pool and their sizes, by address."""
        self._needed = self._needed_before = 0
        self._largest: tuple[int, str] = 0, ""
        self.may_refuse = True
        """False once the caller's code has had a large tensor made whole, which is allowed."""
        self.is_after_backward = False
        """Tensors made then, such as an optimizer's state, are not activations."""

    def begin(self) -> None:
        """Start a forward pass. The share is the larger of this pass's and the last one's."""
        self._needed_before, self._needed, self._largest = self._needed, 0, (0, "")
        self._live, self.may_refuse, self.is_after_backward = {}, True, False

    def live_bytes(self) -> int:
        pooled = self._core.addresses
        self._live = {
            address: known
            for address, known in list(self._live.items())
            if known[0]() is not None and address not in pooled
        }
        return sum(nbytes for _, nbytes in self._live.values())

    def note(self, name: str, arguments: Iterable[Any], result: Tensor) -> None:
        """Count an operator's result. This takes no lock, since the caller may hold the pool's."""
        if not self._is_counted(result) or (self.is_after_backward and not result.requires_grad):
            return
        storage, inputs, gradient = result.untyped_storage(), {}, 0
        for value in arguments:
            if isinstance(value, StoredInBlocks):
                if value.requires_grad and result.requires_grad:
                    gradient = max(gradient, value.nbytes)
            elif isinstance(value, Tensor) and self._is_counted(value, least_bytes=0):
                inputs[value.untyped_storage().data_ptr()] = value.nbytes
        if (address := storage.data_ptr()) in inputs:
            return
        self.is_after_backward = False
        self._live[address] = weakref.ref(storage), storage.nbytes()
        live = self.live_bytes()
        nbytes = storage.nbytes() + sum(n for known, n in inputs.items() if known in self._live)
        if result.requires_grad:
            self._largest = max(self._largest, (nbytes, name))
            live += max(nbytes, 0 if _has_pooled_gradient(result) else gradient)
        self._need(live)

    def _is_counted(self, tensor: Tensor, least_bytes: int = _LEAST_COUNTED_BYTES) -> bool:
        return (
            type(tensor) in (Tensor, torch.nn.Parameter)
            and tensor.layout == torch.strided
            and not tensor.is_nested
            and tensor.nbytes >= least_bytes
            and tensor.device == self._core.tiers.device
            and torch._C._has_storage(tensor)
            and not torch._C._are_functorch_transforms_active()
        )

    def _need(self, nbytes: int) -> None:
        self._needed = max(self._needed, nbytes)
        needed = max(self._needed, self._needed_before)
        self._core.leave_free(needed if needed > _LEAST_SHARE_BYTES else 0)

    def make_room(self, nbytes: int) -> None:
        """Evict until `nbytes` of tiles fit beside the activations that are outside the pool."""
        self._need(self.live_bytes() + nbytes)
        self._core.make_room_for_operator()

    def end(self) -> None:
        """End a forward pass, and raise if one of its operators could not fit by itself.

        The error waits until now so that the budget that it names is enough for all of them.
        """
        self._core.tiers.stats._note_kept(self.live_bytes())
        (nbytes, name), budget = self._largest, self._core.budget.nbytes
        self._largest = 0, ""
        if self.may_refuse and nbytes > max(budget, _LEAST_REFUSED_BYTES):
            enough = format_size(math.ceil(max(self._needed, 2 * nbytes) * 1.25), upwards=True)
            raise BudgetError(
                f"A memory budget of {format_size(budget)} is too small for {name}, whose inputs "
                f"and result take {format_size(nbytes)} and cannot be cut into tiles. The step "
                f"needs at least {enough}.\nRaise memory= to {enough} or more, or use a smaller "
                "batch. With fb.offload(tile=False), the running operator is outside the budget."
            )


def _has_pooled_gradient(result: Tensor) -> bool:
    """Whether one of forebay's autograd functions made a result, and writes to the pool."""
    made_by = (result if result._base is None else result._base).grad_fn
    return bool(getattr(made_by, "pools_gradients", False))
