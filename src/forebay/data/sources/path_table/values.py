"""Convert the other columns of a table of paths to classes, vectors, numbers or text."""

import contextlib
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from forebay._system.arrays import Array
from forebay._system.terminal import count
from forebay.data.class_names import Spellings
from forebay.data.labels import MOST_CLASSES, UNLABELLED, number
from forebay.data.sources.path_table.columns import TextColumn, as_fields
from forebay.data.tables.cells import has_codes
from forebay.errors import DataError

_TAG_SEPARATOR = re.compile(r"\s*[|;,]\s*")
_LIST_MARKS = "[]{}()'\" "
_TEXT_FIELD = re.compile(r"caption|(.*_)?text")
_FEW_CLASSES = 1000
_AS_QUANTITY = "If it is a quantity, name it in fields=, as anything but label or y."


def _refuse(column: TextColumn, faults: Array, problem: str) -> None:
    if len(rows := np.flatnonzero(faults)):
        others = f" ({count(len(rows), 'such row')})" if len(rows) > 1 else ""
        raise DataError(f"{column.cell(int(rows[0]))}{others} {problem}")


def _equals(column: TextColumn, *words: str) -> Array:
    return np.array(pc.is_in(pc.utf8_lower(column.text), pa.array(words, pa.large_string())))


def as_floats(column: TextColumn) -> Array:
    """A target as float32. No cell may be empty."""
    values = np.where(_equals(column, "true", "false"), _equals(column, "true"), column.numbers)
    _refuse(column, np.isnan(values), "leaves the target empty.\nFill it in, or delete the row.")
    _refuse(
        column,
        np.abs(values) > np.finfo(np.float32).max,
        "is not a number that float32 holds.\nSeveral targets must each be numbers. For classes "
        "by name, give one column as target.",
    )
    return values.astype(np.float32)


def as_target(column: TextColumn, classes: list[str] | None) -> tuple[Array, list[str]]:
    """Class numbers and their names, or else float32 and no names."""
    empty = "leaves the target empty.\nFill it in, or delete the row. -1 stands for no class."
    _refuse(column, _equals(column, ""), empty)
    values = column.numbers
    is_word = np.isinf(values)
    if classes is None and not is_word.any() and np.isfinite(values).any():
        _refuse(column, np.isnan(values), empty)
        if (values != np.rint(values)).any():
            return as_floats(column), []
        _check_class_numbers(column)
        return number(map(int, values), None)

    encoded = column.text.dictionary_encode()
    distinct, codes = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
    if classes is None:
        _refuse_tags(column, distinct)
        is_number = np.isfinite(values) & (values != UNLABELLED)
        _refuse(
            column,
            min(is_number, is_word, key=np.count_nonzero),
            "is in a column that mixes names and numbers.\nFix it. If each is the name of a "
            "class, list them all in classes=.",
        )
    firsts = np.unique(codes, return_index=True)[1].tolist()
    places = (column.places[row] for row in firsts)
    labels = list(map(Spellings(classes=classes).label, distinct, places))
    return number((labels[code] for code in codes), classes)


def _check_class_numbers(column: TextColumn) -> None:
    values = column.numbers
    _refuse(
        column,
        (values < UNLABELLED) | (values >= MOST_CLASSES),
        f"is not a class number from -1 (no class) to {MOST_CLASSES - 1:,}.\n{_AS_QUANTITY} If it "
        "is the name of a class, list them all in classes=.",
    )
    used, total = len(np.unique(values)), int(values.max()) + 1
    if total > max(_FEW_CLASSES, 10 * used):
        raise DataError(
            f"{column.cell(int(values.argmax()))} as a class number would make "
            f"{total:,} classes, with {used:,} in use.\nTo number them from 0, list them in "
            f"classes=. To keep the numbers, pass classes=range({total}). {_AS_QUANTITY}"
        )


def _refuse_tags(column: TextColumn, distinct: list[str]) -> None:
    """Refuse cells that are lists of tags, where each combination would become a class.

    Names such as "ace of spades" share words too, but none is another with a word added.
    """
    separator = next((it[0] for it in map(_TAG_SEPARATOR.search, distinct) if it), " ")
    split = str.split if separator == " " else _TAG_SEPARATOR.split
    tags = {cell: frozenset(tag.strip(_LIST_MARKS) for tag in split(cell)) for cell in distinct}
    combinations, vocabulary = set(tags.values()), frozenset[str]().union(*tags.values())
    shares_tags = len(vocabulary) < sum(map(len, combinations))
    for cell, own in tags.items():
        if len(own) < 2:
            continue
        is_joined = all(frozenset([tag]) in combinations for tag in own)
        extends_another = any(own - {tag} in combinations for tag in own)
        has_few_tags = len(vocabulary) < len(distinct) and (extends_another or separator != " ")
        is_list = cell.startswith("[") or (shares_tags and separator.strip() in ("|", ";"))
        if is_joined or has_few_tags or is_list:
            raise DataError(
                f"{column.cell(pc.index(column.text, cell).as_py())} looks like several tags.\n"
                "For a vector of tags, make a column of each, as pandas' "
                f"str.get_dummies({separator!r}) does, and list them in target=. If each of the "
                f"{len(distinct):,} combinations is a class, list them in classes=."
            )


def as_numbers(field: str, column: TextColumn) -> Array | None:
    """int64, or float32 with NaN for an empty cell. `None` for text, and for codes like 007."""
    values = column.numbers
    if _TEXT_FIELD.fullmatch(field) or np.isnan(values).all() or has_codes(column.text):
        return None
    if len(words := np.flatnonzero(np.isinf(values))):
        if len(words) < np.isfinite(values).sum():
            raise DataError(
                f"{column.cell(int(words[0]))} is not a number, though most of the column is.\n"
                "Fix the cell or leave it empty. To keep the column as text, give it a field whose "
                f"name ends in _text, as in {as_fields(**{f'{field}_text': column.name})}."
            )
        return None
    with contextlib.suppress(pa.ArrowInvalid):
        return np.array(column.text.cast(pa.int64()))
    is_integer = values == np.rint(values)
    # Long ids would be rounded.
    if np.nanmax(np.abs(values)) > (2**24 if (is_integer | np.isnan(values)).all() else 3e38):
        return values.astype(np.int64) if is_integer.all() and abs(values).max() < 2**53 else None
    return values.astype(np.float32)
