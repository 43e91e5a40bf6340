import dataclasses
import logging
import re
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from forebay._system.options import choice
from forebay._system.terminal import count
from forebay.cli.options import Device, LabelMap, Memory, Seed, Workers
from forebay.cli.printing import say
from forebay.errors import ForebayWarning, UsageError

_LEVELS = ("DEBUG", "INFO", "WARN", "WARNING", "ERROR", "FATAL")
_LAYER = re.compile(r"--hidden-layers:(\d+)[= ](\d+)(?: |$)")


def _option(text: str, metavar: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, show_default=False, **more)


def _count(text: str, least: int = 1) -> Any:
    return typer.Option(min=least, metavar="N", help=text)


def train(
    context: typer.Context,
    data_train: Annotated[
        str,
        _option(
            "The training data: a pack, a folder of images, or a pattern of CSV, TSV or "
            "Parquet files.",
            "PATH",
        ),
    ],
    output: Annotated[
        Path, _option("The run folder.", "DIR", "--output", "--job-dir", "--job_dir")
    ],
    data_eval: Annotated[str | None, _option("The evaluation data.", "PATH")] = None,
    eval_fraction: Annotated[
        float | None,
        _option("Hold out this fraction of each class for evaluation.", "SHARE", min=0, max=1),
    ] = None,
    label_map: LabelMap = None,
    model: Annotated[
        str | None,
        _option(
            "timm:NAME, torchvision:NAME, cnn, alexnet, resnet18, resnet50, tabular, mlp or "
            "package.module:factory. [default: resnet18, and tabular for a table]",
            "NAME",
        ),
    ] = None,
    pretrained: Annotated[
        bool | None,
        typer.Option("--pretrained", help="Start from timm's or torchvision's published weights."),
    ] = None,
    weights: Annotated[
        str | None, _option("Start from this safetensors or torch.save state_dict.", "FILE")
    ] = None,
    batch_size: Annotated[
        int | None,
        _count(
            "Samples per batch on each rank. A smaller dataset gives one short batch, "
            "without repeats. [default: 128, and 256 for tabular]"
        ),
    ] = None,
    accumulate: Annotated[int, _count("The number of batches per optimizer step.")] = 1,
    epochs: Annotated[
        int | None,
        _count(
            "The number of epochs. [default: 10, but tabular stops when it no longer "
            "improves on held-out rows]",
            0,
        ),
    ] = None,
    max_steps: Annotated[int | None, _count("Stop after this many steps.")] = None,
    epoch_size: Annotated[int | None, _count("Samples per epoch. [default: all]")] = None,
    shuffle: Annotated[
        str | None,
        _option(
            "The order of samples. [default: random, and blocks for a table]",
            "random|blocks|rank_blocks",
        ),
    ] = None,
    balanced: Annotated[
        bool, typer.Option("--balanced", help="Sample all classes equally often.")
    ] = False,
    optimizer: Annotated[
        str | None,
        _option("The optimizer. [default: adamw, and sgd for --schedule alexnet]", "adamw|sgd"),
    ] = None,
    schedule: Annotated[
        str | None,
        _option(
            "The learning rate schedule: cosine, constant, step (divide by 10 after each "
            "third of the run) or alexnet. [default: cosine, and constant if tabular stops "
            "early]",
            "NAME",
        ),
    ] = None,
    warmup_steps: Annotated[int, _count("Steps of linear learning rate warmup.", 0)] = 0,
    learning_rate: Annotated[
        float | None,
        _option(
            "The learning rate. [default: 0.001; 0.01 for sgd; 0.003 for tabular]", "RATE", min=0
        ),
    ] = None,
    weight_decay: Annotated[
        float | None,
        _option(
            "The weight decay. [default: 0.01; 0.0005 for sgd; 0.15 for tabular]", "RATE", min=0
        ),
    ] = None,
    clip_grad_norm: Annotated[
        float | None, _option("Clip each step's gradient to this norm.", "NORM", min=0)
    ] = None,
    ema: Annotated[
        float | None,
        _option(
            "Evaluate and save a moving average of the weights, with a decay such as 0.999.",
            "DECAY",
            min=0,
        ),
    ] = None,
    label_smoothing: Annotated[
        float | None, _option("The amount of label smoothing, such as 0.1.", "SHARE", min=0, max=1)
    ] = None,
    precision: Annotated[
        str, _option("float32, or bfloat16 or float16 for mixed precision.", "TYPE")
    ] = "float32",
    seed: Seed = 0,
    on_error: Annotated[
        str, _option("Stop at a damaged sample or a bad row, or skip it.", "raise|skip")
    ] = "raise",
    target: Annotated[
        str | None, _option("Tables: the column to predict, by name or number from 1.", "COLUMN")
    ] = None,
    data_schema: Annotated[str | None, _option("Tables: schema.yaml.", "FILE")] = None,
    data_metadata: Annotated[str | None, _option("Tables: metadata.json.", "FILE")] = None,
    data_features: Annotated[str | None, _option("Tables: features.yaml.", "FILE")] = None,
    hidden_layers: Annotated[
        str | None,
        _option(
            "Tables: the hidden layers' sizes, also written as --hidden-layers:1 200. "
            "Without --model, this selects mlp. [default: 200,100,20, and 256,128 for "
            "tabular]",
            "A,B,...",
        ),
    ] = None,
    image_size: Annotated[
        int | None, _count("Images: the side of the crop. [default: 224]")
    ] = None,
    crop: Annotated[
        str | None,
        _option(
            "Images: a random resized crop, or a plain crop after resizing to 8/7 of the "
            "crop's side.",
            "resized|plain",
        ),
    ] = None,
    min_area: Annotated[
        float | None,
        _option(
            "Images: the smallest fraction of the area that a crop keeps. [default: 0.08]",
            "SHARE",
            min=0,
            max=1,
        ),
    ] = None,
    flip: Annotated[
        bool | None,
        typer.Option(help="Images: random horizontal flips. [default: on for RGB data]"),
    ] = None,
    augment: Annotated[
        str | None, _option("Images: RandAugment or TrivialAugmentWide.", "randaugment|trivial")
    ] = None,
    mixup: Annotated[
        float | None, _option("Images: MixUp with this alpha, such as 0.2.", "ALPHA", min=0)
    ] = None,
    cutmix: Annotated[
        float | None,
        _option(
            "Images: CutMix with this alpha, such as 1. With --mixup, each gets half of the "
            "batches.",
            "ALPHA",
            min=0,
        ),
    ] = None,
    ten_crop: Annotated[
        bool | None, typer.Option("--ten-crop", help="Images: evaluate on ten crops of each.")
    ] = None,
    clip_length: Annotated[int | None, _count("Videos: frames in a clip. [default: 10]")] = None,
    eval_interval_steps: Annotated[
        int | None,
        _count(
            "Steps between evaluations. [default: after each epoch, using at most a tenth of "
            "the run's time]"
        ),
    ] = None,
    eval_batch_size: Annotated[
        int | None, _count("The evaluation batch size. [default: at least --batch-size]")
    ] = None,
    checkpoint_interval_secs: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="Seconds between checkpoints.")
    ] = 300,
    checkpoint_interval_steps: Annotated[int | None, _count("Steps between checkpoints.")] = None,
    keep_checkpoints: Annotated[int, _count("Checkpoints to keep, besides the best weights.")] = 3,
    log_interval_steps: Annotated[int, _count("Steps per line of metrics.jsonl.")] = 100,
    log_level: Annotated[str, _option("INFO, WARN or ERROR.", "LEVEL")] = "INFO",
    log_level_tensorflow: Annotated[
        str | None, _option("PyTorch's log level, under TensorFX's name for the flag.", "LEVEL")
    ] = None,
    tensorboard: Annotated[
        bool, typer.Option("--tensorboard", help="Also write TensorBoard logs.")
    ] = False,
    memory: Memory = None,
    offload: Annotated[
        str | None, _option("Keep saved activations within this size.", "SIZE")
    ] = None,
    offload_weights: Annotated[
        bool,
        typer.Option(
            "--offload-weights",
            help="Keep weights, gradients and optimizer state within --offload too.",
        ),
    ] = False,
    cache_dir: Annotated[
        str | None, _option("A local folder that caches packs at URLs.", "DIR")
    ] = None,
    disk: Annotated[str | None, _option("The size limit for --cache-dir.", "SIZE")] = None,
    workers: Workers = None,
    device: Device = None,
) -> None:
    """Train on images, video clips or a table. Run it again to resume after an interruption."""
    flags: dict[str, Any] = locals() | {"hidden_layers": _layers(hidden_layers, context.args)}
    quiet = _set_levels(log_level, log_level_tensorflow)
    if epochs == 0 and not max_steps:
        raise UsageError("--epochs 0 means no limit, and so needs --max-steps.")
    if eval_fraction in (0, 1):
        raise UsageError("--eval-fraction must lie between 0 and 1.")

    import torch

    from forebay.data.tables.label_map import read_label_map
    from forebay.train.settings import Settings
    from forebay.train.tasks import running
    from forebay.train.tasks.job import Job, Resources

    flags["label_map"] = read_label_map(label_map)
    flags |= {"batch_size": batch_size or 0, "schedule": schedule or ""}
    job = Job(**{field.name: flags[field.name] for field in dataclasses.fields(Job)})
    settings = Settings.from_arguments(flags | {"epochs": epochs or None, "quiet": quiet})
    resources = Resources(memory, workers, device, eval_batch_size, cache_dir, disk)
    # Values that decay towards zero would otherwise slow a CPU several times over.
    torch.set_flush_denormal(True)
    try:
        result = running.train(job, settings, resources, output)
    finally:
        torch.set_flush_denormal(False)
    if not quiet and running.is_first_rank():
        shown = (
            name for name in ("accuracy", "auc", "map", "f1", "rmse") if name in result.metrics
        )
        figures = "".join(f", {name} {result.metrics[name]:.4g}" for name in shown)
        steps = count(result.steps, "step")
        say(f"{steps} in {result.seconds:.1f} s{figures}. The run is in {output}.")


