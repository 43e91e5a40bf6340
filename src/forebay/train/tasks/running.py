import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from forebay._system.local_paths import local_path
from forebay._system.options import choice
from forebay._system.remote import Url, locate
from forebay._system.terminal import count, some, tell, warn
from forebay.data.dataset import Dataset, open
from forebay.data.packing.packer import is_table
from forebay.data.stores.rows import RowPack, table_of
from forebay.errors import UsageError
from forebay.loader.loader import Loader
from forebay.loader.sampling.batching import find_rank
from forebay.loader.view import LoaderView
from forebay.memory.budget import Budget, as_budget
from forebay.memory.streams import find_device
from forebay.train import fitting
from forebay.train.decoding import as_trained
from forebay.train.description import model_fingerprints
from forebay.train.fingerprints import Fingerprints, digest_of
from forebay.train.given_model import GivenModel
from forebay.train.loop import Result
from forebay.train.ranks import Ranks
from forebay.train.run_folder import WEIGHTS_FILE, RunFolder
from forebay.train.settings import DEFAULT_EPOCHS, Settings
from forebay.train.targets import loss_of
from forebay.train.tasks import optimizers
from forebay.train.tasks.images import ImageTask
from forebay.train.tasks.job import Job, Resources
from forebay.train.tasks.models import TABULAR, build_model, is_factory
from forebay.train.tasks.presets import Preset
from forebay.train.tasks.pretrained import file_digest, read_weights, take_weights
from forebay.train.tasks.tables import FEWEST_STEPS, TableTask, for_embeddings, with_early_stopping
from forebay.train.tensors import Loss, default_loss, device_of

_ALEXNET_EPOCHS, _BATCH_SIZE = 55, 128
_SHUFFLES = ("random", "blocks", "rank_blocks")


def is_first_rank() -> bool:
    return find_rank(None, None)[0] == 0


def _with_defaults(job: Job) -> Job:
    schedule = choice("--schedule", job.schedule or "cosine", optimizers.SCHEDULES)
    if job.data_eval and job.eval_fraction:
        raise UsageError("Give --data-eval or --eval-fraction, not both.")
    name = job.optimizer or ("sgd" if job.schedule == "alexnet" else "adamw")
    choice("--optimizer", name, optimizers.RATES)
    rate, decay = job.learning_rate, job.weight_decay
    return dataclasses.replace(
        job,
        schedule=schedule,
        batch_size=job.batch_size or _BATCH_SIZE,
        optimizer=name,
        learning_rate=optimizers.RATES[name] if rate is None else rate,
        weight_decay=optimizers.WEIGHT_DECAYS[name] if decay is None else decay,
    )


def _opener(job: Job, resources: Resources) -> Callable[[str], Dataset]:
    """Opens each path once. The disk cache is for whichever of them is a URL."""
    caching: dict[str, Any] = {"cache_dir": resources.cache_dir, "disk": resources.disk}
    remote = [path for path in job.paths if isinstance(locate(path), Url) and not is_table(path)]
    if any(caching.values()) and not remote:
        raise UsageError("--cache-dir and --disk go with a pack at a URL.")
    return functools.cache(lambda path: open(path, **caching if path in remote else {}))


