"""Arguments and flags that several commands have."""

from pathlib import Path
from typing import Annotated

import typer

Pack = Annotated[str, typer.Argument(metavar="PACK", help="A pack.")]
Data = Annotated[str, typer.Argument(metavar="PACK", help="A pack, or a folder of images.")]
Root = Annotated[
    str | None,
    typer.Option(
        metavar="DIR", help="For a --no-copy pack, the folder that its source has moved to."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
BatchSize = Annotated[int, typer.Option(min=1, help="The number of samples per batch.")]
ImageSize = Annotated[int, typer.Option(min=1, help="The side of the square crop, in pixels.")]
ClipLength = Annotated[int, typer.Option(min=1, help="The number of frames in a video clip.")]
Seed = Annotated[int, typer.Option(min=0, help="The seed for order and augmentation.")]
Memory = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE", help="The memory budget, such as 8GB. [default: most of the free memory]"
    ),
]
Workers = Annotated[
    int | None, typer.Option(min=0, help="The number of threads. [default: one per CPU]")
]
Device = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="The torch device. [default: the GPU if there is one, or cpu]"
    ),
]
Run = Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a training run.")]
NewData = Annotated[
    str, typer.Argument(metavar="DATA", help="A table, a pack, or a folder of images.")
]
Best = Annotated[bool, typer.Option("--best", help="Use the best weights instead of the last.")]
TenCrop = Annotated[
    bool | None,
    typer.Option(help="Average over ten crops of each image. [default: as in training]"),
]
LabelMap = Annotated[
    list[str] | None,
    typer.Option(
        metavar="OLD=NEW",
        help="Treat the label OLD as NEW. Repeat the flag, or pass JSON or a JSON file.",
    ),
]
