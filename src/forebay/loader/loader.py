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
    """Load batches from a pack, a folder or any map-style dataset, within a memory budget.

        loader = fb.Loader("train.fb", batch_size=256, shuffle=True,
                           transform=[T.RandomResizedCrop(224), T.RandomHorizontalFlip()])
        for x, y in loader: ...    # N×3×224×224 uint8, and N int64 labels

    Each `for` loop runs the next epoch. The order and augmentation of samples depend only on
    `seed`, the epoch and the position in the epoch. If you change the dataset or the transform
    between loops, the change applies to all of the next loop. You may keep or modify any batch.

    Args:
        data: A `Dataset`, a path for `fb.open`, or any object with `len` and integer indexing.
        batch_size: The number of samples in each rank's batch.
        shuffle: `False`, `True`, or "blocks", which makes large reads for disks that seek slowly.
            "rank_blocks" gives each rank its own blocks, for many ranks on object storage.
        transform: A forebay transform or any callable, or a list of them.
        memory: A size or a shared `Budget`, per process. The default is most of the free memory.
        seed: The seed for order and augmentation. Use the same seed on all ranks.
        drop_last: Drop the last batch if too few samples remain to fill it on every rank.
        workers: The number of decoding threads. The default is this process's share of the CPUs,
            and 0 runs everything on the calling thread. Passing `workers` declares your code
            thread-safe. Otherwise your own dataset gets one call at a time, as does any callable
            that keeps state or uses a global random generator.
        device: The device for the batches. They are copied to a GPU early, from pinned memory.
        output: "torch" for tensors, or "numpy" for arrays.
        with_index: Add the samples' indices to each batch, as its last item.
        weights: A sampling weight for each sample, or "balanced" to draw all classes equally often.
            Samples are then drawn with replacement.
        epoch_size: The number of samples per epoch, over all ranks. The default is `len(data)`.
        collate: A function that makes a batch from a list of transformed samples.
        on_error: "raise" an error at a bad sample, or "skip" it and list it in `skipped`.
        max_errors: The most samples to skip. The default is 1%, and at least 20.
        timeout: The seconds that a sample may spend in one stage: 600 by default, 0 for no limit.
        uneven: "split" an incomplete last batch among the ranks, or "pad" it with repeated samples.
        rank, world_size: By default these come from torch.distributed at the start of each loop,
            then from torchrun's variables, then from srun's if MASTER_ADDR is set.
        repeats: Yield each sample this many times in a row, augmented differently each time. The
            epoch keeps its length, and the next epoch continues with the samples that were left.
        processes: Run your own dataset, or your own transforms of a pack, in this many spawned
            processes. Use this for code that holds the GIL. With 0, that code runs on the threads.
        mix: For `fb.concat` data, each dataset's relative share of every batch, or of every epoch
            with `max_tokens` or `pack_to`. The epoch keeps its length, and each dataset continues
            in the next epoch from where it stopped.
        max_tokens: Instead of `batch_size`, batch samples of similar length, padded on the right,
            so that rows × width is at most this number.
        pack_to: Concatenate complete samples into `batch_size` rows of this many tokens.
        overflow: For a sample longer than `max_tokens` or `pack_to`: "raise" an error, "truncate"
            it, "split" it into pieces, or "skip" it. "skip" also drops empty samples.
        buckets: A list of (height, width). Before `transform`, each image is resized and cropped to
            the bucket with the nearest aspect ratio. Each batch comes from one bucket.
        pad: Pad images and masks to the batch's largest size, rounded up to a multiple of this.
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
        """The `data` argument, or the opened `Dataset` if `data` was a path."""
        return self._setup.dataset

    @property
    def batch_size(self) -> int | None:
        """The samples in this rank's full batch, rows with `pack_to`, `None` with `max_tokens`."""
        return None if self._setup.rule.max_tokens else self._setup.last_batching.batch_size

    @property
    def sampler(self) -> "_TorchSampler":
        """Supports `loader.sampler.set_epoch(epoch)` and `len(loader.sampler)`."""
        return _TorchSampler(self)

    @property
    def batch_sampler(self) -> Steps:
        """Supports Accelerate's `skip_first_batches`."""
        return steps_of(self)

    @property
    def collate_fn(self) -> Callable[[list[Any]], Any]:
        """Supports Accelerate's `skip_first_batches`. This is not the `collate` argument."""
        return steps_of(self).collate

    @property
    def skipped(self) -> dict[int, str]:
        """The index of each sample that `on_error="skip"` has skipped, with the reason."""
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
        """Set the next loop's epoch. A state loaded for that epoch keeps its position."""
        upcoming = self._loops.upcoming
        is_same = check_int("epoch", epoch, 0, 2**40) == upcoming[0]
        self._loops.go_to(upcoming if is_same else (int(epoch), 0))

    def state_dict(self) -> dict[str, Any]:
        """Return the epoch and the position reached in it by all ranks, as plain JSON values."""
        order, (epoch, position) = self._setup.order, self._loops.received
        split = order.split(epoch) if order.splits else None
        return make_state(self._setup.sequence, epoch, position, split)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a saved state: the next loop yields the rest of the saved epoch.

        The workers, budget and number of ranks may differ from the saved loader's. So may the batch
        size, except with `buckets`.
        """
        if self._setup.finalizer.alive:
            self._setup.take_up_changes()
        epoch, position, split = read_state(state, self._setup.sequence)
        self._loops.go_to((epoch, position))
        self._engine.stop()
        if split and position:
            self._setup.order.set_split(split, epoch)

    def report(self) -> Report:
        """Return a `Report` of how long the loop waited and why, with each stage's time."""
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
        """Stop the threads and processes, and release the memory. Batches stay valid."""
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
