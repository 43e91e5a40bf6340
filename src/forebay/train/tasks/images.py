import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay._system.local_paths import local_path
from forebay._system.options import choice
from forebay._system.terminal import Progress, some
from forebay.data.codecs.array import ArrayCodec
from forebay.data.codecs.catalogue import codec_of
from forebay.data.dataset import Dataset, open
from forebay.data.inference import LABEL_NAMES
from forebay.data.spec import Field, Role, Spec
from forebay.errors import DataError, UsageError
from forebay.loader.loader import Loader
from forebay.memory.budget import Budget
from forebay.train.data_fingerprints import of_data
from forebay.train.decoding import decoding_of
from forebay.train.run_folder import CARD_NAME, RunFolder, read_card
from forebay.train.targets import Targets, check_alike, describe
from forebay.train.tasks import pretrained
from forebay.train.tasks.job import IMAGE_OPTIONS, TABLE_OPTIONS, Job
from forebay.train.tasks.presets import AUGMENTS, Preset, is_rgb

_ESTIMATED_FROM, _ESTIMATED_SIZE, _ESTIMATED_BATCH = 10_000, 64, 32
_TARGETS_A_BATCH = 256
_PRETRAINED_KEYS = ("image_size", "mean", "std", "crop_share", "interpolation")
_ALONE: dict[str, Any] = {"output": "numpy", "rank": 0, "world_size": 1}


def open_images(path: Any, *, labelled: bool) -> Dataset:
    """Open the data as `(x, y)`, dropping other fields. Unless `labelled`, `y` may be absent."""
    data = path if isinstance(path, Dataset) else open(path)
    store = data._store
    fields = store.spec.fields
    images = [field for field in fields if field.timed or field.role is Role.IMAGE]
    numeric = (f for f in fields if f.name in LABEL_NAMES and codec_of(f) is ArrayCodec)
    target = store.spec.label or next(numeric, None)
    if len(images) != 1 or (labelled and not target):
        listed = [f"{field.name} ({codec_of(field).describe(field)})" for field in fields]
        wanted = (
            " and a class or numbers, as a pair's second or a dict's `label`" if labelled else ""
        )
        raise DataError(
            f"{store.path} has the fields {some(listed, shown=12)}.\n"
            f"Unless the data is a table, a sample needs one image or video{wanted}. "
            "For any other, use fb.fit with a model and a loader of your own."
        )
    if labelled and store.spec.label and (unlabelled := int((data.labels < 0).sum())):
        raise DataError(
            f"{unlabelled:,} of the {len(data):,} samples in {store.path} have no label.\n"
            "Put the images in a folder for each class, or pack them with labels."
        )
    if target and (labelled or target.is_label):
        return _with_only(data, *images, target)
    return _with_only(data, *images)


def _with_only(data: Dataset, *fields: Field) -> Dataset:
    """The same samples as tuples of these fields, so that no other is decoded."""
    spec = Spec(tuple(dataclasses.replace(f, name=f.name.replace(".", "_")) for f in fields))
    if spec == data._store.spec:
        return data
    store = copy.copy(data._store)
    store.codecs = [store.codecs[store.spec.fields.index(field)] for field in fields]
    store.spec = spec
    return Dataset(store, data._rows)


def read_targets(data: Dataset, budget: Budget, on_error: str = "raise") -> Targets | None:
    """Compute the statistics of numeric targets. This reads every record, but decodes no image."""
    if data._store.spec.label:
        return None
    loader = Loader(
        _with_only(data, data._store.spec.fields[1]),
        _TARGETS_A_BATCH,
        shuffle="blocks",
        with_index=True,
        memory=budget,
        on_error=on_error,
        **_ALONE,
    )
    with loader, Progress("Reading the targets", len(data), "samples") as progress:

        def batches() -> Iterator[tuple[Any, Array]]:
            for y, indices in loader:
                yield y, indices
                progress.advance(len(indices))

        return describe(data, batches())


