"""What `job.yaml` says of a call of `fb.fit`, to tell a resumed job from another."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from forebay._system.terminal import count
from forebay.data.format.manifest import digest
from forebay.loader.loader import Loader
from forebay.train.tensors import Loss

_EVALUATED = ("data", "samples", "transform")
_HORIZONS = ["T_max", "T_0", "total_steps", "total_iters", "step_size", "milestones", "gamma"]
_HORIZONS += ["t_initial", "decay_t", "warmup_t"]


def name_of(loss: Loss) -> str:
    return getattr(loss, "__name__", type(loss).__name__)


def describe(
    model: nn.Module,
    loaders: tuple[Any, Any],
    loss: Loss,
    optimizer: torch.optim.Optimizer,
    scheduler: Any,
    stored: Mapping[str, Any],
) -> dict[str, Any]:
    """`stored` is the description in the folder, if the run is being resumed."""
    job = {
        "model": _describe_model(model),
        "loss": name_of(loss),
        **_describe_loss(loss),
        "optimizer": type(optimizer).__name__,
        **_describe_optimizer(optimizer),
        "schedule": _describe_scheduler(scheduler) if scheduler else "cosine",
        **_describe_loader(loaders[0]),
        "evaluation": {k: v for k, v in _describe_loader(loaders[1]).items() if k in _EVALUATED},
    }
    _keep_wording(loaders[0], job, stored)
    _keep_wording(loaders[1], job["evaluation"], stored.get("evaluation"))
    return job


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


def _describe_scheduler(scheduler: Any) -> str:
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