def train(job: Job, settings: Settings, resources: Resources, output: Path) -> Result:
    """Run `forebay train`: build the job's loaders and model, and train it."""
    output = local_path(output, "--output")
    weights = local_path(job.weights, "--weights") if job.weights else None
    budget, device = as_budget(resources.memory), find_device(resources.device)
    ranks, folder = Ranks(device), RunFolder(output)
    opened = _opener(job, resources)
    has_rows = is_table(job.data_train) or table_of(opened(job.data_train)._store)
    task = (TableTask if has_rows else ImageTask)(job, budget, opened)
    is_new = ranks.first(lambda: not folder.checkpoints())
    has_length = settings.epochs is not None or settings.max_steps is not None
    stored = {} if is_new else ranks.first(folder.stored_job)
    job = _with_defaults(
        task.with_defaults(stored, has_length) if isinstance(task, TableTask) else job
    )
    stops_early = job.model == TABULAR and not has_length
    if stored and job.model == TABULAR and stops_early != stored.get("stops_early", False):
        raise UsageError(
            f"{output} was begun {'with' if stops_early else 'without'} --epochs or --max-steps, "
            "and must go on so.\nGive the same flags, or a new output folder."
        )
    shuffle = choice("--shuffle", job.shuffle, _SHUFFLES) if job.shuffle else task.shuffle
    shuffle = shuffle == "random" or shuffle
    say = functools.partial(tell, shown=ranks.writes and not settings.quiet)
    described = job.described() | ranks.first(task.described)
    described |= {"stops_early": True} if stops_early else {}
    if weights and ranks.first(weights.is_file):  # A resumed run does not need the file.
        digests = [ranks.first(lambda: file_digest(weights))]
        described.setdefault("fingerprints", {})[WEIGHTS_FILE] = digests
    with fitting.claimed(folder, described, settings, ranks), contextlib.ExitStack() as stack:
        ranks.first(lambda: task.prepare(folder, say))
        data, *held_out = task.data(folder)
        if job.eval_fraction:
            data, *held_out = data.split(job.eval_fraction, seed=job.seed)
        card = ranks.first(lambda: task.card(data, folder)) | {"label_map": job.label_map}
        texts = data._store.manifest.table if isinstance(data._store, RowPack) else []
        ranks.first(lambda: folder.save_card(card, texts))
        if stops_early:
            settings, parts = with_early_stopping(job, settings, [data, *held_out], ranks.size)
            if len(parts) > 1 + len(held_out):
                say(f"{count(len(parts[1]), 'row')} are held out, to see when to stop.")
            data, *held_out = parts
        if job.model == TABULAR:
            data, *held_out = map(for_embeddings, [data, *held_out])
        torch.manual_seed(job.seed)
        model = _first_model(job, card | {"table": texts}, is_new, say).to(device)
        if is_factory(str(card["model"])):  # Its code may have changed since the run began.
            ranks.first(lambda: folder.add_fingerprints(_factory_fingerprints(model, job)))
        if ranks.rank:  # Each rank drops out other units.
            torch.manual_seed(job.seed + ranks.rank)

        loaders = _Loaders(job, resources, card, budget, device, shuffle, stack)
        train_loader = loaders.for_training(data, model)
        rows = budget.nbytes // 64 // (4 * loaders.card["inputs"])  # A small share of the budget.
        size = resources.eval_batch_size or max(job.batch_size, min(task.eval_batch_size, rows))
        eval_loader = loaders.for_evaluation(held_out[0], size) if held_out else None
        if not (has_length or stops_early):
            epochs = _ALEXNET_EPOCHS if job.schedule == "alexnet" else DEFAULT_EPOCHS
            if has_rows:
                epochs = max(epochs, -(-FEWEST_STEPS * settings.accumulate // len(train_loader)))
            settings = dataclasses.replace(settings, epochs=epochs)
        optimizer = optimizers.build_optimizer(
            str(job.optimizer), model, job.learning_rate or 0, job.weight_decay or 0
        )
        losses: tuple[Loss, Loss | None] = loss_of(card) or default_loss, None
        if job.label_smoothing:
            losses = torch.nn.CrossEntropyLoss(label_smoothing=job.label_smoothing), default_loss
        method = losses, optimizer, optimizers.SCHEDULES[job.schedule]
        label_map = {} if has_rows else job.label_map
        return fitting.run(
            model, train_loader, eval_loader, *method, settings, folder, ranks, label_map
        )


def _factory_fingerprints(model: torch.nn.Module, job: Job) -> Fingerprints:
    shapes = [(name, *weight.shape) for name, weight in model.named_parameters()]
    digests = model_fingerprints(model, None) | {"the model's layers": [digest_of(shapes)]}
    if not job.weights:  # The file's fingerprint stands for the weights that it gave.
        digests["the model's frozen weights"] = [str(GivenModel(model).start["frozen"])]
    return digests


def _first_model(
    job: Job, card: dict[str, Any], is_new: bool, say: Callable[[str], None]
) -> torch.nn.Module:
    """Build the model. Pretrained weights are loaded only for a new run."""
    model = build_model(card, download=is_new and bool(job.pretrained))
    if is_new and job.weights:
        weights = read_weights(local_path(job.weights, "--weights"))
        # A network for regression stands first in a sequence, and a file of it alone will do.
        is_bare = card.get("target_scale") and not weights.keys() & model.state_dict().keys()
        inner = next(model.children()) if is_bare else model
        # The slopes of a table's network lead straight to its outputs, as a part of its head.
        slopes = getattr(inner, "slopes", None) if job.model == TABULAR else None
        if slopes is not None and weights.get("slopes", slopes).shape[1:] != slopes.shape[1:]:
            weights["slopes"] = slopes.detach()
        if left := take_weights(inner, weights, job.weights):
            say(f"{some(left)} start afresh, since {job.weights} has none of their shapes.")
    return model


@dataclasses.dataclass(frozen=True)
class _Loaders:
    """Makes a job's loaders, which `stack` closes."""

    job: Job
    resources: Resources
    card: dict[str, Any]
    budget: Budget
    device: torch.device
    shuffle: bool | str
    stack: contextlib.ExitStack

    def _loader(self, data: Dataset, batch_size: int, train: bool, **options: Any) -> Loader:
        if "preprocessing" in self.card:
            options["transform"] = Preset(**self.card["preprocessing"]).for_network(
                data, train=train
            )
        options |= {"memory": self.budget, "workers": self.resources.workers, "device": self.device}
        source = {"data": data} if train else as_trained(data, self.card)
        if source["data"] is not data:  # Only forebay's own datasets are shuffled in blocks.
            options |= {"shuffle": False, "workers": options["workers"] or source["workers"]}
        made = Loader(source["data"], batch_size, on_error=self.job.on_error, **options)
        return self.stack.enter_context(made)

    def for_evaluation(self, data: Dataset, batch_size: int) -> Loader:
        # Samples lie mixed in their pack, so their own order would mean a read for each.
        return self._loader(
            data, batch_size, False, shuffle=self.shuffle is not True and self.shuffle
        )

    def for_training(self, data: Dataset, model: torch.nn.Module) -> Loader:
        job = self.job
        options = {
            "shuffle": (job.balanced and not job.shuffle) or self.shuffle,
            "seed": job.seed,
            "weights": "balanced" if job.balanced else None,
            "epoch_size": job.epoch_size,
        }
        loader = self._loader(data, job.batch_size, True, **options)
        view = LoaderView(loader)
        shape, steps = view.shapes[0].shape, view.batches()
        if error := _batch_error(model, shape, min(steps.largest, 2)):
            raise UsageError(
                f"The model {self.card['model']} cannot take these batches: {error}.\n"
                "Use a larger --image-size or --batch-size, or another model."
            )
        last = view.epoch_size - steps.end(len(steps) - 2) if len(steps) > 1 else math.inf
        if last < 2 * view.batching.world_size and _batch_error(model, shape, 1):
            warn("The model cannot train on a batch of one sample, so each epoch leaves one out.")
            loader.close()
            return self._loader(data, job.batch_size, True, drop_last=True, **options)
        return loader


def _batch_error(model: torch.nn.Module, shape: tuple[int, ...], samples: int) -> str | None:
    """Return the error, if any, that a copy of the model raises on a batch of this size."""
    try:
        with torch.no_grad(), torch.random.fork_rng([]):
            copy.deepcopy(model)(torch.zeros(samples, *shape, device=device_of(model)))
    except (RuntimeError, ValueError) as error:
        return str(error).partition("\n")[0].rstrip(".")
    return None
