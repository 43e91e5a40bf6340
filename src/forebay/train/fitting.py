import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from forebay._system.local_paths import local_path
from forebay._system.sizes import Size
from forebay._system.terminal import count, tell
from forebay.data.stores.rows import table_of
from forebay.data.tables.expander import Expander
from forebay.errors import UsageError
from forebay.loader.view import view_of
from forebay.train.batches import ModelAdapter
from forebay.train.criterion import Criterion, with_soft_labels
from forebay.train.data_fingerprints import of_data
from forebay.train.decoding import dataset_of, decoding_of_loaders, loader_as_trained
from forebay.train.description import bare, describe, method_fingerprints
from forebay.train.evaluation import Evaluation, is_divided
from forebay.train.fingerprints import Fingerprints, differing
from forebay.train.given_model import GivenModel
from forebay.train.loop import Result, TrainingLoop
from forebay.train.lr_schedules import check_scheduler, cosine
from forebay.train.offloading import offloading
from forebay.train.ranks import Ranks
from forebay.train.resumable_loader import ResumableLoader
from forebay.train.run_folder import RunFolder, new_folder
from forebay.train.settings import DEFAULT_EPOCHS, Settings
from forebay.train.stepping import Stepper
from forebay.train.tensors import Loss, class_numbers, classes_of, default_loss, device_of, name_of


def fit(
    model: nn.Module,
    train_loader: Iterable[Any],
    eval_loader: Iterable[Any] | None = None,
    *,
    output: str | os.PathLike[str] | None = None,
    epochs: int | None = None,
    max_steps: int | None = None,
    loss: Loss | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    scheduler: Any = None,
    eval_loss: Loss | None = None,
    loss_reduction: str | None = None,
    clip_grad_norm: float | None = None,
    warmup_steps: int = 0,
    ema: float | None = None,
    on_eval: Callable[[int, dict[str, float]], object] | None = None,
    accumulate: int = 1,
    precision: str = "float32",
    eval_interval_steps: int | None = None,
    log_interval_steps: int = 100,
    checkpoint_interval_steps: int | None = None,
    checkpoint_interval_secs: float = 300.0,
    keep_checkpoints: int = 3,
    tensorboard: bool = False,
    offload: Size | None = None,
    offload_weights: bool = False,
) -> Result:
    """Train `model` in place on `(x, y)` or dict batches, and save the run to a folder.

        result = fb.fit(model, train_loader, eval_loader, output="run", epochs=10)

    Batches are moved to the model's device, and a uint8 `x` is scaled to 0..1. A *step* always
    means an optimizer step.

    Args:
        output: The run folder. Repeating the call resumes an interrupted run, and a different job
            or model raises an error. By default each call creates `run`, `run-2` and so on.
        epochs, max_steps: Training stops at whichever comes first. The default is ten epochs.
        loss: A function of the model's output and the targets that returns a mean or a sum. The
            default is the `loss` that the model returns. Failing that, it is cross-entropy, or
            squared error if the target is one float per sample.
        optimizer: The default is AdamW.
        scheduler: A torch scheduler is advanced after every step, and a timm scheduler is given the
            epoch and the step. The default is cosine decay to zero.
        eval_loss: A different loss for evaluation, for example if training uses soft labels.
        loss_reduction: How to combine the losses of a step's batches and ranks. "mean" weights each
            by its samples, "tokens" by its labels other than -100, and "sum" adds them. It is
            needed only if forebay cannot infer the reduction, and raises an error that says so.
        clip_grad_norm: Clip each step's gradient to this norm.
        warmup_steps: Raise the learning rate linearly to the schedule's over this many steps.
        ema: The decay of a moving average of the weights, such as 0.999. Evaluation and the saved
            model use the average, and `model` keeps the trained weights.
        on_eval: A function that the first rank calls with the step and the metrics after each
            evaluation. Return `True` to stop training.
        accumulate: The number of batches per step.
        precision: "float32", or "bfloat16" or "float16" for mixed precision.
        eval_interval_steps: The steps between evaluations. By default, evaluation follows each
            epoch, but is limited to a tenth of the run's time unless `on_eval` is given. A run
            always ends with an evaluation.
        log_interval_steps: The steps per line of `metrics.jsonl`.
        checkpoint_interval_steps, checkpoint_interval_secs: The interval between checkpoints. A run
            always ends with a checkpoint.
        keep_checkpoints: The number of checkpoints to keep, in addition to the best weights.
        tensorboard: Also log to `output/tensorboard`.
        offload: Keep saved activations within this size, as `fb.offload` does. The size counts
            towards the loader's budget.
        offload_weights: Keep weights, gradients and optimizer state within `offload` too, as
            `fb.offload_weights` does. A model that is already in a pool needs neither argument.
    """
    if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
        raise UsageError(f"fit needs a torch.nn.Module with weights, not {model!r:.60}.")
    if epochs is None and max_steps is None:
        epochs = DEFAULT_EPOCHS
    settings = Settings.from_arguments(locals())
    if scheduler is not None:
        check_scheduler(scheduler)
    if eval_loader is None and (eval_loss is not None or on_eval is not None):
        raise UsageError("eval_loss and on_eval need an eval_loader.")
    if optimizer is None:
        optimizer = scheduler.optimizer if scheduler else torch.optim.AdamW(model.parameters())
    loss = loss or default_loss
    path = None if output is None else local_path(output, "output=")
    ranks, loaders = Ranks(device_of(model)), (train_loader, eval_loader)
    for loader in loaders:  # An evaluation would find a model unfit only after training.
        if (view := view_of(loader)) and view.rule.pack_to:
            ModelAdapter(bare(model)).check_packing(view.batching.batch_size, view.rule.pack_to)
    given = GivenModel(model, optimizer)
    fingerprints = of_data("the training data", train_loader)
    if ranks.size > 1:
        _check_ranks(train_loader, eval_loader, fingerprints, ranks)
    fingerprints |= of_data("the evaluation data", eval_loader)
    fingerprints |= method_fingerprints(model, loaders, (loss, eval_loss), optimizer, scheduler)
    folder = RunFolder(path or ranks.first(new_folder), is_named=path is not None)
    if path is None:
        tell(f"Writing logs and checkpoints to the folder {folder.path}.", shown=ranks.writes)
    job = describe(model, loaders, loss, optimizer, scheduler, folder.stored_job())
    job |= {"start": given.start, "fingerprints": fingerprints}
    table = expander.spec.texts() if (expander := _table_of(train_loader)) else []
    view = view_of(train_loader if eval_loader is None else eval_loader)
    card = {
        "task": "table" if table else None,
        "classes": classes_of(train_loader),
        "loss": name_of(eval_loss or loss),
        "has_transform": bool(view and (view.plan.entries or view.arguments["collate"])),
        **decoding_of_loaders(*loaders),
    }
    check = functools.partial(given.check, folder, loader=train_loader, settings=settings)
    with (
        loader_as_trained(eval_loader, card) as held_out,
        claimed(folder, job, settings, ranks, check),
    ):
        ranks.first(lambda: folder.save_card(card, table))
        parts = (loss, eval_loss), optimizer, scheduler or cosine
        return run(
            model, train_loader, held_out, *parts, settings, folder, ranks, {}, loss_reduction
        )


