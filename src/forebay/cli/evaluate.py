from typing import Annotated

import typer

import forebay as fb
from forebay.cli.options import AsJson, Best, Device, LabelMap, Memory, NewData, Run, TenCrop
from forebay.cli.printing import say, say_json

Model = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="The run's package.module:factory. Naming it allows the import."
    ),
]


def evaluate(
    run: Run,
    data: NewData,
    model: Model = None,
    best: Best = False,
    label_map: LabelMap = None,
    ten_crop: TenCrop = None,
    memory: Memory = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Evaluate a run's model on labelled data."""
    from forebay._system.terminal import warn
    from forebay.data.tables.label_map import read_label_map
    from forebay.train.metrics import no_better_than_guessing, summary

    metrics = fb.evaluate(
        run,
        data,
        model=model,
        best=best,
        label_map=read_label_map(label_map),
        ten_crop=ten_crop,
        memory=memory,
        device=device,
    )
    if text := no_better_than_guessing(metrics):
        warn(text)
    if as_json:
        say_json(metrics)
    else:
        say(summary(metrics))
