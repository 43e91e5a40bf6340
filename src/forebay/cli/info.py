from typing import Any

from forebay._system.sizes import format_size
from forebay._system.terminal import count, some
from forebay.cli.options import AsJson, Data, Root
from forebay.cli.printing import say, say_json

_UNITS = {"frames": "frames", "height": "high", "width": "wide"}


def _spread(least: int, most: int) -> str:
    return f"{least:,}" if least == most else f"{least:,} to {most:,}"


def _sizes(facts: dict[str, Any], name: str) -> str:
    if first := facts["first_arrays"].get(name):
        dtype, shape = first["dtype"], tuple(first["shape"])
        return f"{dtype}, of shape {shape} in the first sample" if shape else f"one {dtype}"
    return ", ".join(
        f"{_spread(sizes['min'], sizes['max'])} {_UNITS.get(part, f'{part} a sample')}"
        for part, sizes in facts["field_sizes"][name].items()
    )


def _field_lines(facts: dict[str, Any]) -> str:
    fields = facts["fields"]
    names, kinds = (max(map(len, texts)) for texts in (fields, fields.values()))
    return "\n".join(
        f"{name:<{names}}  {kind:<{kinds}}  {_sizes(facts, name)}".rstrip()
        for name, kind in fields.items()
    )


def _rows(facts: dict[str, Any]) -> dict[str, str]:
    rows: dict[str, str] = {"pack" if facts["packed"] else "folder": facts["path"]}
    rows["samples"] = f"{facts['samples']:,}"
    if counts := facts["class_counts"]:
        rows["classes"] = (
            f"{len(counts):,}, with {_spread(min(counts), max(counts))} samples each: "
            f"{some(facts['classes'], shown=6)}"
        )
    elif facts["classes"]:
        rows["classes"] = f"{len(facts['classes']):,}: {some(facts['classes'], shown=6)}"
    if facts["unlabelled"] and (counts or "label" in facts["fields"].values()):
        rows["unlabelled"] = f"{facts['unlabelled']:,}"
    rows["size"] = format_size(facts["bytes"])
    if not facts["packed"]:
        return rows
    source_size = format_size(facts["source_bytes"])
    if "root" in facts:
        rows["size"] = f"{format_size(facts['own_bytes'])} of index, for {source_size} in place"
        missing = "" if facts["root_exists"] is not False else ", which does not exist; see --root"
        rows["source"] = facts["root"] + missing
    else:
        rows["size"] += f" in {count(facts['shards'], 'shard')}, from {source_size}"
    rows["fields"] = _field_lines(facts)
    if "total_frames" in facts:
        rows["frames"] = f"{facts['total_frames']:,} in all"
    if "total_tokens" in facts:
        rows["tokens"] = f"{facts['total_tokens']:,} in all, padded with the id {facts['pad_id']}"
    if facts.get("max_error"):
        rows["max error"] = f"{facts['max_error']:g}"
    if psnr := facts.get("psnr"):
        rows["PSNR"] = "; ".join(
            f"{f'{name}: ' if len(psnr) > 1 else ''}{decibels['mean']:.1f} dB, "
            f"and {decibels['worst']:.1f} for the worst video"
            for name, decibels in psnr.items()
        )
    if "crop_indexed" in facts:
        uncropped = facts["samples"] - facts["crop_indexed"]
        rows["decoding"] = f"{facts['crop_indexed']:,} by their crop, {uncropped:,} whole"
    if facts["skipped"]:
        rows["skipped"] = f"{count(facts['skipped'], 'bad file')}, listed in skipped.jsonl"
    rows["format"] = f"version {facts['format_version']}"
    if facts["updates"]:
        rows["format"] += f", after {count(facts['updates'], 'update')}"
    return rows


def info(path: Data, as_json: AsJson = False, root: Root = None) -> None:
    """Show what a pack holds."""
    from forebay._system.remote import locate
    from forebay.data.stores.paths import open_store
    from forebay.data.summary import summarise

    facts = summarise(open_store(locate(path), root=root))
    if as_json:
        say_json(facts)
        return
    rows = _rows(facts)
    width = max(map(len, rows)) + 2
    for name, value in rows.items():
        text = value.replace("\n", "\n" + " " * width) if name == "fields" else value
        say(f"{name:<{width}}{text}")
