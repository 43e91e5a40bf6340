"""`forebay train` for images: from flags to loaders, a model and a run."""

import contextlib
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from forebay.data.dataset import Dataset, open
from forebay.errors import DataError
from forebay.loader.loader import Loader
from forebay.loader.output import find_device
from forebay.memory.budget import as_budget
from forebay.train.fitting import Result, run
from forebay.train.models import build_model
from forebay.train.run_folder import check_unused
from forebay.transforms import Normalize, _recipes


@dataclass(frozen=True)
class ImageJob:
    data_train: str
    data_eval: str | None
    model: str
    image_size: int
    min_area: float
    flip: bool
    batch_size: int
    epochs: int
    max_steps: int | None
    learning_rate: float
    seed: int


def _labelled(path: str) -> Dataset:
    data = open(path)
    if unlabelled := int((data.labels < 0).sum()):
        raise DataError(
            f"{unlabelled:,} of the {len(data):,} samples in {path} have no label.\n"
            "Put the images in a folder for each class, or pack them with labels."
        )
    return data


def train_images(
    job: ImageJob, output: Path, memory: str | None, workers: int | None, device: str
) -> Result:
    check_unused(output)
    data = _labelled(job.data_train)
    torch.manual_seed(job.seed)
    model = build_model(job.model, len(data.classes), 3).to(find_device(device))
    normalize = Normalize(_recipes.IMAGENET_MEAN, _recipes.IMAGENET_STD)
    budget = as_budget(memory)
    with contextlib.ExitStack() as stack:

        def loader(data: Dataset, steps: list[object], shuffle: bool) -> Loader:
            made = Loader(
                data,
                job.batch_size,
                shuffle=shuffle,
                transform=[steps, normalize],
                memory=budget,
                seed=job.seed,
                workers=workers,
            )
            return stack.enter_context(made)

        augment = _recipes.training(job.image_size, min_area=job.min_area, flip=job.flip)
        train_loader, eval_loader = loader(data, augment, True), None
        if job.data_eval:
            eval_loader = loader(
                _labelled(job.data_eval), _recipes.evaluation(job.image_size), False
            )
        optimizer = torch.optim.AdamW(model.parameters(), job.learning_rate)
        described = {**asdict(job), "classes": data.classes}
        return run(
            model,
            train_loader,
            eval_loader,
            output,
            job.epochs,
            job.max_steps,
            None,
            optimizer,
            None,
            described,
        )
