"""The transforms of one view, cut by the user's functions into runs of forebay's own."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from forebay._keyed import derive, uniform
from forebay._system.arrays import Array
from forebay.errors import UsageError
from forebay.transforms._choices import choose
from forebay.transforms._clips import Clip
from forebay.transforms._decoded import apply_fused
from forebay.transforms._entries import ListItem
from forebay.transforms._floats import ToDtype
from forebay.transforms._functions import Function
from forebay.transforms._fused import Fused
from forebay.transforms._sample import (
    Sample,
)


class Chain:
    """The transforms of one view. `head` is the run before the first function, and may be empty."""

    def __init__(self, entries: Sequence[ListItem], leaves_ending: bool = False) -> None:
        self.entries = entries
        self.clip: ListItem | None = None
        first: list[ListItem] = []
        runs: list[ListItem | list[ListItem]] = [first]
        for entry in entries:
            run = runs[-1]
            if isinstance(entry.step, Clip):
                if self.clip or run is not first or Fused(first).stacks:
                    raise UsageError(
                        "Give one clip, and put it before StackFrames and any callable."
                    )
                self.clip = entry
            elif entry.holds(Function):
                runs.append(entry)
            # A run changes the dtype of masks last, so no padding may follow that within it.
            elif isinstance(run, list) and not (
                getattr(entry.step, "_moves", False)
                and any(isinstance(e.step, ToDtype) for e in run)
            ):
                run.append(entry)
            else:
                runs.append([entry])
        self.head = Fused(first)
        self.tail = [Fused(run) if isinstance(run, list) else run for run in runs[1:]]
        last = [self.head, *self.tail][-1]
        self.last = last if leaves_ending and isinstance(last, Fused) else Fused([])
        """The run whose `ending` is left for a GPU. It is empty if there is no such run."""
        forks = (run for run in runs if isinstance(run, ListItem))
        self._branches = {fork.number: list(map(Chain, fork.lists)) for fork in forks}

    def __str__(self) -> str:
        parts = (self.clip, self.head, *self.tail)
        names = (part.name if isinstance(part, ListItem) else str(part) for part in parts if part)
        return ", ".join(filter(None, names))

    def frames(self, counts: Array, keys: Array) -> Array | None:
        """Return the N×length frame indices for videos with `counts` frames, or `None` for all."""
        if self.clip is None:
            return None
        return self.clip.step._choose(counts, derive(keys, self.clip.number))  # type: ignore[no-any-return]

    def finish(self, sample: Sample, key: Array) -> Sample:
        """Run what follows the head. `key` is an array of the sample's one key."""
        for part in self.tail:
            if isinstance(part, Fused):
                apply_fused(part, sample, key, leaves_ending=part is self.last)
            elif isinstance(part.step, Function):
                part.step.apply(sample, derive(key, part.number))
            else:
                fork_key = derive(key, part.number)
                chain = self._branches[part.number][chosen_branch(part, fork_key)]
                chain.finish(chain.start(sample, fork_key), fork_key)
        return sample

    def start(self, sample: Sample, key: Array) -> Sample:
        """Take the clip from a fully decoded sample, and run the head on it."""
        if self.clip:
            frames = sample.common_frames()
            self.clip.step._check(frames)
            sample.take_frames(cast(Array, self.frames(np.array([frames]), key))[0])
        if self.head.entries:
            apply_fused(self.head, sample, key, leaves_ending=self.head is self.last)
        return sample


def chosen_branch(choice: ListItem, key: Array) -> int:
    return int(choose(uniform(key, 1)[:, 0], choice.step.weights)[0])
