"""`forebay train` for images and clips: from flags to loaders, a model and a run."""

import contextlib
import copy
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from forebay._system.terminal import warn
from forebay.data.dataset import Dataset, open
from forebay.errors import DataError, UsageError
from forebay.loader.loader import Loader
from forebay.loader.output import find_device
from forebay.loader.presets import scaling_for, transform_for
from forebay.memory.budget import as_budget
from forebay.train.fitting import Result, Run
from forebay.train.models import build_model
from forebay.train.run_folder import check_unused


@dataclass(frozen=True)
class ImageJob:
    data_train: str
    data_eval: str | None
    model: str
    image_size: int
    min_area: float
    flip: bool | None
    clip_length: int
    batch_size: int
    epochs: int
    max_steps: int | None
    learning_rate: float
    seed: int


def _labelled(path: str) -> Dataset:
    data = open(path)
    if not (data._store.fields[0].is_video or data._store.fields[0].type == "image"):
        raise DataError(f"{path} holds neither images nor videos. Train on it with fb.fit.")
    if unlabelled := int((data.labels < 0).sum()):
        raise DataError(
            f"{unlabelled:,} of the {len(data):,} samples in {path} have no label.\n"
            "Put the images in a folder for each class, or pack them with labels."
        )
    return data


def _objection(model: torch.nn.Module, shape: tuple[int, ...], samples: int) -> str | None:
    """What a copy of the model says against a training batch of this size, if anything."""
    try:
        with torch.no_grad():
            copy.deepcopy(model)(
                torch.zeros(samples, *shape, device=next(model.parameters()).device)
            )
    except (RuntimeError, ValueError) as error:
        return str(error).partition("\n")[0].rstrip(".")
    return None


def train_images(
    job: ImageJob, output: Path, memory: str | None, workers: int | None, device: str
) -> Result:
    check_unused(output)
    data = _labelled(job.data_train)
    torch.manual_seed(job.seed)
    field = data._store.fields[0]
    channels = job.clip_length * field.shape[0] if field.is_video else 3
    model = build_model(job.model, len(data.classes), channels).to(find_device(device))
    budget = as_budget(memory)
    with contextlib.ExitStack() as stack:

        def loader(data: Dataset, train: bool, drop_last: bool = False) -> Loader:
            steps = transform_for(
                data,
                job.image_size,
                train=train,
                min_area=job.min_area,
                flip=job.flip,
                clip_length=job.clip_length,
            )
            made = Loader(
                data,
                job.batch_size,
                shuffle=train,
                drop_last=drop_last,
                transform=[steps, scaling_for(data)],
                memory=budget,
                seed=job.seed,
                workers=workers,
            )
            return stack.enter_context(made)

        train_loader = loader(data, True)
        shape = train_loader._recipe.slots[0].shape
        if objection := _objection(model, shape, min(job.batch_size, len(data), 2)):
            raise UsageError(
                f"The model {job.model} cannot take these batches: {objection}.\n"
                "Use a larger --image-size or --batch-size, or another model."
            )
        if len(data) % job.batch_size == 1 and _objection(model, shape, 1):
            warn("The model cannot train on a batch of one sample, so each epoch leaves one out.")
            train_loader.close()
            train_loader = loader(data, True, drop_last=True)
        eval_loader = loader(_labelled(job.data_eval), False) if job.data_eval else None
        optimizer = torch.optim.AdamW(model.parameters(), job.learning_rate)
        described = {**asdict(job), "classes": data.classes}
        run = Run(model, train_loader, eval_loader, job.epochs, job.max_steps, optimizer=optimizer)
        return run.to_the_end(output, described)
