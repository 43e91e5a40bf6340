from pathlib import Path
from typing import Annotated

import typer

from forebay._system.local_paths import local_path
from forebay.cli.options import AsJson
from forebay.cli.printing import say, say_json


def diagnose(
    path: Annotated[Path, typer.Argument(metavar="LOG", help="A training log, or a run folder.")],
    as_json: AsJson = False,
) -> None:
    """Explain from a training log why the run waited.

    Reads the logs of imagenet-multiGPU.torch, PyTorch's ImageNet example, timm, MMEngine and
    TensorFX, and forebay's metrics.jsonl.
    """
    from forebay.diagnosis.stored import read_report

    report = read_report(local_path(path, "LOG"))
    if as_json:
        say_json(report.to_dict())
    else:
        say(str(report))
