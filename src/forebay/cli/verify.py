import dataclasses

import typer

from forebay._system.terminal import count
from forebay.cli.options import AsJson, Pack, Root
from forebay.cli.printing import say, say_json
from forebay.errors import DataError

_SHOWN = 20


def verify(path: Pack, as_json: AsJson = False, root: Root = None) -> None:
    """Check every byte of a pack, or of the source that it reads in place."""
    from forebay._system.remote import locate
    from forebay.data.format import manifest
    from forebay.data.packing import verifier

    samples, faults = verifier.verify(location := locate(path), root)
    damaged = sum(fault.key is not None for fault in faults)
    if as_json:
        listed = [dataclasses.asdict(fault) for fault in faults]
        say_json({"ok": not faults, "samples": samples, "damaged": damaged, "faults": listed})
        raise typer.Exit(1 if faults else 0)
    if not faults:
        say(f"{location} is intact: {count(samples, 'sample')}, and every checksum matches.")
        return
    lines = [fault.problem for fault in faults[:_SHOWN]]
    if len(faults) > _SHOWN:
        lines.append(f"There are {len(faults) - _SHOWN:,} more, which --json lists.")
    if samples:
        remedy = "Copy the files named above again, or delete the pack and pack its source anew."
        if source := manifest.read_manifest(location).root:
            remedy = (
                f"If the source has moved from {source}, give its folder as --root. If it has "
                "changed, run forebay pack again with --update. If the pack's own files are "
                "damaged, delete it and pack anew."
            )
        lines.append(f"Damaged: {damaged:,} of {count(samples, 'sample')}. {remedy}")
    raise DataError("\n".join(lines))
