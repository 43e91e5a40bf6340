"""A table with a column of paths, as a source."""

from typing import Any

from forebay.data.sources.listing import Source
from forebay.data.sources.options import Options


def from_path_table(source: Any, options: Options, storage: Any) -> Source | None:
    return None
