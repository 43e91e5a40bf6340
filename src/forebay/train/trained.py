import contextlib
import functools
import os
import shlex
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from forebay._system.local_paths import local_path
from forebay._system.options import check_int
from forebay._system.sizes import Size
from forebay._system.terminal import warn
from forebay.data.dataset import Dataset, open
from forebay.data.packing.packer import is_table
from forebay.data.stores.rows import as_rows, table_of
from forebay.data.tables.encoder import RowEncoder
from forebay.data.tables.expander import Expander
from forebay.data.tables.label_map import read_label_map
from forebay.data.tables.table import Table
from forebay.errors import DataError, UsageError
from forebay.loader.loader import Loader
from forebay.loader.view import view_of
from forebay.memory.budget import Budget, as_budget
from forebay.memory.streams import find_device
from forebay.train.batches import ModelAdapter, logits_of, without_indices
from forebay.train.criterion import Criterion
from forebay.train.decoding import as_trained, loader_as_trained
from forebay.train.evaluation import Evaluation, has_views, output_of
from forebay.train.keys import in_dataset_order, with_keys
from forebay.train.loss_calls import outputs_for
from forebay.train.metrics import THRESHOLD
from forebay.train.modes import evaluating
from forebay.train.run_folder import BEST_NAME, WEIGHTS_NAME, of_model, read_card
from forebay.train.state_file import read_state
from forebay.train.targets import check_alike, loss_of
from forebay.train.tasks.images import open_images, read_targets
from forebay.train.tasks.models import TABULAR, build_model, is_factory, table_spec
from forebay.train.tasks.presets import Preset
from forebay.train.tasks.tables import for_embeddings
from forebay.train.tensors import Loss, class_numbers, classes_of, default_loss, device_of
from forebay.train.token_batches import check_whole_samples, places_in_last, samples_in_last

_USUAL_LOSSES = ("default_loss", "cross_entropy", "CrossEntropyLoss")
_NEEDS_LOADER = "fb.fit does not keep a loader's transform. Pass a loader as the data."
_IMAGES_A_BATCH, _ROWS_A_BATCH = 64, 4096


