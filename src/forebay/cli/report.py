from pathlib import Path
from typing import Annotated

import typer

from forebay._system.local_paths import local_path
from forebay.cli.printing import say


def report(
    path: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, or a training log.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="The HTML file. [default: RUN/report.html, or LOG.html in this folder]",
        ),
    ] = None,
) -> None:
    """Write a run's diagnosis and charts as one HTML page."""
    from forebay.diagnosis.stored import PAGE_NAME, read_report

    path = local_path(path, "RUN")
    output = output or (path / PAGE_NAME if path.is_dir() else Path(f"{path.name}.html"))
    if output.suffix.lower() not in (".html", ".htm"):
        raise typer.BadParameter(f"{output} must end in .html.", param_hint="--output")
    diagnosis = read_report(path)
    diagnosis.save(output)
    say(f"{diagnosis}\nThe page is {output}.")
