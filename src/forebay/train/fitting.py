"""`fb.fit`: the training loop, for a model and loaders of the caller's own."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from forebay._system.sizes import Size
from forebay._system.terminal import count, tell, warn
from forebay.data.dataset import as_own
from forebay.data.format.manifest import digest
from forebay.data.stores.rows import table_of
from forebay.data.tables.expander import Expander
from forebay.errors import UsageError
from forebay.loader.loader import Loader
from forebay.train.criterion import Criterion
from forebay.train.evaluation import Evaluation, is_divided
from forebay.train.feed import Feed
from forebay.train.loop import Loop, Result
from forebay.train.offloading import offloading
from forebay.train.ranks import Ranks
from forebay.train.run_folder import RunFolder
from forebay.train.settings import DEFAULT_EPOCHS, Settings
from forebay.train.stepping import Schedule, Stepper, cosine
from forebay.train.tensors import Loss, class_numbers, classes_of, default_loss, device_of

_EVALUATED = ("data", "samples", "transform")
_HORIZONS = ("T_max", "T_0", "total_steps", "total_iters", "step_size", "milestones", "gamma")


def fit(
    model: nn.Module,
    train_loader: Iterable[Any],
    eval_loader: Iterable[Any] | None = None,
    *,
    output: str | os.PathLike[str] = "run",
    epochs: int | None = None,
    max_steps: int | None = None,
    loss: Loss | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    scheduler: LRScheduler | None = None,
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
    """Train `model` in place on batches of `(x, y)`, and write the run to the folder `output`.

        result = fb.fit(model, train_loader, eval_loader, output="run", epochs=10)

    Batches go to the model's device, and uint8 `x` is scaled to 0..1. The same call goes on from
    the folder's last checkpoint. A *step* is always one of the optimiser's.

    Args:
        epochs, max_steps: The run ends at the earlier. With neither, it takes ten epochs.
        loss: The mean over a batch, or one of torch's losses that sums. By default cross-entropy
            or, for one float a sample, the squared error.
        optimizer: By default AdamW.
        scheduler: Takes a step after each of the optimiser's. By default, a cosine down to zero.
        accumulate: Batches in a step.
        precision: "float32", or "bfloat16" or "float16" for mixed precision.
        eval_interval_steps: Evaluate this often. By default at the ends of epochs, as long as that
            takes at most a tenth of the run. There is always an evaluation at the end.
        log_interval_steps: Steps to a line of `metrics.jsonl`.
        checkpoint_interval_steps, checkpoint_interval_secs: Save this often, and at the end.
        keep_checkpoints: How many to keep, besides the best weights.
        tensorboard: Log to `output/tensorboard` too.
        offload: Keep saved activations within this size, as `fb.offload` does. It counts
            towards the loader's budget.
        offload_weights: Keep weights, gradients and the optimiser's state within it too, as
            `fb.offload_weights` does. A model that is in a pool already needs neither.
    """
    if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
        raise UsageError(f"fit needs a torch.nn.Module with weights, not {model!r:.60}.")
    settings = Settings(
        DEFAULT_EPOCHS if epochs is None and max_steps is None else epochs,
        max_steps,
        accumulate,
        precision,
        eval_interval_steps,
        log_interval_steps,
        checkpoint_interval_steps,
        checkpoint_interval_secs,
        keep_checkpoints,
        tensorboard,
        offload,
        offload_weights,
    )
    if optimizer is None:
        optimizer = scheduler.optimizer if scheduler else torch.optim.AdamW(model.parameters())
    loss = loss or default_loss
    ranks, folder = Ranks(device_of(model)), RunFolder(Path(output).expanduser())
    job = {
        "model": _describe_model(model),
        "loss": getattr(loss, "__name__", type(loss).__name__),
        **_describe_loss(loss),
        "optimizer": type(optimizer).__name__,
        **_describe_optimizer(optimizer),
        "schedule": _describe_scheduler(scheduler) if scheduler else "cosine",
        **_describe_loader(train_loader),
        "evaluation": {k: v for k, v in _describe_loader(eval_loader).items() if k in _EVALUATED},
    }
    stored = folder.stored_job()
    _keep_wording(train_loader, job, stored)
    _keep_wording(eval_loader, job["evaluation"], stored.get("evaluation"))
    table = expander.spec.texts() if (expander := _table_of(train_loader)) else []
    card = {
        "task": "table" if table else None,
        "classes": classes_of(train_loader),
        "loss": job["loss"],
    }
    if ranks.size > 1:
        _check_ranks(train_loader, eval_loader, ranks)
    with claimed(folder, job, settings, ranks):
        ranks.first(lambda: folder.save_card(card, table))
        parts = loss, optimizer, scheduler or cosine
        return run(model, train_loader, eval_loader, *parts, settings, folder, ranks, {})


def _check_ranks(train_loader: Any, eval_loader: Any, ranks: Ranks) -> None:
    """Ranks cut one sequence of samples among them, so they must agree on it."""
    for loader in (train_loader, eval_loader):
        is_cut = isinstance(loader, Loader) and is_divided(loader)
        sequence: dict[str, Any] = loader._sequence if is_cut else {}
        is_drawn = sequence.get("shuffle") or sequence.get("weights")
        first, *others = ranks.gather(sequence if is_drawn else sequence | {"seed": None})
        if names := [name for name in first if any(o.get(name) != first[name] for o in others)]:
            raise UsageError(
                f"The ranks' loaders differ in {' and '.join(names)}, so samples would be repeated "
                "or missed.\nGive every rank the same seed=, and split the data with a fixed seed."
            )
    if ranks.writes and is_divided(train_loader) is False:
        warn(
            "The training loader does not divide its data among the ranks. Unless each has data of "
            "its own, use fb.Loader or a DistributedSampler."
        )


@contextlib.contextmanager
def claimed(
    folder: RunFolder, job: dict[str, Any], settings: Settings, ranks: Ranks
) -> Iterator[None]:
    kept = {
        name: getattr(settings, name) for name in ("epochs", "max_steps", "accumulate", "precision")
    }
    with contextlib.ExitStack() as stack:
        ranks.first(lambda: stack.enter_context(folder.claimed(job | kept | {"ranks": ranks.size})))
        yield


def run(
    model: nn.Module,
    train_loader: Iterable[Any],
    eval_loader: Iterable[Any] | None,
    loss: Loss,
    optimizer: torch.optim.Optimizer,
    schedule: Schedule | LRScheduler,
    settings: Settings,
    folder: RunFolder,
    ranks: Ranks,
    label_map: Mapping[str, str],
) -> Result:
    """Train in a folder that is claimed."""
    feed, criterion, evaluation = Feed(train_loader, device_of(model)), Criterion(loss), None
    if eval_loader is not None:
        specs = [getattr(_table_of(loader), "spec", None) for loader in (train_loader, eval_loader)]
        if None not in specs and specs[0] != specs[1]:
            raise UsageError("The evaluation table has other features. Pack it with like=.")
        renumber = class_numbers(classes_of(train_loader), classes_of(eval_loader), label_map)
        evaluation = Evaluation(eval_loader, criterion, renumber, settings.precision)
    elif settings.eval_interval_steps:
        raise UsageError("An interval for evaluation needs data to evaluate on.")
    if isinstance(train_loader, Loader):
        size, asked = train_loader._order.size, train_loader.batch_size * ranks.size
        if asked > size:
            tell(
                f"A batch of {asked:,} is more than the {count(size, 'sample')} of an epoch. So "
                f"each epoch is one batch of {size:,}, and nothing is repeated to fill it.",
                shown=ranks.writes and not settings.quiet,
            )
    device = device_of(model)
    with (
        torch.cuda.device(device if device.type == "cuda" else -1),  # Waits are timed there.
        offloading(model, optimizer, train_loader, settings, ranks) as hooks,
    ):
        stepper = Stepper(model, criterion, optimizer, schedule, settings.precision, ranks, hooks)
        return Loop(stepper, feed, evaluation, settings, folder, ranks).run()


def _table_of(loader: Any) -> Expander | None:
    data = as_own(getattr(loader, "dataset", None))
    return table_of(data._store) if data else None


def _is_torchs(module: Any) -> bool:
    """Another class may keep counters and random values where torch's keep settings."""
    return type(module).__module__.startswith("torch.nn.modules")


