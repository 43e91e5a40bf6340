"""`forebay train` for images and clips: their data, and what the model must know of them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from forebay._system.options import choice
from forebay.data.dataset import Dataset, open
from forebay.errors import DataError, UsageError
from forebay.loader.loader import Loader
from forebay.memory.budget import Budget
from forebay.train.job import TABLE_OPTIONS, Job
from forebay.train.presets import Preset, is_rgb
from forebay.train.run_folder import CARD_NAME, RunFolder, read_card

_ESTIMATED_FROM, _ESTIMATED_SIZE, _ESTIMATED_BATCH = 10_000, 64, 32


def pictures(path: Any, *, labelled: bool) -> Dataset:
    data = path if isinstance(path, Dataset) else open(path)
    if not (data._store.spec.fields[0].timed or data._store.spec.is_labelled_image):
        raise DataError(
            f"{data._store.path} holds no images, videos or table. Train on it with fb.fit."
        )
    if labelled and (unlabelled := int((data.labels < 0).sum())):
        raise DataError(
            f"{unlabelled:,} of the {len(data):,} samples in {data._store.path} have no label.\n"
            "Put the images in a folder for each class, or pack them with labels."
        )
    return data


class ImageTask:
    shuffle: bool | str = True
    eval_batch_size = 0

    def __init__(self, job: Job, budget: Budget, opened: Callable[[str], Dataset]) -> None:
        job.refuse(TABLE_OPTIONS, "images or videos")
        self._job, self._budget = job, budget
        self._data = [
            pictures(opened(path), labelled=True)
            for path in filter(None, [job.data_train, job.data_eval])
        ]
        if not self._data[0]._store.spec.fields[0].timed:
            job.refuse(("clip_length",), "images")
        if job.crop and choice("--crop", job.crop, ["resized", "plain"]) == "plain":
            job.refuse(("min_area",), "--crop plain")
        if job.ten_crop and not (job.data_eval or job.eval_fraction):
            raise UsageError("--ten-crop needs data to evaluate on.")

    def described(self) -> dict[str, Any]:
        names = ("training data", "evaluation data")
        return {name: data._identity for name, data in zip(names, self._data, strict=False)}

    def prepare(self, folder: RunFolder, say: Callable[[str], None]) -> None:
        """Images are loaded from where they are."""

    def data(self, folder: RunFolder) -> list[Dataset]:
        return self._data

    def card(self, data: Dataset, folder: RunFolder) -> dict[str, Any]:
        if (folder.path / CARD_NAME).exists():
            return read_card(folder.path)
        job, field = self._job, data._store.spec.fields[0]
        names = ("image_size", "min_area", "crop", "flip", "clip_length", "ten_crop")
        preset = {name: getattr(job, name) for name in names if getattr(job, name) is not None}
        chosen = Preset(**preset)
        return {
            "task": "clips" if field.timed else "images",
            "model": job.model or "resnet18",
            "classes": data.classes,
            "inputs": chosen.clip_length * field.shape[0] if field.timed else 3,
            "preprocessing": vars(chosen) | (self._colours(data, chosen) if is_rgb(data) else {}),
        }

    def _colours(self, data: Dataset, preset: Preset) -> dict[str, list[float]]:
        """Each channel's mean and standard deviation, in the middles of a sample of the images."""
        small = Preset(min(preset.image_size, _ESTIMATED_SIZE), clip_length=1)
        counts = np.zeros((3, 256))
        with Loader(
            data,
            _ESTIMATED_BATCH,
            shuffle=True,
            epoch_size=min(len(data), _ESTIMATED_FROM),
            transform=small.steps(data, train=False),
            memory=self._budget,
            output="numpy",
            rank=0,
            world_size=1,
            on_error=self._job.on_error,
        ) as loader:
            for x, _ in loader:
                counts += [
                    np.bincount(x[:, channel].ravel(), minlength=256) for channel in range(3)
                ]
        shares, levels = counts / counts.sum(1, keepdims=True), np.arange(256) / 255
        mean = shares @ levels
        std = np.sqrt(np.maximum(shares @ levels**2 - mean**2, 1 / 255**2))
        return {"mean": mean.round(5).tolist(), "std": std.round(5).tolist()}
