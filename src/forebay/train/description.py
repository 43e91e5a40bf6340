"""Describes a call of `fb.fit` for `job.yaml`, to tell a resumed job from a different one."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from forebay._system.terminal import count
from forebay.data.format.manifest import digest
from forebay.loader.view import view_of
from forebay.train.fingerprints import Fingerprints, digest_of, of_functions
from forebay.train.tensors import Loss, name_of

_EVALUATED = ("data", "samples", "transform")
_HORIZONS = ["T_max", "T_0", "total_steps", "total_iters", "step_size", "milestones", "gamma"]
_HORIZONS += ["t_initial", "decay_t", "warmup_t"]
_SHAPES = ["lr_lambdas", "_milestones", "eta_min", "T_mult", "start_factor", "end_factor", "factor"]
_SHAPES += ["power", "patience", "lr_min", "warmup_lr_init", "decay_rate"]
_IMPLEMENTATIONS = ("foreach", "fused", "capturable")
# Another version of torch may word the same settings differently.
_TORCH = "torch " + ".".join(torch.__version__.split(".")[:2])


def describe(
    model: nn.Module,
    loaders: tuple[Any, Any],
    loss: Loss,
    optimizer: torch.optim.Optimizer,
    scheduler: Any,
    stored: Mapping[str, Any],
) -> dict[str, Any]:
    """Describe the job. `stored` is the folder's description, if the run is being resumed."""
    evaluation = _describe_loader(loaders[1], stored.get("evaluation"))
    return {
        "model": _describe_model(model),
        "loss": name_of(loss),
        **_describe_loss(loss),
        "optimizer": type(optimizer).__name__,
        **_describe_optimizer(optimizer),
        "schedule": _describe_scheduler(scheduler) if scheduler else "cosine",
        **_describe_loader(loaders[0], stored),
        "evaluation": {name: evaluation[name] for name in _EVALUATED if name in evaluation},
    }


def bare(model: nn.Module) -> nn.Module:
    """Unwrap `DistributedDataParallel`, to get the module whose weights a checkpoint holds."""
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model


def trained_names(model: nn.Module, optimizer: torch.optim.Optimizer | None) -> list[str]:
    groups = optimizer.param_groups if optimizer else [{"params": model.parameters()}]
    optimized = {id(weight) for group in groups for weight in group["params"]}
    weights = bare(model).named_parameters()
    return [name for name, weight in weights if weight.requires_grad and id(weight) in optimized]


def model_fingerprints(model: nn.Module, optimizer: torch.optim.Optimizer | None) -> Fingerprints:
    layers = [module.extra_repr() for module in bare(model).modules() if _is_torchs(module)]
    return {
        "the set of parameters that train": [digest_of(trained_names(model, optimizer))],
        f"the settings of the layers ({_TORCH})": [digest_of(layers)],
    }


def method_fingerprints(
    model: nn.Module,
    loaders: tuple[Any, Any],
    losses: tuple[Loss, Loss | None],
    optimizer: torch.optim.Optimizer,
    scheduler: Any,
) -> Fingerprints:
    """Fingerprint whatever decides the result, apart from the data and what `describe` covers."""
    digests = model_fingerprints(model, optimizer)
    digests[f"the optimizer's groups ({_TORCH})"] = [digest_of(_groups(model, optimizer))]
    digests |= of_functions("the loss", losses[:1]) | of_functions("eval_loss", losses[1:])
    digests |= of_functions("the scheduler", _schedule_settings(scheduler))
    for name, loader in zip(("training", "evaluation"), loaders, strict=True):
        digests |= of_functions(f"the {name} loader's functions", _functions(loader))
    if isinstance(loaders[0], DataLoader):
        digests |= _sampling(loaders[0])
    return digests


def _groups(model: nn.Module, optimizer: torch.optim.Optimizer) -> list[Any]:
    names = {id(weight): name for name, weight in bare(model).named_parameters()}
    groups = []
    # Other optimizers may keep their counters among a group's settings.
    is_torchs = type(optimizer).__module__.startswith("torch.")
    known = optimizer.defaults.keys() if is_torchs else optimizer.defaults.keys() & {"weight_decay"}
    for group in optimizer.param_groups:
        scheduled = ("lr", "momentum", "betas") if "max_momentum" in group else ("lr",)
        settings = {
            name: value
            for name, value in group.items()
            if name in known and name not in (*scheduled, *_IMPLEMENTATIONS)
            if value != optimizer.defaults[name]
        }
        groups.append([[names.get(id(weight)) for weight in group["params"]], settings])
    return groups


