"""`forebay info`."""

from typing import Any

from forebay._system.sizes import format_size
from forebay._system.terminal import count, some
from forebay.cli.options import AsJson, Data
from forebay.cli.printing import say_json, say_rows


def _spread(least: int, most: int) -> str:
    return f"{least:,}" if least == most else f"{least:,} to {most:,}"


def _rows(facts: dict[str, Any]) -> dict[str, object]:
    rows: dict[str, object] = {"pack" if facts["packed"] else "folder": facts["path"]}
    rows["samples"] = f"{facts['samples']:,}"
    if counts := facts["class_counts"]:
        rows["classes"] = (
            f"{len(counts):,}, with {_spread(min(counts), max(counts))} samples each: "
            f"{some(facts['classes'], shown=6)}"
        )
    if facts["unlabelled"]:
        rows["unlabelled"] = f"{facts['unlabelled']:,}"
    rows["size"] = format_size(facts["bytes"])
    if not facts["packed"]:
        return rows
    rows["size"] = (
        f"{rows['size']} in {count(facts['shards'], 'shard')}, "
        f"from {format_size(facts['source_bytes'])}"
    )
    rows["fields"] = ", ".join(f"{name}: {kind}" for name, kind in facts["fields"].items())
    for part in ("frames", "height", "width"):
        if part in facts:
            rows[part] = _spread(facts[part]["min"], facts[part]["max"])
    if "max_error" in facts:
        rows["frames"] = f"{rows['frames']} a video, {facts['total_frames']:,} in all"
    if facts.get("max_error"):
        rows["max error"] = f"{facts['max_error']:g}"
    if "crop_indexed" in facts:
        whole = facts["samples"] - facts["crop_indexed"]
        rows["decoding"] = f"{facts['crop_indexed']:,} by their crop, {whole:,} whole"
    if facts["skipped"]:
        rows["skipped"] = f"{count(facts['skipped'], 'bad file')}, listed in skipped.jsonl"
    rows["format"] = f"version {facts['format_version']}"
    return rows


def info(path: Data, as_json: AsJson = False) -> None:
    """Show what a pack holds."""
    from forebay._system.remote import locate
    from forebay.data.stores.paths import open_store
    from forebay.data.summary import summarise

    facts = summarise(open_store(locate(path)))
    if as_json:
        say_json(facts)
    else:
        say_rows(_rows(facts))
