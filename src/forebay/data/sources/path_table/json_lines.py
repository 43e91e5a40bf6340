"""Read a JSON Lines file, such as Hugging Face's metadata.jsonl, as an Arrow table."""

import json
from typing import Any

import pyarrow as pa

from forebay._system.remote import Location
from forebay._system.sizes import GIB
from forebay.errors import DataError

_MOST_BYTES = GIB


def read_json_lines(path: Location) -> tuple[Any, set[str]]:
    """The table, and the names of its columns of text. Lists and objects stay JSON text."""
    if path.stat().st_size > _MOST_BYTES:
        raise DataError(f"{path} is larger than the limit of 1 GiB.\nSave it as CSV or Parquet.")
    rows = []
    for number, line in enumerate(path.read_bytes().splitlines(), start=1):
        if not line.strip():
            continue
        try:
            rows.append(row := json.loads(line))
            if not isinstance(row, dict):
                raise ValueError("it is another kind of value")
        except (ValueError, RecursionError) as error:
            raise DataError(
                f"{path}, line {number} is not a JSON object: {error}.\n"
                "Write one object on each line, as UTF-8."
            ) from None
    if not any(rows):
        raise DataError(f"{path} has no rows.")
    columns, texts = {}, set()
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        if all(isinstance(value, str | None) for value in values):
            texts.add(name)
        cells = [
            value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)
            for value in values
        ]
        try:
            columns[name] = pa.array(cells, pa.string())
        except UnicodeEncodeError as error:
            raise DataError(
                f"In {path}, {error.object!r:.100} has half of a character.\nFix that text."
            ) from None
    return pa.table(columns), texts