class ImageTask:
    """Opens the data of a `forebay train` job on images or clips, and describes its model."""

    shuffle: bool | str = True
    eval_batch_size = 0

    def __init__(self, job: Job, budget: Budget, opened: Callable[[str], Dataset]) -> None:
        job.refuse(TABLE_OPTIONS, "images or videos")
        self._job, self._budget = job, budget
        self._data = [open_images(opened(path), labelled=True) for path in job.paths]
        self._all_fields = opened(job.data_train)._store.spec.fields
        if job.balanced and not self._data[0]._store.spec.label:
            raise UsageError("--balanced needs one class for each sample, and these have numbers.")
        if not self._data[0]._store.spec.fields[0].timed:
            job.refuse(("clip_length",), "images")
        if job.crop and choice("--crop", job.crop, ["resized", "plain"]) == "plain":
            job.refuse(("min_area",), "--crop plain")
        if job.augment and choice("--augment", job.augment, AUGMENTS) and not is_rgb(self._data[0]):
            job.refuse(("augment",), "frames that are not RGB")
        if not self._data[0]._store.spec.label:
            job.refuse(("label_smoothing",), "targets that are numbers")
        if job.pretrained and (job.weights or not pretrained.library_of(job.model or "")):
            raise UsageError(
                "--pretrained goes with --model timm:NAME or torchvision:NAME, such as "
                "timm:resnet18, and in place of --weights."
            )
        if job.ten_crop and not (job.data_eval or job.eval_fraction):
            raise UsageError("--ten-crop needs data to evaluate on.")

    def described(self) -> dict[str, Any]:
        names = ("training data", "evaluation data")
        described: dict[str, Any] = {"fingerprints": {}}
        for name, data in zip(names, self._data, strict=False):
            described[name] = data._identity
            described["fingerprints"] |= of_data(f"the {name}", data)
        return described

    def prepare(self, folder: RunFolder, say: Callable[[str], None]) -> None:
        """Report any unused fields. Images need no packing."""
        used = [codec.field.name for codec in self._data[0]._store.codecs]
        if unused := [field.name for field in self._all_fields if field.name not in used]:
            say(f"Training on {' and '.join(used)}, and not on {some(unused, shown=8)}.")

    def data(self, folder: RunFolder) -> list[Dataset]:
        return self._data

    def card(self, data: Dataset, folder: RunFolder) -> dict[str, Any]:
        job, field = self._job, data._store.spec.fields[0]
        # The command line names the model, and the folder never does: a name can import code.
        known = {"model": job.model or "resnet18", **decoding_of(data)}
        if (folder.path / CARD_NAME).exists():
            return read_card(folder.path) | known
        given = {name: value for name in IMAGE_OPTIONS if (value := getattr(job, name)) is not None}
        inherited = self._pretrained_preset() if is_rgb(data) else {}
        chosen = Preset(**inherited | given).fitted_to(data)
        targets, *evaluated = (read_targets(d, self._budget, job.on_error) for d in self._data)
        card = {
            "task": "clips" if field.timed else "images",
            **known,
            "classes": data.classes,
            "inputs": chosen.clip_length * field.shape[0] if field.timed else 3,
            "preprocessing": vars(chosen)
            | (self._colours(data, chosen) if is_rgb(data) and not inherited else {}),
            **({"pretrained": True} if job.pretrained or job.weights else {}),
            **(targets.card() if targets else {}),
        }
        if "target_scale" in card and card["targets"] == 1:
            job.refuse(("mixup", "cutmix"), "a target that is one number")
        for held_out, stats in zip(self._data[1:], evaluated, strict=True):
            check_alike(card, held_out, stats, job.label_map)
        return card

    def _pretrained_preset(self) -> dict[str, Any]:
        """The preprocessing of pretrained weights: that of their own run, or of their library."""
        job = self._job
        if job.weights:
            with contextlib.suppress(DataError, KeyError):
                stored = read_card(local_path(job.weights, "--weights").parent)["preprocessing"]
                return {name: stored[name] for name in _PRETRAINED_KEYS if name in stored}
        if (job.pretrained or job.weights) and pretrained.library_of(job.model or ""):
            return pretrained.preprocessing(str(job.model))
        return {}

    def _colours(self, data: Dataset, preset: Preset) -> dict[str, list[float]]:
        """Estimate each channel's mean and standard deviation from centre crops of some images."""
        small = Preset(min(preset.image_size, _ESTIMATED_SIZE), clip_length=1)
        counts = np.zeros((3, 256))
        with Loader(
            data,
            _ESTIMATED_BATCH,
            shuffle=True,
            epoch_size=min(len(data), _ESTIMATED_FROM),
            transform=small.steps(data, train=False),
            memory=self._budget,
            on_error=self._job.on_error,
            **_ALONE,
        ) as loader:
            for x, _ in loader:
                counts += [np.bincount(x[:, at].ravel(), minlength=256) for at in range(3)]
        shares, levels = counts / counts.sum(1, keepdims=True), np.arange(256) / 255
        mean = shares @ levels
        std = np.sqrt(np.maximum(shares @ levels**2 - mean**2, 1 / 255**2))
        return {"mean": mean.round(5).tolist(), "std": std.round(5).tolist()}
