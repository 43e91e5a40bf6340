import contextlib
import csv
import io
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Annotated, Any

import typer

import forebay as fb
from forebay._system.atomic import write_output
from forebay._system.local_paths import local_path
from forebay._system.options import choice
from forebay._system.terminal import plain
from forebay.cli.evaluate import Model
from forebay.cli.options import Best, Device, Memory, NewData, Run, TenCrop
from forebay.errors import UsageError

_FORMULA = re.compile(r"(?![-+]?[\d.]+$)[-+=@]")


def _cell(value: Any) -> Any:
    """Text that a spreadsheet would take for a formula gets a quotation mark before it."""
    if not isinstance(value, str):
        return value
    return f"'{plain(value)}" if _FORMULA.match(value.lstrip()) else plain(value)


def _write_csv(predictions: Iterator[dict[str, Any]], classes: list[str], file: IO[str]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    for number, prediction in enumerate(predictions):
        has_values = isinstance(prediction.get("value"), list)
        numbers = prediction.pop("value" if has_values else "scores", [])
        if "labels" in prediction:
            prediction["labels"] = "; ".join(map(str, prediction["labels"]))
        if not number:
            names = (classes or range(len(numbers)))[: len(numbers)]
            heads = (f"{'value' if has_values else 'score'} {name}" for name in names)
            writer.writerow(map(_cell, [*prediction, *heads]))
        writer.writerow([*map(_cell, prediction.values()), *numbers])


@contextlib.contextmanager
def _text_file(path: Path | None) -> Iterator[IO[str]]:
    if path is None:
        yield sys.stdout
        return
    with write_output(path) as file:
        yield (text := io.TextIOWrapper(file, "utf-8", write_through=True))
        text.detach()


def predict(
    run: Run,
    data: NewData,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="The output file. [default: standard output]"
        ),
    ] = None,
    form: Annotated[
        str | None,
        typer.Option(
            "--format",
            metavar="jsonl|csv",
            help="The output format. [default: csv for FILE.csv, or jsonl]",
        ),
    ] = None,
    model: Model = None,
    best: Best = False,
    ten_crop: TenCrop = None,
    memory: Memory = None,
    device: Device = None,
) -> None:
    """Predict with a run's model: a key, a label and scores for each sample."""
    from forebay.train.run_folder import read_card

    run, output = local_path(run, "RUN"), output and local_path(output, "--output")
    form = form or ("csv" if output and output.suffix.lower() == ".csv" else "jsonl")
    choice("--format", form, ["jsonl", "csv"])
    if output and output.resolve() == Path(data).resolve():
        raise UsageError(f"{output} is the data. Write the predictions to another file.")
    predictions = fb.predict(
        run, data, model=model, best=best, ten_crop=ten_crop, memory=memory, device=device
    )
    with _text_file(output) as file:
        if form == "csv":
            _write_csv(predictions, read_card(run)["classes"], file)
        else:
            file.writelines(json.dumps(prediction) + "\n" for prediction in predictions)
