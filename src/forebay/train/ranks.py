import atexit
import datetime
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import distributed
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from forebay._system.ranks import present_rank
from forebay.errors import ForebayError, UsageError
from forebay.memory.weights.exchange import Exchange
from forebay.memory.weights.storage import Weights
from forebay.memory.weights.tensor import Pooled, empty_like

Value = TypeVar("Value")

# The others wait for the first rank while it packs a table.
_PATIENCE = datetime.timedelta(hours=12)


def _is_up() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _leave() -> None:
    if _is_up():
        distributed.destroy_process_group()


class Ranks:
    """The processes that train together. It joins torchrun's or srun's group, if not yet joined."""

    def __init__(self, device: torch.device) -> None:
        rank, size = present_rank()
        if device.type == "cuda" and device.index is not None and (size > 1 or _is_up()):
            torch.cuda.set_device(device)  # NCCL sends objects through the current one.
        if not _is_up() and size > 1:
            if not (os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")):
                raise UsageError(
                    f"This process was started as rank {rank} of {size}, and does not know where "
                    "to meet the others.\nSet MASTER_ADDR and MASTER_PORT to the first rank's "
                    "host and a free port. For runs that are each on their own, set RANK=0 and "
                    "WORLD_SIZE=1."
                )
            store, _, _ = next(distributed.rendezvous("env://", rank, size, timeout=_PATIENCE))  # type: ignore[attr-defined]
            # torchrun's store outlives a restart, with the addresses of the ranks that died.
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            distributed.init_process_group(
                "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
                timeout=_PATIENCE,
                world_size=size,
                rank=rank,
                store=distributed.PrefixStore(f"forebay/{attempt}", store),  # type: ignore[attr-defined]
            )
            atexit.register(_leave)
        self.rank, self.size = 0, 1
        self._device = torch.device("cpu")
        if _is_up():
            self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
            if "cpu:" not in distributed.get_backend_config():
                self._device = device
        self.writes = self.rank == 0

    def sum(self, *values: float) -> list[float]:
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64, device=self._device)
        distributed.all_reduce(tensor)
        return tensor.tolist()

    def gather(self, value: Value) -> list[Value]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def first(self, function: Callable[[], Value]) -> Value:
        """Run `function` on the rank that writes. All ranks get its result, or its error."""
        if self.size == 1:
            return function()
        outcome: list[Any] = [None]
        if self.writes:
            try:
                outcome = [function()]
            except ForebayError as error:
                outcome = [error]
        distributed.broadcast_object_list(outcome, 0)
        if isinstance(outcome[0], ForebayError):
            raise outcome[0]
        return outcome[0]  # type: ignore[no-any-return]

    def first_state(self, read: Callable[[], Value], weights: Weights | None) -> Value:
        """Like `first`, for nested state whose pooled tensors go from pool to pool in pieces."""
        if self.size == 1 or weights is None:
            return self.first(read)
        leaves: list[Any] = []

        def outline() -> Any:
            leaves.extend(tree_flatten(state := read())[0])
            return tree_map_only(Pooled, lambda each: torch.empty_like(each, device="meta"), state)

        outlined, structure = tree_flatten(self.first(outline))
        places = [at for at, leaf in enumerate(outlined) if getattr(leaf, "is_meta", False)]
        if not self.writes:
            leaves = outlined
            for at in places:
                leaves[at] = empty_like(leaves[at], weights, "state")
        Exchange([leaves[at] for at in places], weights).broadcast()
        return tree_unflatten(leaves, structure)  # type: ignore[no-any-return]
