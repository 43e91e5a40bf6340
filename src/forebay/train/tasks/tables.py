import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

from forebay._system.terminal import count
from forebay.data.dataset import Dataset, open
from forebay.data.format.destination import is_finished
from forebay.data.format.manifest import digest
from forebay.data.packing.packer import is_table, pack_table
from forebay.data.stores.rows import RowPack, table_of
from forebay.data.tables.bad_rows import Skipped
from forebay.data.tables.inference import describe, infer
from forebay.data.tables.schema import TableSpec, read_given
from forebay.data.tables.table import Table
from forebay.errors import DataError, UsageError
from forebay.memory.budget import Budget
from forebay.train.run_folder import PACK_NAMES, RunFolder, read_card
from forebay.train.settings import Settings
from forebay.train.tasks.job import IMAGE_OPTIONS, TABLE_OPTIONS, Job
from forebay.train.tasks.models import TABULAR, table_spec

_PLAIN_LAYERS, _LAYERS = [200, 100, 20], [256, 128]
# As many as TensorFX takes by default. Ten epochs of a small table would be a handful of steps.
FEWEST_STEPS = 1000
# The feature types that TensorFX does not have.
_RICH_TYPES = {"piecewise", "missing", "cycle", "calendar", "embedding", "tokens"}
_BATCH_SIZE, _RATE, _WEIGHT_DECAY, _EMA = 256, 3e-3, 0.15, 0.99
_HELD_OUT, _MOST_HELD_OUT, _FEWEST_TO_HOLD_OUT = 0.1, 50_000, 500
_PATIENCE, _LEAST_INTERVAL, _MOST_INTERVAL = 8, 50, 2000
_MOST_EPOCHS, _MOST_STEPS = 30, 6000


def for_embeddings(data: Dataset) -> Dataset:
    if not isinstance(data._store, RowPack):
        raise UsageError(f"The model {TABULAR} takes one table or its pack, and not joined ones.")
    return Dataset(data._store.for_embeddings(), data._rows)


def with_early_stopping(
    job: Job, settings: Settings, parts: list[Dataset], ranks: int
) -> tuple[Settings, list[Dataset]]:
    """Set up early stopping. `parts` are the training data and any evaluation data."""
    rows = len(parts[0])
    if len(parts) == 1 and rows >= _FEWEST_TO_HOLD_OUT:
        parts = list(parts[0].split(min(_HELD_OUT, _MOST_HELD_OUT / rows), seed=job.seed))
    steps = -(-(job.epoch_size or rows) // (job.batch_size * settings.accumulate * ranks))
    changes: dict[str, Any] = {"ema": settings.ema or _EMA, "max_steps": FEWEST_STEPS}
    if len(parts) > 1:
        interval = min(max(steps // 2, _LEAST_INTERVAL), _MOST_INTERVAL)
        changes["eval_interval_steps"] = settings.eval_interval_steps or interval
        changes |= {"patience": _PATIENCE, "max_steps": max(_MOST_EPOCHS * steps, _MOST_STEPS)}
    return dataclasses.replace(settings, **changes), parts


class TableTask:
    """Packs the data of a `forebay train` job on tables, and describes its model."""

    shuffle: bool | str = "blocks"
    eval_batch_size = 8192

    def __init__(self, job: Job, budget: Budget, opened: Callable[[str], Dataset]) -> None:
        job.refuse((*IMAGE_OPTIONS, "pretrained"), "a table")
        self._job = job
        self._given = read_given(job.data_schema, job.data_metadata, job.data_features)
        self._sources: list[Table | Dataset] = [
            Table(path, budget.nbytes, None, Skipped(job.on_error))
            if is_table(path)
            else opened(path)
            for path in job.paths
        ]
        if isinstance(training := self._sources[0], Table):
            training.choose_rows([job.target] if job.target else [])
        else:
            job.refuse(TABLE_OPTIONS[:4], "a table that is packed already")

    def with_defaults(self, stored: dict[str, Any], has_length: bool) -> Job:
        """Fill in the job's defaults. `stored` is the job of a run that is being resumed.

        The plain perceptron is used with TensorFX's features and flags, and by runs begun with it.
        """
        job, features = self._job, self._given.features
        types = {feature.type for feature in features.inputs} if features else _RICH_TYPES
        is_plain = (
            job.hidden_layers or not types & _RICH_TYPES or (stored and "model" not in stored)
        )
        if job.model != TABULAR and (job.model or is_plain):
            return job
        is_adam = job.optimizer in (None, "adamw") and job.schedule != "alexnet"
        # A resumed run keeps the schedule that it began with, even if it is made longer.
        schedule = stored.get("schedule", "cosine" if has_length else "constant")
        rate, decay = job.learning_rate, job.weight_decay
        self._job = dataclasses.replace(
            job,
            model=TABULAR,
            batch_size=job.batch_size or _BATCH_SIZE,
            schedule=job.schedule or schedule,
            learning_rate=_RATE if is_adam and rate is None else rate,
            weight_decay=_WEIGHT_DECAY if is_adam and decay is None else decay,
        )
        return self._job

    def described(self) -> dict[str, Any]:
        contents = [
            source.fingerprint() if isinstance(source, Table) else source._identity
            for source in self._sources
        ]
        names = ("training data", "evaluation data")
        features = {"schema, metadata and features": digest(repr(self._given).encode())}
        return dict(zip(names, contents, strict=False)) | features

    def prepare(self, folder: RunFolder, say: Callable[[str], None]) -> None:
        """Pack what is not packed yet."""
        spec: TableSpec | None = None
        if folder.checkpoints():  # Its release may have inferred other features.
            with contextlib.suppress(DataError):
                spec = table_spec(read_card(folder.path))
        for source, name in zip(self._sources, PACK_NAMES, strict=False):
            if isinstance(source, Table) and not is_finished(folder.path / name):
                if spec is None:
                    spec = infer(source, self._given, self._job.target, self._job.label_map)
                    if self._given.features is None:
                        files = "schema.yaml, metadata.json and features.yaml"
                        say("\n".join(describe(spec)))
                        say(f"To change this, edit and pass {files} of {folder.path / 'model'}.")
                pack_table(source, spec, self._job.label_map, folder.path / name)
                for note in source.notes:
                    say(note)
            if isinstance(source, Table):
                source.close()
            data = source if isinstance(source, Dataset) else open(folder.path / name)
            if (table := table_of(data._store)) is None or spec not in (None, table.spec):
                raise UsageError(
                    f"{data._store.path} does not have the features of the training table.\n"
                    "Give the table itself, or pack it with --like and the training pack."
                )
            spec = table.spec
            origin = source.name if isinstance(source, Table) else data._store.path
            say(f"{count(len(data), 'row')} of {table.width:,} features in {origin}")

    def data(self, folder: RunFolder) -> list[Dataset]:
        return [
            source if isinstance(source, Dataset) else open(folder.path / name)
            for source, name in zip(self._sources, PACK_NAMES, strict=False)
        ]

    def card(self, data: Dataset, folder: RunFolder) -> dict[str, Any]:
        table = table_of(data._store)
        assert table is not None
        spec = table.spec
        facts = spec.metadata.get(spec.features.target, {})
        if not data.classes:
            self._job.refuse(("label_smoothing",), "a target that is a number")
        return {
            "task": "table",
            "model": self._job.model or "mlp",
            "classes": data.classes,
            "inputs": table.width,
            "hidden_layers": self._job.hidden_layers
            or (_LAYERS if self._job.model == TABULAR else _PLAIN_LAYERS),
            "target_scale": None if data.classes else [facts["mean"], facts["std"] or 1],
        }
