"""Convert an Arrow column to numbers or to category names, however its cells are written."""

import re
import unicodedata
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from forebay._system.arrays import Array

NO_LABEL = frozenset({"", "?", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "null", "NULL"})

NO_NUMBER = sorted({*map(str.lower, NO_LABEL), "-", "--", ".", "none", "nat", "\\n"})
_PLAIN = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_SIGNS = "[$€£¥₹%]"
_SPACES = "[ \u00a0\u202f'\u2019]"
AMBIGUOUS = r"[^\w.,]*\d{1,3}[.,]\d{3}[^\w.,]*"
PADDED_DECIMAL = r"^0\d+\.\d+$"
"""A code such as 038.9, unless it is an amount of fixed width."""
_INTEGER = re.compile(r"(-?\d+)[.,]0{1,2}")


def _only_decimal(mark: str, separator: str) -> re.Pattern[str]:
    """A pattern for numbers in which `mark` cannot be the thousands separator."""
    return re.compile(
        rf"[^\w.,]*(\d+[{mark}](\d{{1,2}}|\d{{4,}})|(0|\d{{4,}})[{mark}]\d+"
        rf"|\d{{1,3}}(([{separator}]|{_SPACES})\d{{3}})+[{mark}]\d+|\d{{1,3}}([{separator}]\d{{3}}){{2,}})"
        r"([eE][-+]?\d+)?[^\w.,]*"
    )


_MARKS = {".": _only_decimal(".", ","), ",": _only_decimal(",", ".")}


def decimal_mark(cells: list[str]) -> str | None:
    """The decimal mark of these cells, or `None` if they show neither mark or both."""
    shown = [mark for mark, pattern in _MARKS.items() if any(map(pattern.fullmatch, cells))]
    return shown[0] if len(shown) == 1 else None


def any_is(column: Any, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(column, f"^({pattern})$")).as_py())


def shown_marks(column: Any) -> set[str]:
    return {mark for mark, pattern in _MARKS.items() if any_is(column, pattern.pattern)}


def may_need_other_mark(column: Any, mark: str | None) -> bool:
    """Whether a cell of this text shows that `mark` is wrong, or would be misread if it were."""
    data = column.buffers()[2]
    # Most columns have neither byte, and this is far quicker than a pattern.
    if data is None or not any((np.frombuffer(data, np.uint8) == byte).any() for byte in b".,"):
        return False
    return any_is(column, f"{AMBIGUOUS}|{_MARKS['.' if mark == ',' else ','].pattern}")


def is_typed(column: Any) -> bool:
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    return any(is_kind(column.type) for is_kind in kinds)


def as_text(column: Any) -> Any:
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
    return pc.utf8_trim_whitespace(pc.fill_null(column.cast(pa.string()), ""))


def as_numbers(column: Any, mark: str | None) -> Array:
    """Return float64, with NaN for a missing value and infinity for a non-numeric cell."""
    if is_typed(column):
        return _floats(column.cast(pa.float64(), safe=False))
    text = as_text(column)
    missing = pc.is_in(pc.ascii_lower(text), pa.array(NO_NUMBER))
    text = pc.if_else(missing, None, text)
    if mark == "?":
        unclear = pc.match_substring_regex(text, r"^[^\w.,]*[1-9]\d?\d?\.\d{3}[^\w.,]*$")
        text, mark = pc.if_else(unclear, "inf", text), None
    if mark != ",":
        try:
            return _floats(text.cast(pa.float64()))
        except pa.ArrowInvalid:
            pass
    encoded = text.dictionary_encode()
    values = np.append(_parse(encoded.dictionary, mark), np.nan)
    return values[pc.fill_null(encoded.indices, -1).to_numpy()]  # type: ignore[no-any-return]


def _floats(column: Any) -> Array:
    return np.array(column.to_numpy(zero_copy_only=False), np.float64)


def _parse(text: Any, mark: str | None) -> Array:
    percent = pc.ends_with(text, "%").to_numpy(zero_copy_only=False)
    for pattern, replacement in (
        (f"{_SPACES}?{_SIGNS}{_SPACES}?", ""),
        (r"^\((.*)\)$|^[\x{2010}-\x{2013}\x{2212}](.*)$|^(.*\d[.,]\d+)-$", r"-\1\2\3"),
    ):
        text = pc.replace_substring_regex(text, pattern, replacement)
    groups = _SPACES + {".": "|,", ",": r"|\.", None: ""}[mark]
    grouped = pc.match_substring_regex(text, rf"^[-+]?\d{{1,3}}(({groups})\d{{3}})+([.,]\d*)?$")
    text = pc.if_else(grouped, pc.replace_substring_regex(text, groups, ""), text)
    if mark == ",":
        text = pc.replace_substring(pc.replace_substring(text, ".", "!"), ",", ".")
    valid = pc.if_else(pc.match_substring_regex(text, _PLAIN), text, "inf")
    return _floats(valid.cast(pa.float64())) / np.where(percent, 100, 1)


def has_codes(column: Any) -> bool:
    """Whether any cell is digits with a leading zero, like a code and unlike a quantity."""
    return not is_typed(column) and bool(
        pc.any(pc.match_substring_regex(as_text(column), r"^0\d+$")).as_py()
    )


def as_spellings(column: Any) -> tuple[list[str], Array]:
    """Return the distinct cells as they are written, and each row's index among them."""
    encoded = as_text(column).dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def as_names(column: Any) -> tuple[list[str], Array]:
    """Return the name of each distinct cell, and each row's index among them."""
    spellings, codes = as_spellings(column)
    return list(map(name_of, spellings)), codes


def no_labels(label_map: Mapping[str, str]) -> frozenset[str]:
    """The cells that mean no label. One that the label map gives as itself is a class."""
    return frozenset(name for name in NO_LABEL if not name or label_map.get(name) != name)


def is_none_of(column: Any, names: frozenset[str], renamed: Mapping[str, str]) -> Array:
    """Which cells are not among `names`, once they are `renamed`."""
    spelled = sorted(name for name in {*names, *renamed} if renamed.get(name, name) in names)
    if set(spelled) - names:  # Only then can the spelling of a number or an accent matter.
        distinct, codes = as_names(column)
        return np.isin(distinct, spelled, invert=True)[codes]
    is_listed = pc.is_in(as_text(column), pa.array(spelled, pa.string()))
    return ~np.asarray(is_listed.to_numpy(zero_copy_only=False))


def name_of(cell: object) -> str:
    """Normalize a cell's spelling: 1.0 becomes 1, and accents are composed."""
    text = unicodedata.normalize("NFC", str(cell).strip())
    return match[1] if (match := _INTEGER.fullmatch(text)) else text


def plain_number(name: str) -> str:
    """Rewrite +1, 1e0 and 1.0000 as 1. A code such as 01, or any other name, is unchanged."""
    text = name.replace("\u2212", "-")
    if re.fullmatch(r"[-+]?(0|[1-9]\d{0,17})(\.0{0,2}|\.0{4,}|(\.\d+)?[eE][-+]?\d\d?)?", text):
        number = Decimal(text)
        return str(int(number)) if number == int(number) else name
    return name
