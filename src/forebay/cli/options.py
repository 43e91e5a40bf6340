"""Arguments and flags that several commands have."""

from pathlib import Path
from typing import Annotated

import typer

Pack = Annotated[str, typer.Argument(metavar="PACK", help="A pack.")]
Data = Annotated[str, typer.Argument(metavar="PACK", help="A pack, or a folder of images.")]
Root = Annotated[
    str | None,
    typer.Option(metavar="DIR", help="For a pack in place, where its source has moved to."),
]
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
Device = Annotated[
    str | None, typer.Option(metavar="NAME", help="[default: the GPU if there is one, or cpu]")
]
Run = Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a run.")]
NewData = Annotated[
    str, typer.Argument(metavar="DATA", help="A table, a pack, or a folder of images.")
]
Best = Annotated[bool, typer.Option("--best", help="Use the best weights, in place of the last.")]
TenCrop = Annotated[
    bool | None, typer.Option(help="Average ten crops of each image. [default: as in training]")
]
LabelMap = Annotated[
    list[str] | None,
    typer.Option(
        metavar="OLD=NEW", help="Read one label as another. Repeat it, or give JSON or a JSON file."
    ),
]
