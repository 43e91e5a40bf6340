"""`fb.Loader`: the handle that the caller holds, which counts epochs and hands batches over."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Self

from forebay._system.options import check_int
from forebay._system.ranks import group_rank
from forebay._system.sizes import Size
from forebay._system.terminal import count, warn
from forebay.diagnosis.recorder import Recorder
from forebay.diagnosis.report import Report
from forebay.errors import UsageError
from forebay.loader.calls import draw_as_dataloader_does
from forebay.loader.description import describe
from forebay.loader.handover import Handover
from forebay.loader.loops import Loops
from forebay.loader.read_planner import ReadPlanner
from forebay.loader.sampling.batching import BatchSampler, check_rank_is_meant
from forebay.loader.sampling.state import make_state, read_state
from forebay.loader.setup import LoaderSetup
from forebay.loader.skipping import Steps, steps_of
from forebay.memory.budget import Budget


class Loader:
    """Batches from a pack, a folder or any map-style dataset, within a memory budget.

        loader = fb.Loader("train.fb", batch_size=256, shuffle=True,
                           transform=[T.RandomResizedCrop(224), T.RandomHorizontalFlip()])
        for x, y in loader: ...    # N×3×224×224 uint8, and N int64 labels

    Each loop runs the next epoch. Its samples and their augmentation depend only on `seed`, the
    epoch and the position in it. A change to the dataset or the transform between loops applies
    from the next loop's first sample. The caller owns each batch.

    Args:
        data: A `Dataset`, a path for `fb.open`, or anything with `len` and integer indexing.
        batch_size: Samples in a batch, for each rank.
        shuffle: `False`, `True`, or "blocks" for large reads from disks that seek slowly.
            "rank_blocks" gives each rank blocks of its own, for many ranks on object storage.
        transform: A list of forebay's transforms and of any callables, or one of them.
        memory: A size or a shared `Budget`, for this process. By default, most of what is free.
        seed: The same on all ranks.
        drop_last: Leave out a short last step.
        workers: Threads that decode, by default this process's share of the CPUs. With 0, all
            happens on the caller's thread. By default, a dataset of your own gets one call at a
            time, and so does a callable that uses a global random generator or keeps state.
            Passing `workers` says that they are safe on threads.
        device: Where to put the tensors. A GPU gets them ahead of time, from pinned memory.
        output: "torch" or "numpy".
        with_index: Yield each sample's index as a last item.
        weights: A weight for each sample, or "balanced" for equal classes. Samples are then drawn
            at random, with replacement.
        epoch_size: Samples in an epoch, over all ranks. By default, the length of the data.
        collate: Makes a batch of a list of transformed samples, in place of stacking them.
        on_error: "raise" at a bad sample, or "skip" it and list it in `skipped`.
        max_errors: How many samples may be skipped. By default 1% of them, and at least 20.
        timeout: Seconds that a sample may spend in one stage: 600 by default, and 0 for no limit.
        uneven: What ranks do with a short last step: "split" it, or "pad" it with repeats.
        rank, world_size: By default from torch.distributed as each loop starts, or else from
            torchrun's variables, or from srun's if MASTER_ADDR is set.
        repeats: Each chosen sample comes this many times in a row, with draws of its own. An epoch
            keeps its length, and the next takes up the samples that it left out.
        processes: Run a dataset that is not forebay's, or your transforms of a pack, in this many
            spawned processes, for code that holds the GIL. With 0, they run on the threads.
        mix: For data from `fb.concat`, each part's share of every batch, in any unit. An epoch
            keeps its length. Each part runs through its samples, and carries on in the next epoch.
            With `max_tokens` or `pack_to`, it is the part's share of each epoch's samples.
        max_tokens: Batch samples of similar length, padded on the right, so that rows × width is at
            most this. It takes the place of `batch_size`.
        pack_to: Fill `batch_size` rows of this many tokens with whole samples.
        overflow: What to do with a sample that is longer than `max_tokens` or `pack_to`: "raise",
            "truncate" it, "split" it into pieces, or "skip" it. "skip" also leaves out empty ones.
        buckets: A list of (height, width). Each image is resized and cropped to the one with the
            nearest aspect ratio, before `transform`, and a batch has images of one bucket.
        pad: Pad images and masks to the batch's largest, rounded up to a multiple of this.
    """

    prefetch_factor = None
    """Accelerate's `skip_first_batches` reads this. A loader reads ahead as its budget allows."""

    def __init__(
        self,
        data: Any,
        batch_size: int = 1,
        *,
        shuffle: bool | str = False,
        transform: Any = None,
        memory: Budget | Size | None = None,
        seed: int = 0,
        drop_last: bool = False,
        workers: int | None = None,
        device: Any = None,
        output: str = "torch",
        with_index: bool = False,
        weights: Any = None,
        epoch_size: int | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        on_error: str = "raise",
        max_errors: int | None = None,
        timeout: float | None = None,
        uneven: str = "split",
        rank: int | None = None,
        world_size: int | None = None,
        repeats: int = 1,
        processes: int = 0,
        mix: Any = None,
        max_tokens: int | None = None,
        pack_to: int | None = None,
        overflow: str = "raise",
        buckets: Sequence[tuple[int, int]] | None = None,
        pad: int | None = None,
    ) -> None:
        self._arguments = {name: value for name, value in locals().items() if name != "self"}
        self._setup = LoaderSetup(self._arguments)
        self._handover = Handover(self._setup, bool(with_index))
        self._budget, self._engine = self._setup.budget, self._setup.engine
        self._measures = self._engine.measures
        self._recorder = Recorder(self._measures)
        self._loops = Loops()
        self._last_len: tuple[int, int] | None = None
        """What `len` returned last, and for how many ranks."""
        self._last_step: tuple[BatchSampler, int] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy in another process resumes at the same position, with its own threads and rank."""
        kept = {
            k: v for k, v in vars(self).items() if k in ("_arguments", "_last_len") or k[0] != "_"
        }
        upcoming, received = self._loops.upcoming, self._loops.received
        split = self._setup.order.split(upcoming[0])
        return kept | {"_progress": (upcoming, received, split, self.skipped)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Loader.__init__(self, **state["_arguments"])
        upcoming, received, split, self._handover.skipped = state.pop("_progress")
        self._loops.go_to(upcoming, received)
        if upcoming[1]:
            self._setup.order.set_split(split, upcoming[0])
        vars(self).update(state)

    @property
    def dataset(self) -> Any:
        """What was given as `data`, and for a path its `Dataset`."""
        return self._setup.dataset

    @property
    def batch_size(self) -> int | None:
        """Samples in this rank's full batch: rows with `pack_to`, and `None` with `max_tokens`."""
        return None if self._setup.rule.max_tokens else self._setup.last_batching.batch_size

    @property
    def sampler(self) -> "_TorchSampler":
        """For code that calls `loader.sampler.set_epoch(epoch)` or `len(loader.sampler)`."""
        return _TorchSampler(self)

    @property
    def batch_sampler(self) -> Steps:
        """For Accelerate's `skip_first_batches`, which takes this and `collate_fn`."""
        return steps_of(self)

    @property
    def collate_fn(self) -> Callable[[list[Any]], Any]:
        """For Accelerate's `skip_first_batches`. It is not the function given as `collate`."""
        return steps_of(self).collate

    @property
    def skipped(self) -> dict[int, str]:
        """The index of each sample that `on_error="skip"` has left out, and why."""
        return dict(self._handover.skipped)

    def __len__(self) -> int:
        """The steps in a whole epoch, which are the same on every rank."""
        steps = len(self._setup.steps())
        self._last_len = steps, self._setup.last_batching.world_size
        return steps

    def __getitems__(self, indices: Sequence[int]) -> NoReturn:
        """What torch's `DataLoader` calls on its dataset for a batch."""
        raise UsageError(
            "An fb.Loader makes its own batches, so it cannot be the dataset of a DataLoader or of "
            "transformers' Trainer.\nLoop over the loader itself, or give it to hf.Trainer, from "
            "`from forebay import hf`, which takes the same arguments as Trainer."
        )

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop run this epoch, from a position that was loaded for it, if any."""
        upcoming = self._loops.upcoming
        is_same = check_int("epoch", epoch, 0, 2**40) == upcoming[0]
        self._loops.go_to(upcoming if is_same else (int(epoch), 0))

    def state_dict(self) -> dict[str, Any]:
        """The epoch, and how many of its positions the ranks have received, as plain JSON."""
        order, (epoch, position) = self._setup.order, self._loops.received
        split = order.split(epoch) if order.splits else None
        return make_state(self._setup.sequence, epoch, position, split)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop give just what the saved loader's loop had left.

        Workers, budget, batch size and the number of ranks may differ from the saved loader's.
        With `buckets`, the batch size must be the same.
        """
        if self._setup.finalizer.alive:
            self._setup.take_up_changes()
        epoch, position, split = read_state(state, self._setup.sequence)
        self._loops.go_to((epoch, position))
        self._engine.stop()
        if split and position:
            self._setup.order.set_split(split, epoch)

    def report(self) -> Report:
        """How long the caller has waited for batches and why, with the time of each stage."""
        return Report(self._recorder.trace("Loader"))

    def __iter__(self) -> Iterator[Any]:
        asked = self._recorder.asking()
        self._prepare_for_loop()
        engine, group, loop = self._engine, group_rank(), self._loops.begin()
        schedule, handover, is_exhausted = engine.schedule, self._handover, False
        steps = schedule.step_groups(loop.epoch, loop.position).steps
        batches = handover.steps_of(loop)
        if self._setup.native is None and self._setup.calls.samples_in_turn and not loop.position:
            draw_as_dataloader_does()
        try:
            for step in range(total := len(steps)):
                if group != (group := group_rank()) or (step and engine.reader is not loop):
                    self._check_can_go_on(schedule, loop.epoch)
                if step and engine.reader is not loop:  # Another loop has used the pipeline.
                    batches = handover.steps_of(loop)
                ready = handover.finish(*next(batches))
                self._last_step = steps, step
                is_last = step + 1 == total
                self._loops.advance(loop, steps.end(step), is_last=is_last)
                if is_last:
                    engine.waiting_at = (loop.epoch + 1, 0)
                if ready:
                    self._recorder.batch(asked, time.perf_counter())
                    yield ready.pop()  # No local may keep the batch from being reused.
                    asked = self._recorder.asking()
            is_exhausted = True
            self._recorder.end_of_epoch(asked, time.perf_counter())
        finally:
            self._loops.end(loop, is_exhausted=is_exhausted)
            if engine.reader is loop and engine.waiting_at is None:
                engine.stop()

    def _check_open(self) -> None:
        if not self._setup.finalizer.alive:
            raise UsageError("This loader is closed.")

    def _prepare_for_loop(self) -> None:
        self._check_open()
        if self._arguments["rank"] is None:
            check_rank_is_meant()
        self._setup.take_up_changes()
        self._setup.check_has_steps(self._setup.batching)
        steps = len(self._setup.steps())
        before, self._last_len, ranks = self._last_len, None, self._setup.batching.world_size
        if before and before[0] != steps and before[1] != ranks:
            warn(
                f"len(loader) was {before[0]:,} and is {steps:,} now, with {count(ranks, 'rank')}. "
                "If a schedule was made from it, make that after the process group."
            )
        self._setup.refresh_processes()

    def _check_can_go_on(self, schedule: ReadPlanner, epoch: int) -> None:
        """Raise if the ranks or the dataset changed since the epoch began with `schedule`."""
        self._check_open()
        was, now = schedule.batching, self._setup.batching
        if was != now:
            raise UsageError(
                f"This process was rank {was.rank} of {was.world_size} when epoch {epoch} began, "
                f"and has since become rank {now.rank} of {now.world_size}, so samples would be "
                "repeated or missed.\nMake or end the process group between loops, or give the "
                "loader rank= and world_size=."
            )
        if schedule.order is not self._setup.order:
            raise UsageError(
                f"The dataset had {count(schedule.order.samples, 'sample')} when epoch {epoch} "
                f"began, and has {self._setup.order.samples:,} now, or has other indices or "
                "weights.\nChange these only between loops."
            )

    def close(self) -> None:
        """Stop the threads and processes, and give the memory back. Batches stay valid."""
        self._setup.finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return describe(self._setup)


class _TorchSampler:
    """The part of torch's sampler interface that training code calls."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def __len__(self) -> int:
        return self._loader._setup.steps(self._loader._loops.upcoming[0]).samples
