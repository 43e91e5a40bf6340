import contextlib
import os
from collections.abc import Iterable, Iterator
from types import TracebackType
from typing import Any, Self

import torch
from torch import Tensor

from forebay._system.local_paths import local_path
from forebay._system.options import choice
from forebay._system.sizes import Size, format_size, parse_size
from forebay.errors import UsageError
from forebay.memory import streams
from forebay.memory.budget import Budget, as_budget
from forebay.memory.core import PoolCore
from forebay.memory.entry import Entry
from forebay.memory.layouts import Layout, storage_bytes
from forebay.memory.policies import POLICIES, Policy
from forebay.memory.stats import Stats
from forebay.memory.tiers import Tiers

_NARROWS = {"None": False, "float64": False, "double": False, "float32": True, "single": True}


class Pool:
    """A store that keeps tensors on the device while in use, and evicts others to RAM or disk.

        with fb.Pool(memory="4GB") as pool:
            handle = pool.put(tensor)
            with handle.read() as t: ...

    A pool is thread-safe, but cannot be used in a forked child process.

    Args:
        memory: The budget for the top tier, which is the memory of `device`.
        device: The default is the device of a `Budget` passed as `memory`, or else "cpu".
        host_memory: The budget for the tier in RAM below the device. By default, a GPU pool uses
            the process's default budget, and a CPU pool spills directly to disk.
        disk: The size limit for the spill file. The default is the free disk space.
        spill_dir: The folder for the spill file. The file has no name, so it is never left behind.
        policy: The eviction policy: "planned", "lru", "mru", "lfu", "min_evict" or "align_memory".
        precision: "float32" stores and returns float64 tensors as float32.
        allocator: "unified" allocates GPU buffers from CUDA's managed memory.
    """

    def __init__(
        self,
        memory: Budget | Size | None = None,
        *,
        device: Any = None,
        host_memory: Budget | Size | None = None,
        disk: Size | None = None,
        spill_dir: str | os.PathLike[str] | None = None,
        policy: str = "planned",
        precision: Any = None,
        allocator: str = "default",
    ) -> None:
        default = memory.device if isinstance(memory, Budget) else "cpu"
        top = streams.find_device(default if device is None else device)
        if top.type not in ("cpu", "cuda"):
            raise UsageError(f'A pool is for "cpu" or "cuda", not {device!r}.')
        self._narrows = _NARROWS[
            choice("precision", str(precision).removeprefix("torch."), _NARROWS)
        ]
        unified = choice("allocator", allocator, ["default", "unified"]) == "unified"
        if unified and top.type != "cuda":
            raise UsageError(
                'allocator="unified" is CUDA\'s managed memory, and needs device="cuda".'
            )
        folder = None if spill_dir is None else local_path(spill_dir, "spill_dir=").absolute()
        if folder and not folder.is_dir():
            raise UsageError(f"spill_dir must be a folder that exists, and {folder} is not.")
        rule, budget = Policy(choice("policy", policy, POLICIES)), as_budget(memory, str(top))
        has_host = host_memory is not None or streams.streams_of(top)
        host = as_budget(host_memory) if has_host else None
        tiers = Tiers(
            top, host, folder, None if disk is None else parse_size("disk", disk), unified
        )
        self._core = PoolCore(budget, tiers, rule)

    @property
    def stats(self) -> Stats:
        """The pool's event counts, bytes and times, and the contents of each tier."""
        self._core.finish_freeing()
        return self._core.tiers.stats

    def put(self, tensor: Tensor) -> "Handle":
        """Add a dense or CSR tensor. Drop your own reference so that it can be evicted."""
        layout, tiers = Layout(tensor, self._narrows), self._core.tiers
        is_adopted = False

        def make() -> Tensor:
            nonlocal is_adopted
            is_adopted = (
                tensor.device == tiers.device
                and not tiers.unified
                and layout.is_as_it_lies(tensor)
                and tensor.data_ptr() not in self._core.addresses
            )
            return storage_bytes(tensor) if is_adopted else tiers.allocate(layout.nbytes)

        def fill(buffer: Tensor) -> None:
            if not is_adopted:
                timing = tiers.stats._timing("convert", layout.nbytes)
                with timing if layout.converts else contextlib.nullcontext():
                    layout.copied(tensor, lambda _: buffer)

        with self._core:
            return Handle(self._core, self._core.add(layout.nbytes, make, fill=fill), layout)

    def plan(self, handles: Iterable["Handle"]) -> None:
        """Declare the order of the coming reads and writes, with one handle per access."""
        order = list(handles)
        if not all(isinstance(handle, Handle) and handle._core is self._core for handle in order):
            raise UsageError("A plan is a list of handles from this pool.")
        with self._core:
            self._core.check()
            self._core.policy.announce([handle._entry for handle in order])
            if order:
                self._core.follow_plan(order[0]._entry)

    def close(self) -> None:
        """Free every tensor, and release the memory and disk space."""
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        if self._core.is_inherited:
            return "<Pool of the parent process>"
        stats = self.stats.to_dict()
        tiers = ", ".join(
            f"{format_size(stats[t]['bytes'])} on {t}" for t in ("device", "host", "disk")
        )
        return f"<Pool with {self._core.budget}: {tiers}>"


