"""`fb.offload`: the tensors that autograd saves for backward, in a pool.

A storage goes into the pool only once autograd is the last to hold it. Before that, spilling it
would free nothing, and it may still be written to through a view that has a version counter of its
own, as an LSTM's gates are. So weights, inputs and buffers are left alone without being recognised.
Backward visits saves in reverse, so the oldest is spilled first, and the next are fetched ahead.
"""

import contextlib
import itertools
import threading
import weakref
from collections import deque
from types import TracebackType
from typing import Any, Self

import torch
from torch import Tensor

from forebay._system.held_signals import held_signals
from forebay._system.reading import PAGE
from forebay._system.sizes import Size
from forebay.errors import UsageError
from forebay.memory.budget import Budget
from forebay.memory.core import PoolCore
from forebay.memory.entry import Entry
from forebay.memory.layouts import Strided, count_owners, storage_bytes
from forebay.memory.policies import NEVER
from forebay.memory.pool import Pool
from forebay.memory.stats import Stats
from forebay.memory.tiles.catalogue import tiler_of
from forebay.memory.tiles.mode import TilingMode
from forebay.memory.tiles.tensor import TiledTensor, ordinary
from forebay.memory.tiles.tiler import Tiler

# Each save rechecks this many of the newest storages that had other owners, and of the older ones.
_NEWEST, _OLDER = 6, 2
_MOST_AHEAD = 64
# An operation unpacks its saves one by one, and uses them after the last.
_IN_USE = 3


class _Stored:
    """One storage: held as it is, or as an entry of a pool."""

    __slots__ = ("__weakref__", "buffer", "core", "entry", "is_narrowed", "saves")

    def __init__(self, buffer: Tensor, core: PoolCore) -> None:
        self.buffer: Tensor | None = buffer
        self.core, self.is_narrowed = core, False
        self.entry: Entry | None = None
        self.saves: list[tuple[int, torch.dtype]] = []


class _Saved:
    """One save. `alias` shares the tensor's version counter and, unless it is stored, its data."""

    __slots__ = ("__weakref__", "alias", "number", "place", "stored", "version")

    def __init__(self, tensor: Tensor) -> None:
        # Not the tensor itself, which would hold the graph that holds this.
        self.alias, self.version = tensor.detach(), tensor._version
        self.stored: _Stored | None = None
        self.place: Strided | None = None
        self.number = 0