def _schedule_settings(scheduler: Any) -> list[Any]:
    """A `LambdaLR` has its horizon in its functions, and a `SequentialLR` in its schedulers."""
    inner = [_schedule_settings(child) for child in getattr(scheduler, "_schedulers", ())]
    return [*(getattr(scheduler, name, None) for name in (*_HORIZONS, *_SHAPES)), *inner]


def _functions(loader: Any) -> list[Any]:
    if view := view_of(loader):
        return [view.arguments["collate"], *_user_transforms(view.plan.entries)]
    return [getattr(loader, "collate_fn", None)]


def _user_transforms(entries: Sequence[Any]) -> Iterator[Any]:
    """The transforms that a loader's settings give only by name."""
    for entry in entries:
        function = getattr(entry.step, "function", None)
        if function is not None:
            yield function
        for inner in entry.lists:
            yield from _user_transforms(inner)


def _sampling(loader: DataLoader[Any]) -> Fingerprints:
    """Fingerprint the sampler, whose class may change with the number of ranks."""
    sampler: Any = getattr(loader.batch_sampler, "sampler", loader.sampler)
    order: Any = type(sampler).__name__
    if type(sampler) in (DistributedSampler, RandomSampler, SequentialSampler):
        order = getattr(sampler, "shuffle", isinstance(sampler, RandomSampler))
    elif type(sampler).__module__.startswith("torch.") or isinstance(sampler, list | range):
        indices = getattr(sampler, "indices", sampler if isinstance(sampler, Sequence) else ())
        order = [order, sorted(map(int, indices)), getattr(sampler, "weights", None), len(sampler)]
    return {"the sampler or drop_last": [digest_of([order, loader.drop_last])]}


def _is_torchs(module: Any) -> bool:
    """Whether torch defines the module. In other modules, attributes may be state, not settings."""
    return type(module).__module__.startswith("torch.nn.modules")


def _float_settings(module: Any) -> dict[str, float]:
    """The settings of one of torch's layers or losses that no weight's shape shows."""
    return {k: v for k, v in vars(module).items() if isinstance(v, float) and _is_torchs(module)}


def _describe_loss(loss: Loss) -> dict[str, Any]:
    if not (isinstance(loss, nn.Module) and _is_torchs(loss)):
        return {}
    settings = _float_settings(loss) | {
        name: vars(loss).get(name) for name in ("reduction", "ignore_index")
    }
    settings |= {
        name: digest(str(values.tolist()).encode()) for name, values in loss.named_buffers()
    }
    return {f"the loss's {name}": value for name, value in settings.items() if value is not None}


def _describe_model(model: nn.Module) -> str:
    model = bare(model)
    shapes = [(name, list(weight.shape)) for name, weight in model.named_parameters()]
    layers = [[type(module).__name__, _float_settings(module)] for module in model.modules()]
    weights = count(sum(weight.numel() for weight in model.parameters()), "weight")
    return (
        f"{type(model).__name__}, {weights}, layers {digest(json.dumps([shapes, layers]).encode())}"
    )


def _describe_optimizer(optimizer: torch.optim.Optimizer) -> dict[str, str]:
    described = {name: str(value) for name, value in optimizer.defaults.items() if value}
    rates = [group.get("initial_lr", group["lr"]) for group in optimizer.param_groups]
    return described | {"lr": ", ".join(f"{float(rate):g}" for rate in rates)}


def _describe_scheduler(scheduler: Any) -> str:
    """Include the horizon, since loading a checkpoint would silently overwrite a changed one."""
    settings = {name: getattr(scheduler, name) for name in _HORIZONS if hasattr(scheduler, name)}
    return f"{type(scheduler).__name__} {settings}"


def _describe_loader(loader: Any, stored: Any) -> dict[str, Any]:
    if view := view_of(loader):
        # A stored run may describe the same transform in an earlier release's words.
        text = stored.get("transform") if isinstance(stored, Mapping) else None
        is_same = isinstance(text, str) and view.plan.had_settings(text)
        transform = text if is_same else view.plan.settings
        facts = {"transform": transform, "drop_last": view.batching.drop_last}
        return {"batch_size": loader.batch_size, **view.sequence, **facts}
    data = getattr(loader, "dataset", loader)
    samples = len(data) if hasattr(data, "__len__") else None
    return {"batch_size": getattr(loader, "batch_size", None), "samples": samples}
