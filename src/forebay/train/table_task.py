"""`forebay train` for tables: from files to packs, and what the model must know of them."""

from collections.abc import Callable
from typing import Any

from forebay._system.terminal import count
from forebay.data.dataset import Dataset, open
from forebay.data.format.manifest import digest
from forebay.data.packing.destination import is_finished
from forebay.data.packing.packer import is_table, pack_table
from forebay.data.stores.rows import table_of
from forebay.data.tables.inference import describe, infer
from forebay.data.tables.schema import TableSpec, read_given
from forebay.data.tables.table import Table
from forebay.errors import UsageError
from forebay.memory.budget import Budget
from forebay.train.job import IMAGE_OPTIONS, TABLE_OPTIONS, Job
from forebay.train.run_folder import PACK_NAMES, RunFolder

_HIDDEN_LAYERS = [200, 100, 20]
# As many as TensorFX takes by default. Ten epochs of a small table would be a handful of steps.
FEWEST_STEPS = 1000


class TableTask:
    shuffle: bool | str = "blocks"
    eval_batch_size = 8192

    def __init__(self, job: Job, budget: Budget, opened: Callable[[str], Dataset]) -> None:
        job.refuse(IMAGE_OPTIONS, "a table")
        self._job = job
        self._given = read_given(job.data_schema, job.data_metadata, job.data_features)
        self._sources: list[Table | Dataset] = [
            Table(path, budget.nbytes) if is_table(path) else opened(path)
            for path in filter(None, [job.data_train, job.data_eval])
        ]
        if isinstance(self._sources[0], Dataset):
            job.refuse(TABLE_OPTIONS[:4], "a table that is packed already")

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
        return {
            "task": "table",
            "model": self._job.model or "mlp",
            "classes": data.classes,
            "inputs": table.width,
            "hidden_layers": self._job.hidden_layers or _HIDDEN_LAYERS,
            "target_scale": None if data.classes else [facts["mean"], facts["std"] or 1],
        }
