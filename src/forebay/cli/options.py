"""Arguments and flags that several commands have."""

from pathlib import Path
from typing import Annotated

import typer

Pack = Annotated[Path, typer.Argument(metavar="PACK", help="A pack.")]
Data = Annotated[Path, typer.Argument(metavar="PACK", help="A pack, or a folder of images.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
BatchSize = Annotated[int, typer.Option(min=1, help="Samples in a batch.")]
ImageSize = Annotated[int, typer.Option(min=1, help="The side of the square crop, in pixels.")]
ClipLength = Annotated[int, typer.Option(min=1, help="For videos, the frames in a clip.")]
Seed = Annotated[int, typer.Option(min=0, help="Decides the order and the augmentation.")]
Memory = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE", help="The memory budget, such as 8GB. [default: most of what is free]"
    ),
]
Workers = Annotated[int | None, typer.Option(min=0, help="Threads. [default: one for each CPU]")]
