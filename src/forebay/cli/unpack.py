from pathlib import Path
from typing import Annotated

import typer

from forebay._system.local_paths import local_path
from forebay._system.terminal import count
from forebay.cli.options import Pack, Root
from forebay.cli.printing import say


def unpack(
    path: Pack,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    root: Root = None,
) -> None:
    """Extract the files in a pack, byte for byte."""
    from forebay._system.remote import locate
    from forebay.data.packing import unpacker
    from forebay.data.stores.paths import open_pack

    folder = local_path(folder, "DIR")
    files = unpacker.unpack(open_pack(locate(path), root=root), folder)
    say(f"Wrote {count(files, 'file')} to {folder}.")