class offload:
    """Keep the activations saved for the backward pass within a budget, and spill the rest.

        with fb.offload(memory="256MB"):
            loss = model(x).mean()
        loss.backward()    # inside the block or after it

    Pass a `Pool`, or the arguments of `Pool`. You can enter the same object again at every step. To
    put weights and optimizer state in the same budget, use `offload_weights`.

    Args:
        tile: Make the budget cover the running operator too. An activation that is too large, such
            as a language model's logits, is then computed in tiles, which changes the order of
            summation. Without tiling, gradients are bit-identical to plain torch's.
    """

    def __init__(
        self, memory: Pool | Budget | Size | None = None, *, tile: bool = True, **options: Any
    ) -> None:
        if isinstance(memory, Pool) and options:
            raise UsageError(f"Give {', '.join(options)} to the Pool, and not to offload too.")
        self._memory, self._options = memory, options
        self._is_fixed = isinstance(memory, Pool | Budget) or "device" in options
        on_gpu = {"device": "cuda"} if options.get("allocator") == "unified" else {}
        self._pool = memory if isinstance(memory, Pool) else Pool(memory, **on_gpu | options)
        self._tiles = tile
        self._blocks: list[contextlib.ExitStack] = []
        self._lock = threading.RLock()
        self._held: dict[int, weakref.ref[_Stored]] = {}
        """The storages that others still hold, by their addresses."""
        self._saves: dict[int, weakref.ref[_Saved]] = {}
        """Not a WeakValueDictionary, whose callbacks would swallow Ctrl-C: see `owners`."""
        self._count = 0
        self._prune_at = _MOST_AHEAD
        self._in_use: deque[tuple[int, weakref.ref[_Stored]]] = deque()

    @property
    def stats(self) -> Stats:
        """The statistics of the pool."""
        return self._pool.stats

    def __enter__(self) -> Self:
        self._pool._core.refuse_child()
        block = contextlib.ExitStack()
        try:
            with held_signals:
                hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)
                block.enter_context(hooks)
                if self._tiles:
                    block.enter_context(tiler_of(self._pool).forward_pass())
                    block.enter_context(TilingMode(self._tiler_for))
            self._blocks.append(block)
            return self
        except BaseException:  # A signal that was held is raised here too.
            block.close()
            raise

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            with held_signals:
                self._blocks[-1].__exit__(kind, error, trace)
        finally:  # The block is still open if Ctrl-C came before signals were held.
            self._blocks.pop().close()
        if error is None and not self._pool._core.is_inherited:
            with held_signals, self._lock:
                self._adopt(list(self._held))
            if self._tiles and not (tiler := tiler_of(self._pool)).open_blocks:
                tiler.share.end()

    def close(self) -> None:
        """Close the pool, unless you passed it in. An unused pool also closes by itself."""
        if self._pool is not self._memory:
            self._pool.close()

    def _follow_device(self, tensor: Tensor) -> None:
        if not self._is_fixed and tensor.is_cuda:
            assert not isinstance(self._memory, Pool)
            self._pool = Pool(self._memory, device=tensor.device, **self._options)
            self._is_fixed = True
            for block in self._blocks if self._tiles else ():  # They began with the other pool.
                block.enter_context(tiler_of(self._pool).forward_pass())

    def _tiler_for(self, tensor: Tensor) -> Tiler:
        self._follow_device(tensor)
        return tiler_of(self._pool)

    def _core_for(self, tensor: Tensor) -> PoolCore | None:
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
        if (
            not is_plain
            or tensor.is_nested
            or tensor.is_quantized
            or tensor.is_conj()
            or tensor.is_neg()
        ):
            return None
        if isinstance(tensor._base, torch.nn.Parameter) or not torch._C._has_storage(tensor):
            return None
        self._follow_device(tensor)
        if tensor.is_cuda and not self._pool._core.tiers.streams:
            raise UsageError(
                f"The activations are on {tensor.device}, and this budget or pool is for the CPU.\n"
                'Give offload a size, or make them with device="cuda".'
            )
        is_worth_it = (
            tensor.device == self._pool._core.tiers.device
            and tensor.untyped_storage().nbytes() >= PAGE
        )
        return self._pool._core if is_worth_it else None

    def _pack(self, tensor: Tensor) -> _Saved:
        self._pool._core.refuse_child()
        with torch._C.DisableTorchFunction():
            # A function that had no rule needs the tensor whole. A checkpoint only passes it on.
            if isinstance(tensor, TiledTensor) and tensor.source.tiler.function_name:
                tensor = ordinary(tensor)
            return self._save(tensor)

    def _save(self, tensor: Tensor) -> _Saved:
        saved = _Saved(tensor)
        with held_signals, self._lock:
            if core := self._core_for(tensor):
                address = tensor.untyped_storage()._cdata
                stored = self._held.pop(address, lambda: None)() or _Stored(
                    storage_bytes(tensor), core
                )
                self._held[address] = weakref.ref(stored)
                self._count = saved.number = self._count + 1
                stored.saves.append((saved.number, tensor.dtype))
                saved.stored = stored
                saved.place = Strided.of(tensor)
                self._remember(saved)
                saved.alias.data = tensor.new_empty(0)
            self._adopt_some()
        return saved

    def _remember(self, saved: _Saved) -> None:
        if len(self._saves) >= self._prune_at:
            self._saves = {number: ref for number, ref in self._saves.items() if ref()}
            self._prune_at = 2 * len(self._saves) + _MOST_AHEAD
        self._saves[saved.number] = weakref.ref(saved)

    def _adopt_some(self) -> None:
        newest = list(itertools.islice(reversed(self._held), _NEWEST))
        older = [a for a in itertools.islice(self._held, _OLDER) if a not in newest]
        self._adopt([*older, *reversed(newest)])
        if len(self._held) > _NEWEST + _OLDER:  # Rotate the older ones. The newest stay last.
            for address in (*older, *reversed(newest)):
                if address in self._held:
                    self._held[address] = self._held.pop(address)

    def _adopt(self, addresses: list[int]) -> None:
        for address in addresses:
            stored = self._held[address]()
            if stored and stored.buffer is not None:
                if count_owners(stored.buffer) > 1:
                    continue
                self._put(stored, stored.buffer)
            del self._held[address]

    def _put(self, stored: _Stored, buffer: Tensor) -> None:
        core = stored.core
        is_double = {dtype for _, dtype in stored.saves} == {torch.float64}
        if narrows := self._pool._narrows and is_double:
            with core.tiers.stats._timing("convert", len(buffer) // 2):
                buffer = storage_bytes(buffer.view(torch.float64).float())
        with core:
            stored.entry = core.add(
                len(buffer), lambda: buffer, kind="activations", saved_at=stored.saves[-1][0]
            )
            core.owners.add(stored, [stored.entry])
        stored.buffer, stored.is_narrowed = None, narrows

    def _unpack(self, saved: _Saved) -> Tensor:
        # Any hook turns autograd's own check off.
        if saved.alias._version != saved.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {list((saved.place or saved.alias).shape)} "
                f"is at version {saved.alias._version}; expected version {saved.version} instead."
            )
        if saved.stored is None or saved.place is None:
            return saved.alias
        saved.stored.core.refuse_child()
        with held_signals, self._lock:
            buffer = saved.stored.buffer
            if buffer is None:
                buffer = self._read(saved.stored)
            if saved.stored.core.can_hold(len(buffer)):
                self._look_ahead(saved.number, saved.stored)
        restored = saved.alias.detach()  # With the version counter that the save has.
        restored.data = saved.place.view(buffer)
        return restored

    def _read(self, stored: _Stored) -> Tensor:
        core, entry = stored.core, stored.entry
        assert entry is not None
        with core:
            core.check(entry)
            if entry.buffer is None and not core.can_hold(entry.nbytes):
                buffer = core.read_outside(entry)
            else:
                buffer = core.lock(entry, writes=False)
                entry.uses, entry.next_use = entry.uses + 1, -NEVER
                core.unlock(entry)
        return storage_bytes(buffer.view(torch.float32).double()) if stored.is_narrowed else buffer

    def _look_ahead(self, number: int, current: _Stored) -> None:
        core = current.core
        self._in_use.append((number, weakref.ref(current)))
        with core:
            while len(self._in_use) > _IN_USE:
                used, reference = self._in_use.popleft()
                if (stored := reference()) and stored.entry:
                    earlier = [-save for save, _ in stored.saves if save < used]
                    core.policy.expect(stored.entry, min(earlier, default=NEVER))
            # Weights that share the pool are fetched ahead too, and need their part of it.
            room = core.prefetch_bytes if core.policy.predicted else core.budget.nbytes
            seen = {current.entry}
            for coming in range(number - 1, max(number - _MOST_AHEAD, 0), -1):
                saved = self._saves.get(coming, lambda: None)()
                stored = saved.stored if saved else None
                if (
                    not (stored and stored.core is core and (entry := stored.entry))
                    or entry in seen
                ):
                    continue
                seen.add(entry)
                if entry.buffer is None:
                    entry.next_use = -coming
                if core.can_hold(entry.nbytes):
                    if room < 0 or not core.fetch_ahead(entry, _is_spare):
                        return
                    room -= entry.nbytes


def _is_spare(entry: Entry) -> bool:
    """Whether backward is done with the entry, or it is a weight that is not needed soon."""
    return entry.next_use >= (0 if entry.kind != "other" else NEVER)
