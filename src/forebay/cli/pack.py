"""`forebay pack`."""

import re
import time
from pathlib import Path
from typing import Annotated

import typer

import forebay as fb
from forebay._system.sizes import format_size
from forebay._system.terminal import count
from forebay.cli.options import Workers
from forebay.cli.printing import say


def _parse_resize(text: str | None) -> int | tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d+)(?:\s*[x×, ]\s*(\d+))?", text.strip().lower())):
        raise typer.BadParameter(f"{text!r} is neither 256 nor 240x320.", param_hint="--resize")
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])


def pack(
    sources: Annotated[
        list[str], typer.Argument(metavar="SOURCE", help="A folder of images, or WebDataset tars.")
    ],
    dest: Annotated[Path, typer.Argument(metavar="DEST", help="A new or empty folder.")],
    resize: Annotated[
        str | None,
        typer.Option(
            metavar="SIDE|HxW", help="Shrink to this short side or size, and store as JPEG."
        ),
    ] = None,
    classes: Annotated[
        str | None,
        typer.Option(metavar="A,B,...", help="The class names, in the order of their numbers."),
    ] = None,
    exif_rotate: Annotated[
        bool, typer.Option("--exif-rotate", help="Turn images as their EXIF orientation says.")
    ] = False,
    on_error: Annotated[
        str,
        typer.Option(metavar="raise|skip", help="Stop at a bad file, or leave it out and list it."),
    ] = "raise",
    max_errors: Annotated[
        int | None,
        typer.Option(min=0, help="How many files may be skipped. [default: 1%, at least 20]"),
    ] = None,
    workers: Workers = None,
) -> None:
    """Pack data for fast loading. Run it again to go on after a stop."""
    started = time.perf_counter()
    data = fb.pack(
        sources[0] if len(sources) == 1 else sources,
        dest,
        resize=_parse_resize(resize),
        classes=None if classes is None else [name.strip() for name in classes.split(",")],
        exif_rotate=exif_rotate,
        on_error=on_error,
        max_errors=max_errors,
        workers=workers,
    )
    say(
        f"{dest} holds {count(len(data), 'sample')} "
        f"in {count(len(data.classes), 'class', 'classes')}: "
        f"{format_size(data.nbytes)}, in {time.perf_counter() - started:.1f} s."
    )