def _check_ranks(train_loader: Any, eval_loader: Any, content: Fingerprints, ranks: Ranks) -> None:
    """Check that the ranks' loaders divide one shared sequence of samples among them."""
    for loader in (train_loader, eval_loader):
        view = view_of(loader)
        sequence = view.sequence if view and is_divided(loader) else {}
        is_drawn = sequence.get("shuffle") or sequence.get("weights")
        first, *others = ranks.gather(sequence if is_drawn else sequence | {"seed": None})
        if names := [name for name in first if any(o.get(name) != first[name] for o in others)]:
            raise UsageError(
                f"The ranks' loaders differ in {' and '.join(names)}, so samples would be repeated "
                "or missed.\nGive every rank the same seed=, and split the data with a fixed seed."
            )
    size = len(getattr(train_loader, "dataset", ())) if is_divided(train_loader) is False else None
    undivided = [pair for pair in ranks.gather((size, content)) if pair[0] is not None]
    for (size, content), (other_size, other_content) in itertools.combinations(undivided, 2):
        if size == other_size and not differing(content, other_content):
            raise UsageError(
                "The ranks' training loaders each give all of the same data, so every sample would "
                "be trained on several times an epoch.\nUse fb.Loader with no rank=, or pass "
                "sampler=DistributedSampler(dataset) to the DataLoader."
            )


@contextlib.contextmanager
def claimed(
    folder: RunFolder,
    job: dict[str, Any],
    settings: Settings,
    ranks: Ranks,
    check: Callable[[dict[str, Any]], None] | None = None,
) -> Iterator[None]:
    kept = settings.described() | {"ranks": ranks.size}
    with contextlib.ExitStack() as stack:
        ranks.first(lambda: stack.enter_context(folder.claimed(job | kept, check)))
        yield


def run(
    model: nn.Module,
    train_loader: Iterable[Any],
    eval_loader: Iterable[Any] | None,
    losses: tuple[Loss, Loss | None],
    optimizer: torch.optim.Optimizer,
    schedule: Any,
    settings: Settings,
    folder: RunFolder,
    ranks: Ranks,
    label_map: Mapping[str, str],
    loss_reduction: str | None = None,
) -> Result:
    """Train in a folder that the caller has claimed. The second loss, if any, is for evaluation."""
    loss, eval_loss = losses
    resumable = ResumableLoader(train_loader, device_of(model))
    criterion = Criterion(loss, reduction=loss_reduction)
    view = view_of(train_loader)
    mixes = view and view.plan.mixing
    is_over_classes = not (criterion.outputs or criterion.has_columns)
    if mixes and is_over_classes and eval_loss is None and loss is not default_loss:
        eval_loss = with_soft_labels(loss)
    evaluation = None
    if eval_loader is not None:
        specs = [getattr(_table_of(loader), "spec", None) for loader in (train_loader, eval_loader)]
        if None not in specs and specs[0] != specs[1]:
            raise UsageError("The evaluation table has other features. Pack it with like=.")
        renumber = class_numbers(classes_of(train_loader), classes_of(eval_loader), label_map)
        eval_criterion = criterion if eval_loss is None else Criterion(eval_loss)
        evaluation = Evaluation(eval_loader, eval_criterion, renumber, settings.precision)
    elif settings.eval_interval_steps:
        raise UsageError("An interval for evaluation needs data to evaluate on.")
    is_plain = view and not view.rule.grouped_by
    if view and is_plain and (asked := view.batching.step_size) > (size := view.epoch_size):
        tell(
            f"A batch of {asked:,} is more than the {count(size, 'sample')} of an epoch. So "
            f"each epoch is one batch of {size:,}, and nothing is repeated to fill it.",
            shown=ranks.writes and not settings.quiet,
        )
    device = device_of(model)
    with (
        torch.cuda.device(device if device.type == "cuda" else -1),  # Waits are timed there.
        offloading(model, optimizer, train_loader, settings) as hooks,
    ):
        stepper = Stepper(model, criterion, optimizer, schedule, settings, ranks, hooks)
        return TrainingLoop(stepper, resumable, evaluation, settings, folder, ranks).run()


def _table_of(loader: Any) -> Expander | None:
    return table_of(data._store) if (data := dataset_of(loader)) else None