def _rates(module: Any) -> dict[str, float]:
    """The settings of one of torch's layers or losses that no weight's shape shows."""
    return {k: v for k, v in vars(module).items() if isinstance(v, float) and _is_torchs(module)}


def _describe_loss(loss: Loss) -> dict[str, Any]:
    if not (isinstance(loss, nn.Module) and _is_torchs(loss)):
        return {}
    settings = _rates(loss) | {name: vars(loss).get(name) for name in ("reduction", "ignore_index")}
    settings |= {
        name: digest(str(values.tolist()).encode()) for name, values in loss.named_buffers()
    }
    return {f"the loss's {name}": value for name, value in settings.items() if value is not None}


def _describe_model(model: nn.Module) -> str:
    model = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
    shapes = [(name, list(weight.shape)) for name, weight in model.named_parameters()]
    layers = [[type(module).__name__, _rates(module)] for module in model.modules()]
    weights = count(sum(weight.numel() for weight in model.parameters()), "weight")
    return (
        f"{type(model).__name__}, {weights}, layers {digest(json.dumps([shapes, layers]).encode())}"
    )


def _describe_optimizer(optimizer: torch.optim.Optimizer) -> dict[str, str]:
    described = {name: str(value) for name, value in optimizer.defaults.items() if value}
    rates = [group.get("initial_lr", group["lr"]) for group in optimizer.param_groups]
    return described | {"lr": ", ".join(f"{float(rate):g}" for rate in rates)}


def _describe_scheduler(scheduler: LRScheduler) -> str:
    """A saved scheduler brings its own horizon back, so another one cannot take effect."""
    settings = {name: getattr(scheduler, name) for name in _HORIZONS if hasattr(scheduler, name)}
    return f"{type(scheduler).__name__} {settings}"


def _keep_wording(loader: Any, described: Any, stored: Any) -> None:
    """An earlier forebay may have described the same transform in other words."""
    text = str(stored.get("transform")) if isinstance(stored, Mapping) else None
    if isinstance(loader, Loader) and text is not None and loader._plan.had_settings(text):
        described["transform"] = text


def _describe_loader(loader: Any) -> dict[str, Any]:
    if isinstance(loader, Loader):
        facts = {"transform": loader._plan.settings, "drop_last": loader._batching.drop_last}
        # Runs that were stored with no `repeats` have none in their job.
        order = {
            name: value
            for name, value in loader._sequence.items()
            if (name, value) != ("repeats", 1)
        }
        return {"batch_size": loader.batch_size, **order, **facts}
    data = getattr(loader, "dataset", loader)
    samples = len(data) if hasattr(data, "__len__") else None
    return {"batch_size": getattr(loader, "batch_size", None), "samples": samples}
