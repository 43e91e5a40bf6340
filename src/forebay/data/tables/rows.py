"""Split delimited text into rows of cells, for tables, label files and list files alike."""

import csv
import io
from collections.abc import Iterator

# In order of preference: an earlier separator is less likely to occur inside a cell.
SEPARATORS = "\t;|,"

Row = tuple[int, list[str]]


def split_rows(text: str, separator: str) -> Iterator[Row]:
    """The rows that are not empty, each with its line."""
    # The limit is global to the process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    line = 1
    for cells in reader:
        if any(cells := [cell.strip() for cell in cells]):
            yield line, cells
        line = reader.line_num + 1