class _Trained:
    """Loads a run's model, and prepares new data as that model expects it."""

    def __init__(
        self,
        run: str | os.PathLike[str],
        model: nn.Module | str | None,
        best: bool,
        device: Any,
        memory: Budget | Size | None,
        batch_size: int | None,
        ten_crop: bool | None,
    ) -> None:
        self._size = None if batch_size is None else check_int("batch_size", batch_size, 1)
        self._ten_crop = ten_crop
        self._folder, self.budget = local_path(run, "The run folder"), as_budget(memory)
        self.card = card = read_card(self._folder)
        self.classes: list[str] = card.get("classes", [])
        self.outputs: str = card.get("outputs") or outputs_for(card.get("loss", ""))
        if not isinstance(model, nn.Module) and not card.get("model"):
            raise UsageError(
                f"{run} was trained by fb.fit on a model of your own.\n"
                "Call fb.evaluate or fb.predict with one like it as model=."
            )
        if model is None and is_factory(name := str(card["model"])):
            raise UsageError(
                f"The model of {run} is built by {name!r}, and a run folder imports no code by "
                f"itself.\nIf you trust that code, pass --model {shlex.quote(name)} "
                f"(model={name!r} in Python)."
            )
        if best and not (self._folder / BEST_NAME).exists():
            raise UsageError(f"{run} has no best weights, as it was never evaluated.")
        path = self._folder / BEST_NAME if best else of_model(self._folder, WEIGHTS_NAME)
        weights = read_state(path)
        if isinstance(model, nn.Module):
            self.model = model if device is None else model.to(find_device(device))
        else:
            built = build_model(card | {"model": model or card["model"]})
            self.model = built.to(find_device(device))
        try:
            self.model.load_state_dict(weights)
        except RuntimeError as error:
            raise DataError(f"The weights in {run} do not fit the model: {error}") from None

    def is_table(self, data: Any) -> bool:
        if (has_rows := is_table(data)) and self._ten_crop:
            raise UsageError("Ten crops do not apply to a table.")
        return has_rows

    def _expander(self) -> Expander:
        if (task := self.card.get("task", "")) != "table":
            wanted = {"clips": "a pack of videos", "images": "a folder or a pack"}
            hint = f" Give it {wanted[task]}." if task in wanted else ""
            raise UsageError(f"{self._folder} was not trained on a table.{hint}")
        return Expander.of(table_spec(self.card), embeds=self.card.get("model") == TABULAR)

    def rows(
        self, data: Any, label_map: Mapping[str, str], *, labelled: bool
    ) -> Iterator[tuple[Any, ...]]:
        """Batches of a table's features, targets and keys."""
        if self.card.get("has_transform"):
            raise UsageError(_NEEDS_LOADER)
        expand, table = self._expander(), Table(data, self.budget.nbytes)
        size = self._size or max(min(_ROWS_A_BATCH, self.budget.nbytes // 64 // expand.width), 1)
        for encoded in RowEncoder(expand.spec, label_map).encode(table, labelled=labelled):
            for start in range(0, len(encoded.x), size):
                parts = (
                    p if p is None else p[start : start + size] for p in (encoded.y, encoded.keys)
                )
                yield expand(encoded.x[start : start + size]), *parts
        for note in table.notes:
            warn(note)

    def loader(self, data: Any, *, labelled: bool) -> contextlib.AbstractContextManager[Any]:
        size, ten_crop = self._size, self._ten_crop
        if not isinstance(data, str | os.PathLike | Dataset):
            if size or ten_crop:
                raise UsageError("batch_size and ten_crop go with data, and not with a loader.")
            return loader_as_trained(data, self.card)
        data, transform = data if isinstance(data, Dataset) else open(data), None
        if "preprocessing" in self.card:
            data = open_images(data, labelled=labelled)
            if data._store.spec.fields[0].timed != (self.card["task"] == "clips"):
                raise UsageError(f"{self._folder} was trained on {self.card['task']}.")
            crops = {} if ten_crop is None else {"ten_crop": ten_crop}
            transform = Preset(**self.card["preprocessing"] | crops).for_network(data, train=False)
        elif not as_rows(data._store) or self.card.get("has_transform"):
            raise UsageError(_NEEDS_LOADER)
        elif (
            self.card.get("task")
            and getattr(table_of(data._store), "spec", None) != self._expander().spec
        ):
            raise UsageError(f"{data._store.path} has other features. Give the table itself.")
        elif self.card.get("model") == TABULAR:
            data = for_embeddings(data)
        size = size or (_IMAGES_A_BATCH if transform else _ROWS_A_BATCH)
        options: dict[str, Any] = {"device": device_of(self.model), "rank": 0, "world_size": 1}
        options |= as_trained(data, self.card)
        return Loader(batch_size=size, transform=transform, memory=self.budget, **options)


def evaluate(
    run: str | os.PathLike[str],
    data: Any,
    *,
    model: nn.Module | str | None = None,
    loss: Loss | None = None,
    best: bool = False,
    label_map: Mapping[Any, Any] | None = None,
    ten_crop: bool | None = None,
    batch_size: int | None = None,
    memory: Budget | Size | None = None,
    device: Any = None,
) -> dict[str, float]:
    """Evaluate a run's model, and return the metrics as in an `eval` line of `metrics.jsonl`.

        fb.evaluate("run", "test.csv")["accuracy"]

    Args:
        data: A table, a DataFrame, a folder, a pack, a `Dataset`, or a loader.
        model: For an `fb.fit` run, the model to load the weights into. For a run that used
            `package.module:factory`, pass that name again to allow the import.
        loss: The `loss` that was passed to `fb.fit`, if any.
        best: Use the weights with the best evaluation instead of the last weights.
        label_map: A mapping from other spellings of labels to their classes.
        ten_crop: Average over ten crops of each image. The default is the run's setting.
    """
    trained = _Trained(run, model, best, device, memory, batch_size, ten_crop)
    renamed = trained.card.get("label_map", {}) | read_label_map(label_map)
    loss = loss or loss_of(trained.card)
    if loss is None and (name := trained.card.get("loss", _USUAL_LOSSES[0])) not in _USUAL_LOSSES:
        raise UsageError(f"{run} was trained with the loss {name}. Pass it as loss=.")
    criterion = Criterion(loss or default_loss, trained.outputs)
    if trained.is_table(data):
        batches = trained.rows(data, renamed, labelled=True)
        return Evaluation(batches, criterion).run(trained.model)
    if "preprocessing" in trained.card and isinstance(data, str | os.PathLike | Dataset):
        data = open_images(data, labelled=True)
        check_alike(trained.card, data, read_targets(data, trained.budget), renamed)
    with trained.loader(data, labelled=True) as loader:
        renumber = class_numbers(trained.classes, classes_of(loader), renamed)
        return Evaluation(loader, criterion, renumber).run(trained.model)


def predict(
    run: str | os.PathLike[str],
    data: Any,
    *,
    model: nn.Module | str | None = None,
    best: bool = False,
    ten_crop: bool | None = None,
    batch_size: int | None = None,
    memory: Budget | Size | None = None,
    device: Any = None,
) -> Iterator[dict[str, Any]]:
    """Predict with a run's model, one dict per sample. The arguments are as in `fb.evaluate`.

        predictions = list(fb.predict("run", frame))

    Each dict has a `key`: the image's path, the table's key column, or the row number from 0.
    Regression adds `value`. Classification adds `label`, and `scores` with each class's
    probability. With a multi-label loss the scores are independent probabilities, and a `forebay
    train` run also lists those above 0.5 in `labels`.

    Predictions come in the loader's order, or in the dataset's order if the loader groups samples
    by size without shuffling. With `max_tokens=` or `pack_to=`, a prediction covers only the
    sample's own tokens, without padding.
    """
    trained = _Trained(run, model, best, device, memory, batch_size, ten_crop)
    if trained.is_table(data):
        rows = trained.rows(data, {}, labelled=False)
        return _predictions(trained, contextlib.nullcontext(rows), is_table=True)
    if view := view_of(data):
        check_whole_samples(view, data.dataset)
    return _predictions(trained, trained.loader(data, labelled=False), is_table=False)


def _predictions(
    trained: _Trained, source: contextlib.AbstractContextManager[Any], *, is_table: bool
) -> Iterator[dict[str, Any]]:
    with source as batches:
        keyed = (
            ((batch[:1], batch[2], None) for batch in batches) if is_table else with_keys(batches)
        )
        view, outputs = view_of(batches), _outputs(trained, batches, keyed)
        if view and view.rule.grouped_by and not view.rule.shuffle:
            outputs = in_dataset_order(outputs)
        for _, (key, answer) in outputs:
            yield {"key": key, **answer()}


def _outputs(
    trained: _Trained, loader: Any, keyed: Iterator[tuple[Any, Any, Any]]
) -> Iterator[tuple[int, Any]]:
    """Yield each sample's index, with its key and a function that gives its answer."""
    model, adapter, done = trained.model, ModelAdapter(trained.model), 0
    view, views = view_of(loader), has_views(loader)
    for given, keys, indices in keyed:
        batch = without_indices(given, view)
        inputs = adapter.split(batch, labelled=False, samples=samples_in_last(view))
        if not inputs.size:  # A rank may get no sample of the last step.
            continue
        places = places_in_last(view, batch) if view and view.rule.token_limit else None
        if places is None and (inputs.is_packed or (keys and len(keys) != inputs.size)):
            raise UsageError(
                f"The loader made a batch of {inputs.size} from "
                f"{len(keys) if keys else 'more'} samples, so the answers cannot be given their "
                "keys.\nPredict with a collate function that keeps each sample, in order."
            )
        with evaluating(model, "float32"):
            scores = logits_of(output_of(model, adapter, inputs, views, trained.outputs))
        has_classes = scores.ndim > 2 and not trained.outputs and scores.numel() != len(scores)
        axis = adapter.class_axis(inputs, scores) if has_classes else 1
        answers: list[Callable[[], dict[str, Any]]]
        if places and (inputs.is_packed or scores.ndim > 2):
            # As Python's lists, the scores of an answer that must wait would take far more memory.
            is_last = has_classes and axis == 1  # The tokens are on the other axis.
            parts = [
                scores[None, row, :, at] if is_last else scores[None, row, at] for row, at in places
            ]
            answers = [functools.partial(_answer, part, trained, axis) for part in parts]
        else:
            answers = [answer.copy for answer in _answers(scores, trained, axis)]
        positions = range(done, done + len(answers))
        pairs = zip(keys or positions, answers, strict=True)
        yield from zip(positions if indices is None else indices, pairs, strict=True)
        done += len(answers)


def _answer(scores: Tensor, trained: _Trained, axis: int) -> dict[str, Any]:
    return next(_answers(scores, trained, axis))


def _answers(scores: Tensor, trained: _Trained, axis: int) -> Iterator[dict[str, Any]]:
    classes, outputs = trained.classes, trained.outputs
    has_labels = "targets" in trained.card and outputs == "logits"
    if has_labels:
        scores = scores.reshape(len(scores), -1)
    elif scores.numel() == len(scores):
        if outputs != "logits" and "logits" not in trained.card.get("loss", "").lower():
            return ({"value": value} for value in scores.reshape(-1).tolist())
        scores, outputs = nn.functional.pad(scores.reshape(-1, 1), (1, 0)), ""
    if outputs == "numbers":
        return ({"value": values} for values in scores.tolist())
    chances = scores.float()
    if outputs != "probabilities":
        chances = chances.sigmoid() if outputs == "logits" else chances.softmax(axis)

    def name(number: int | list[Any]) -> Any:
        if isinstance(number, list):  # There is a class for each token or pixel.
            return list(map(name, number))
        return classes[number] if number < len(classes) else number

    def present(row: list[float]) -> dict[str, Any]:
        return {"labels": [name(at) for at, chance in enumerate(row) if chance > THRESHOLD]}

    pairs = zip(scores.argmax(axis).tolist(), chances.tolist(), strict=True)
    return (
        {"label": name(top), **(present(row) if has_labels else {}), "scores": row}
        for top, row in pairs
    )