def _layers(listed: str | None, extra: list[str]) -> list[int] | None:
    """From --hidden-layers A,B, or from --hidden-layers:N UNITS among the unknown arguments."""
    numbered = [(int(number), int(units)) for number, units in _LAYER.findall(" ".join(extra))]
    if unknown := _LAYER.sub("", " ".join(extra)).strip():
        raise UsageError(f"forebay train does not take {unknown}. See forebay train --help.")
    if listed is not None:
        if numbered or not re.fullmatch(r"\d+(\s*,\s*\d+)*", listed.strip()):
            raise UsageError("Give --hidden-layers 200,100, or --hidden-layers:N UNITS for each.")
        numbered = list(enumerate(map(int, listed.split(",")), start=1))
    layers = dict(sorted(numbered))
    if list(layers) != list(range(1, len(numbered) + 1)) or 0 in layers.values():
        raise UsageError("Number the hidden layers from 1, each once and with at least one unit.")
    return list(layers.values()) or None


def _set_levels(forebay_level: str, torch_level: str | None) -> bool:
    """Set the log levels, and return whether to print only warnings and errors."""
    level = getattr(logging, choice("--log-level", forebay_level.upper(), _LEVELS))
    if level > logging.WARNING:
        warnings.simplefilter("ignore", ForebayWarning)
    if torch_level:
        import torch  # It sets its logger's level as it loads.

        chosen = choice("--log-level-tensorflow", torch_level.upper(), _LEVELS)
        logging.getLogger(torch.__name__).setLevel(chosen)
    return bool(level > logging.INFO)
