"""Decide which of the user's code may be called from several threads, and ahead of the loop.

Code that is called *in turn* gets one call at a time, in the order of the samples, and only while
the training loop waits for the batch. That is how `DataLoader` calls it by default, so the code can
share a file position or a global generator with its other calls and with the loop.
"""

import sys
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from forebay.data.dataset import Dataset
from forebay.loader.bytecode import module_attribute
from forebay.loader.memory import Scratch
from forebay.loader.shared_state import Sharing, sharing_of
from forebay.transforms._functions import Function
from forebay.transforms._pasted.catalogue import is_folder_dataset
from forebay.transforms._plan import Plan
from forebay.transforms._snapshot import take_snapshot

_REASONS = {
    Sharing.STATE: "keeps state between calls",
    Sharing.DRAWS: "draws from a global random generator",
    Sharing.SEEDS: "seeds a global random generator",
}


@dataclass(frozen=True)
class Calls:
    """Says which of the user's code must be called in turn, and why."""

    samples_in_turn: bool = False
    """Whether the dataset and the transforms are called in turn. Then so is `collate`."""
    collate_in_turn: bool = False
    reason: str = ""
    remedy: str = ""
    is_watched: bool = False
    """Whether code runs on threads that might still turn out to draw from a global generator."""
    decodes_on_threads: bool = False
    """Whether threads decode the files of an `ImageFolder` before each sample's turn."""

    def __str__(self) -> str:
        unit = "sample" if self.samples_in_turn else "batch"
        return f"one {unit} at a time, because {self.reason}; {self.remedy}"


def choose_calls(
    dataset: Any, plan: Plan, collate: Any, *, workers: int | None, processes: int, has_drawn: bool
) -> Calls:
    """Decide what is called in turn. `dataset` is `None` for a forebay `Dataset`. `has_drawn` says
    that the loader has seen a draw from a global generator."""
    if workers == 0:
        return Calls()
    # `workers=` declares the code thread-safe, but seeding a shared generator never is.
    least = Sharing.STATE if workers is None else Sharing.SEEDS
    steps = (entry.step for entry in plan.all_entries() if isinstance(entry.step, Function))
    for_samples = [(str(s), code) for s in steps for code in s.adapter.users_code(s.function)]
    inner = [] if dataset is None else _transforms_if_thread_safe(dataset)
    name = type(dataset).__name__
    if inner is None:
        for_samples.append((name, dataset))
    else:
        for_samples += [(f"the transform of {name}", t) for t in inner]
    is_folder = inner is not None and is_folder_dataset(within_subsets(dataset))
    if processes:
        for_samples = []
    sharings = [(sharing_of(code), name) for name, code in for_samples]
    sharing, culprit = max(sharings, default=(Sharing.NOTHING, ""))
    remedy = "pass processes= to run several at once"
    if sharing < Sharing.SEEDS:
        remedy += ", or workers= if the code is safe on threads"
    if inner is None and for_samples and workers is None and sharing < Sharing.SEEDS:
        return Calls(True, True, f"{name} is not known to be safe on threads", remedy)
    if sharing >= least:
        reason = f"{culprit} {_REASONS[sharing]}"
        return Calls(True, True, reason, remedy, decodes_on_threads=is_folder)
    if has_drawn and workers is None:
        reason = f"a transform or collate {_REASONS[Sharing.DRAWS]}"
    elif (sharing := sharing_of(collate)) >= least:
        reason = f"collate {_REASONS[sharing]}"
    else:
        return Calls(is_watched=bool(for_samples or collate) and not has_drawn)
    if not for_samples:
        remedy = "pass workers= if it is safe on threads"
        if sharing is Sharing.SEEDS:
            remedy = "give it a generator of its own, and pass workers="
    # The samples' code may draw from the generator that collate uses.
    return Calls(bool(for_samples), True, reason, remedy, decodes_on_threads=is_folder)


def draw_as_dataloader_does() -> None:
    """Draw one number from torch's generator, as `DataLoader` does when a loop starts, so that a
    seeded script gets the same samples from either loader."""
    if torch := sys.modules.get("torch"):
        torch.empty((), dtype=torch.int64, device="cpu").random_()


def _is_exactly(value: Any, module: str, *names: str) -> bool:
    """Whether the value has exactly one of these types. A subclass may behave differently."""
    return any(type(value) is module_attribute(sys.modules.get(module), name) for name in names)


def within_subsets(dataset: Any) -> Any:
    """Unwrap any number of torch `Subset`s."""
    while _is_exactly(dataset, "torch.utils.data", "Subset"):
        dataset = dataset.dataset
    return dataset


def _transforms_if_thread_safe(dataset: Any) -> list[Any] | None:
    """The transforms that a dataset applies, if threads can index it at once, or else `None`."""
    if type(dataset) in (list, tuple, range, dict, str, bytes, np.ndarray, np.memmap, Dataset):
        return []
    if _is_exactly(dataset, "torch", "Tensor"):
        return []
    if _is_exactly(dataset, "datasets.arrow_dataset", "Dataset"):
        return None if dataset.format["type"] == "custom" else []
    if is_folder_dataset(dataset):
        transforms = [t for t in (dataset.transform, dataset.target_transform) if t]
        return None if take_snapshot([dataset.loader, transforms]).has_user_code else transforms
    if _is_exactly(dataset, "torch.utils.data", "Subset"):
        parts = [dataset.dataset]
    elif _is_exactly(dataset, "torch.utils.data", "TensorDataset"):
        parts = dataset.tensors
    elif _is_exactly(dataset, "torch.utils.data", "ConcatDataset", "StackDataset"):
        parts = dataset.datasets
    else:
        return None
    combined = []
    for part in parts.values() if isinstance(parts, dict) else parts:
        if (inner := _transforms_if_thread_safe(part)) is None:
            return None
        combined += inner
    return combined


class CallQueue:
    """Lets worker threads call the user's code in turn. The pipeline's lock guards it.

    Work joins in the order of the samples, and gets an event that is set when its turn has come.
    """

    def __init__(self) -> None:
        self._waiting: deque[tuple[int, threading.Event]] = deque()
        self._awaited = -1

    def join(self, batch: int) -> threading.Event:
        self._waiting.append((batch, turn := threading.Event()))
        self._admit()
        return turn

    def leave(self) -> None:
        self._waiting.popleft()
        self._admit()

    def await_batch(self, batch: int) -> None:
        self._awaited = batch
        self._admit()

    def wake_all(self) -> None:
        for _, turn in self._waiting:
            turn.set()

    def _admit(self) -> None:
        if self._waiting and self._waiting[0][0] == self._awaited:
            self._waiting[0][1].set()


class ScratchInTurn(Scratch):
    """A view of a `Scratch` for work that waits for its turn.

    The work waits before it borrows the memory that threads share. If it waited while it held that
    memory, earlier work could never get it.
    """

    def __init__(self, scratch: Scratch, wait_for_turn: Callable[[], None]) -> None:
        vars(self).update(vars(scratch))
        self._wait_for_turn = wait_for_turn

    def reserve(self, nbytes: int) -> None:
        if nbytes > self.kept:
            self._wait_for_turn()
        super().reserve(nbytes)
