import contextlib
import dataclasses
import json
import math
import re
import time
from datetime import timedelta
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any

import typer

import forebay as fb
from forebay._system.sizes import format_size
from forebay._system.terminal import count, tell
from forebay.cli.options import LabelMap, Workers
from forebay.cli.printing import say
from forebay.data import split_names


def _parse_resize(text: str | None) -> int | tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d+)(?:\s*[x×, ]\s*(\d+))?", text.strip().lower())):
        raise typer.BadParameter(f"{text!r} is neither 256 nor 240x320.", param_hint="--resize")
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])


def _parse_bound(text: str | None) -> float | None:
    try:
        return None if text is None else float(Fraction(text))
    except (ValueError, ArithmeticError):
        raise typer.BadParameter(
            f"{text!r} is neither 0.0625 nor 1/16.", param_hint="--max-error"
        ) from None


def _parse_fields(text: str | None) -> Any:
    """Parse NAME=FROM pairs, or JSON, so that fields can be pasted from a Python error."""
    if text is None:
        return None
    with contextlib.suppress(ValueError):
        return json.loads(text)
    entries = [entry.partition("=") for entry in text.split(",") if entry.strip()]
    fields = {name.strip(): (source if sign else name).strip() for name, sign, source in entries}
    if len(fields) < len(entries):
        raise typer.BadParameter(f"{text!r} has one name twice.", param_hint="--fields")
    return fields


def _compared(packed: int, source: int) -> str:
    ratio = max(packed, source) / max(min(packed, source), 1)
    if round(ratio, 1) == 1:
        return "the same"
    return f"{ratio:,.1f}× {'smaller' if packed < source else 'larger'}"


def _estimate(source: object, options: dict[str, Any], workers: int | None, is_table: bool) -> None:
    from forebay._system.limits import available_memory, cpu_share
    from forebay.data.packing.estimate import estimate
    from forebay.data.packing.packer import is_plain_table
    from forebay.data.sources.catalogue import choose_source
    from forebay.data.sources.options import check_options

    checked = dataclasses.replace(check_options(**options), only_listing=True, skips=True)
    if is_table or (checked.target and is_plain_table(source, checked, None)):
        raise typer.BadParameter("There is no estimate for a table.", param_hint="--dry-run")
    samples, nbytes, estimates = estimate(choose_source(source, checked))
    memory, threads = available_memory(), min(workers or cpu_share(), cpu_share(), samples)
    if checked.in_place:
        taken = timedelta(seconds=math.ceil((estimates[0].seconds or 0) / threads))
        say(
            f"{count(samples, 'sample')}, {format_size(nbytes)}. The index would take about "
            f"{format_size(estimates[0].nbytes)}, and {taken} to write. Nothing was written."
        )
        return
    say(
        f"{count(samples, 'sample')}, {format_size(nbytes)}. "
        f"This machine has {format_size(memory)} of memory free."
    )
    heading = "video" if estimates[0].video else "max error"
    say(f"{heading:<11}{'size':>9}{'against source':>18}{'time':>10}  fits in memory")
    for row in estimates:
        bound = Fraction(row.max_error)
        name = str(bound) if bound.denominator <= 1024 else f"{row.max_error:g}"
        if not bound:
            name = "none" if options["resize"] else "lossless"
        if row.obstacle:
            say(f"{row.video:<11}{row.obstacle}")
            continue
        duration = (
            "" if row.seconds is None else str(timedelta(seconds=math.ceil(row.seconds / threads)))
        )
        fits = "yes" if row.nbytes <= memory else "no"
        say(
            f"{row.video or name:<11}{format_size(row.nbytes):>9}"
            f"{_compared(row.nbytes, nbytes):>18}{duration:>10}  {fits}"
        )
    say("These are estimates from a sample of the source. Nothing was written.")