class Handle:
    """A handle to one tensor in a pool. Dropping the handle frees the tensor."""

    def __init__(self, core: PoolCore, entry: Entry, layout: Layout) -> None:
        self._core, self._entry, self._layout = core, entry, layout
        core.owners.add(self, [entry])

    @property
    def tier(self) -> str | None:
        """Where the tensor is: "device" (the top tier), "host", "disk", or `None` if freed."""
        entry = self._entry
        if entry.is_freed:
            return None
        return "device" if entry.is_resident else "disk" if entry.shadow is None else "host"

    def read(self) -> contextlib.AbstractContextManager[Tensor]:
        """Load and lock the tensor for a `with` block. Do not modify it or keep it afterwards."""
        return self._locked(writes=False)

    def write(self) -> contextlib.AbstractContextManager[Tensor]:
        """Like `read`, but exclusive, for in-place changes that keep the shape."""
        return self._locked(writes=True)

    @contextlib.contextmanager
    def _locked(self, *, writes: bool) -> Iterator[Tensor]:
        core, entry, layout = self._core, self._entry, self._layout
        buffer = None
        try:
            with core:
                buffer = core.lock(entry, writes=writes)
                core.policy.used(entry)
                core.follow_plan(entry)
                core.tiers.warn_if_full()
            with torch.inference_mode(False):  # Or it would have no version counter.
                tensor = layout.view(buffer)
                # A sparse operation may resize its parts, which lie side by side in the buffer.
                tensor = tensor.clone() if writes and layout.is_sparse else tensor
            version = tensor._version
            try:
                yield tensor
            finally:
                if is_changed := not writes and tensor._version != version:
                    with core:
                        core._changed.wait_for(lambda: not entry.busy)
                        core.tiers.forget(entry)
            if is_changed:
                raise UsageError("The tensor was changed under read(). Use write() for that.")
            if writes:
                layout.take_back(tensor, buffer)
        finally:
            if (
                buffer is not None and not core.is_inherited
            ):  # A child may exit from within the block.
                with core:
                    core.unlock(entry)

    def prefetch(self) -> None:
        """Start loading the tensor into the top tier, if that is possible without waiting."""
        with self._core:
            self._core.prefetch(self._entry)

    def free(self) -> None:
        """Drop the tensor from every tier."""
        with self._core:
            if self._entry.holders:
                raise UsageError("This tensor is locked. Leave that block before freeing it.")
            self._core._changed.wait_for(lambda: not self._entry.busy)
            self._core.free(self._entry)

    def __reduce__(self) -> Any:
        raise TypeError("A handle cannot be copied or pickled. Put a copy of its tensor.")

    def __repr__(self) -> str:
        shape = "×".join(map(str, self._layout.shape))
        return f"<Handle of {shape}, {format_size(self._entry.nbytes)}, on {self.tier}>"