def pack(
    sources: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE",
            help="A folder or archive of images, flow, frames or videos; WebDataset tars; Parquet "
            "files; JSON Lines; .npy files; YOLO's data.yaml; or a table.",
        ),
    ],
    dest: Annotated[str, typer.Argument(metavar="DEST", help="A new or empty folder, or a URL.")],
    split: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The split to pack, such as train, train+val or all."),
    ] = None,
    copy: Annotated[
        bool | None,
        typer.Option(
            "--copy/--no-copy",
            help="Copy the samples (the default for a new pack), or write only an index and read "
            "them from the source.",
        ),
    ] = None,
    update: Annotated[
        bool,
        typer.Option("--update", help="Update a finished pack with the changes in its source."),
    ] = False,
    resize: Annotated[
        str | None,
        typer.Option(
            metavar="SIDE|HxW",
            help="Shrink to this short side, or resize to HxW. Images become JPEG.",
        ),
    ] = None,
    tiles: Annotated[
        bool,
        typer.Option(
            "--tiles", help="Store lossless images and masks as tiles, for much faster crops."
        ),
    ] = False,
    max_error: Annotated[
        str | None,
        typer.Option(
            metavar="NUMBER", help="The largest error allowed in flow values, such as 1/16."
        ),
    ] = None,
    video: Annotated[
        str | None,
        typer.Option(
            metavar="frames|copy|h264",
            help="Store videos as separate frames, as they are encoded, or re-encoded (with loss) "
            "for fast clips. For video files the default is copy, or h264 with --resize or "
            "--fps.",
        ),
    ] = None,
    fps: Annotated[
        float | None, typer.Option(help="Resample video files to this frame rate.")
    ] = None,
    quality: Annotated[
        float | None,
        typer.Option(
            metavar="CRF",
            help="The h264 quality, from 1 to 51. Lower is better. [default: 26 or less]",
        ),
    ] = None,
    labels: Annotated[
        Path | None, typer.Option(metavar="CSV", help="A file with a key and a class on each row.")
    ] = None,
    target: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN",
            help="The column to predict. For images, repeat the flag for several columns.",
        ),
    ] = None,
    fields: Annotated[
        str | None,
        typer.Option(
            metavar="NAME=FROM,...",
            help="Make dict samples from these columns or file extensions, such as "
            "image=jpg,caption=txt.",
        ),
    ] = None,
    root: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="The folder that the paths in a table are relative to."),
    ] = None,
    annotations: Annotated[
        str | None, typer.Option(metavar="JSON", help="COCO's annotations for the images.")
    ] = None,
    masks: Annotated[
        str | None,
        typer.Option(
            metavar="DIR|PATTERN", help="The masks for a folder of images, paired by name."
        ),
    ] = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(
            metavar="NAME_OR_FOLDER",
            help="Tokenize rows of text, prompts and completions, or chats with this tokenizer.",
        ),
    ] = None,
    like: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Encode a table with the features of this pack or model folder."
        ),
    ] = None,
    label_map: LabelMap = None,
    frames: Annotated[
        bool, typer.Option("--frames", help="Treat each folder of images as one video.")
    ] = False,
    flow: Annotated[
        bool | None,
        typer.Option("--flow/--no-flow", help="Whether two-channel .npy frames are optical flow."),
    ] = None,
    allow_gaps: Annotated[
        bool, typer.Option("--allow-gaps", help="Accept gaps in the frame numbers.")
    ] = False,
    classes: Annotated[
        str | None,
        typer.Option(metavar="A,B,...", help="The class names, in the order of their numbers."),
    ] = None,
    exif_rotate: Annotated[
        bool | None,
        typer.Option(
            "--exif-rotate/--no-exif-rotate",
            help="Rotate photos upright (the default), or keep their pixels as stored.",
        ),
    ] = None,
    on_error: Annotated[
        str,
        typer.Option(
            metavar="raise|skip",
            help="Stop at a bad file or table row, or skip it and list it in skipped.jsonl.",
        ),
    ] = "raise",
    max_errors: Annotated[
        int | None,
        typer.Option(min=0, help="The most files or rows to skip. [default: 1%, at least 20]"),
    ] = None,
    workers: Workers = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Write the shards on this Ray cluster.")
    ] = None,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run", help="Estimate the size and time without packing. Not for tables."
        ),
    ] = False,
) -> None:
    """Pack a dataset for fast loading. Run it again to resume after an interruption."""
    source = sources[0] if len(sources) == 1 else sources
    if len(sources) > 1 and split is None:
        # Unlike a list in Python, these names may come from a pattern that the shell expanded.
        split_names.choose(split_names.of_files(sources), None, "The list of files")
    names = map(str.strip, (classes or "").split(","))
    options: dict[str, Any] = {
        "split": split,
        "resize": _parse_resize(resize),
        "tiles": tiles,
        "max_error": _parse_bound(max_error),
        "labels": labels,
        "classes": None if classes is None else [name for name in names if name],
        "frames": frames,
        "flow": flow,
        "allow_gaps": allow_gaps,
        "exif_rotate": exif_rotate,
        "fields": _parse_fields(fields),
        "target": target or None,
        "root": root,
        "annotations": annotations,
        "masks": masks,
        "video": video,
        "fps": fps,
        "quality": quality,
        "tokenizer": tokenizer,
    }
    table: dict[str, Any] = {"like": like, "label_map": label_map}
    if dry_run:
        if update:
            raise typer.BadParameter("There is no estimate for an update.", param_hint="--dry-run")
        _estimate(source, options | {"in_place": copy is False}, workers, any(table.values()))
        return
    started = time.perf_counter()
    from forebay.data.packing.ray_executor import RayExecutor
    from forebay.data.stores.in_place import InPlacePack

    options |= {"on_error": on_error, "max_errors": max_errors, "workers": workers}
    options |= {"copy": copy, "update": update}
    with RayExecutor(ray) if ray else contextlib.nullcontext() as executor:
        try:
            data = fb.pack(source, dest, executor=executor, **options, **table)
        except KeyboardInterrupt:
            tell("Stopped. Run again to go on.")
            raise
    classes = f" in {count(len(data.classes), 'class', 'classes')}" if data.classes else ""
    size = format_size(data.nbytes)
    if isinstance(store := data._store, InPlacePack):
        source_size = format_size(store.manifest.source.bytes)
        size = f"{format_size(store.own_bytes)} of index for {source_size} in {store.root}"
    say(
        f"{dest} holds {count(len(data), 'sample')}{classes}: "
        f"{size}, in {time.perf_counter() - started:.1f} s."
    )
