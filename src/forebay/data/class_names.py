"""The rule that decides whether two labels are spellings of one class.

Two labels are spellings of one class if they differ only in:

1. letter case, unless the label is a single letter, as in a dataset of handwritten letters;
2. accents that are stored apart, full-width letters, invisible characters or leftover markup;
3. the spaces, underscores or hyphen between two words;
4. quotation marks around the label, or punctuation such as a full stop after it.

Other signs tell classes apart, as in C and C++, or R and R'.
"""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np

from forebay._system.arrays import Array
from forebay.errors import DataError

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_MARKUP = re.compile(r"</?[a-z]+>|&nbsp;|\*\*", re.IGNORECASE)
_WORD_SEPARATOR = re.compile(r"(?<=[^\W_])(-|[\s_]+)(?=[^\W_])")
_QUOTES = "\"'`"
_PUNCTUATION = ".,; "
# After a short name or a number, such a mark has a meaning, as in R', 15" and e4!.
_STRAY_MARK = re.compile(rf"(?<=[^\W\d_]{{3}})[:!{_QUOTES}]+$")
_BLANKS = frozenset({"na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?", "-"})
# These are classes where every other label has the same form, as NA has among EU and SA.
_CLASS_AMONG = {"NA": re.compile("[A-Z]{2}"), "Na": re.compile(".*"), "-": re.compile(".")}


def is_one_line(text: str) -> bool:
    return not _CONTROL.search(text)


def without_case(name: str) -> str:
    """A name in lower case and with single spaces. A single letter keeps its case."""
    return name if len(name) == 1 else " ".join(name.casefold().split())


def class_key(name: str) -> str:
    """The text that all spellings of one class share."""
    visible = (_usual_width(letter) for letter in name if unicodedata.category(letter) != "Cf")
    text = _MARKUP.sub("", unicodedata.normalize("NFC", "".join(visible)))
    text = _WORD_SEPARATOR.sub(" ", text).strip().rstrip(_PUNCTUATION)
    if text.startswith(tuple(_QUOTES)):
        text = text.strip(_QUOTES + " ").rstrip(_PUNCTUATION)
    text = _STRAY_MARK.sub("", text)
    return without_case(text if any(map(str.isalnum, text)) else name)


def _usual_width(letter: str) -> str:
    """NFKC on every letter would also make one class of 2 and its superscript."""
    has_other_width = unicodedata.decomposition(letter).startswith(("<wide>", "<narrow>"))
    return unicodedata.normalize("NFKC", letter) if has_other_width else letter


def parse_label(text: str) -> int | str:
    """A class number, if the text is a whole number as any program writes one, or else a name."""
    integer, point, fraction = text.replace(",", ".").partition(".")
    digits = integer[1:] if integer[:1] in ("+", "-") else integer
    is_number = digits.isdecimal() and len(digits) < 20 and not (point and fraction.strip("0"))
    return int(integer) if is_number else text


class Spellings:
    """The class names of one source. The names in `classes` are accepted as they are spelled."""

    def __init__(
        self, remedy: str = "list every class in classes=", classes: Iterable[str] | None = None
    ) -> None:
        """`remedy` says how the user can confirm that a doubtful label is a class."""
        self._remedy = remedy
        self._listed = {unicodedata.normalize("NFC", name): name for name in classes or ()}
        self._names: set[str] = set()
        self._by_key: dict[str, str] = {}
        self._blanks: dict[str, str] = {}
        """The labels that could stand for an empty cell, each with its first location."""

    def add(self, name: str) -> str:
        """Record a name, and return the first spelling of its class."""
        return self._by_key.setdefault(class_key(name), name)

    def label(self, cell: str, location: str) -> int | str:
        """Read a cell as a class number or name. Refuse a second spelling, or a mark like N/A."""
        if not is_one_line(cell):
            raise DataError(
                f"{location}: the label {cell!r:.60} has a line break or a control "
                "character in it.\nRemove that, or close the quotation mark."
            )
        label = parse_label(unicodedata.normalize("NFC", cell))
        if isinstance(label, int) or label in self._names:
            return label
        if label in self._listed:
            return self._listed[label]
        self._names.add(label)
        if (first := self.add(label)) != label:
            raise DataError(
                f"{location}: the label {label!r} was {first!r} before.\n"
                f"Spell each class one way. If they are two classes, {self._remedy}."
            )
        if label.lower() in _BLANKS:
            self._blanks[label] = location
        self._check_blanks(label)
        return label

    def _check_blanks(self, newest: str) -> None:
        for blank, location in self._blanks.items():
            form = _CLASS_AMONG.get(blank)
            if not (
                form and all(map(form.fullmatch, self._names if blank == newest else [newest]))
            ):
                raise DataError(
                    f"{location}: the label {blank!r} could be a class or a missing label.\n"
                    f"For no label, write -1. If it is a class, {self._remedy}."
                )


def merge_classes(lists: list[list[str]]) -> tuple[list[str], list[Array]]:
    """Merge lists of class names. Also return each list's new class numbers, followed by -1.

    Two classes of one list that share a name, as ImageNet's cranes do, stay two.
    """
    numbers: dict[tuple[str, int], int] = {}
    renumbered = []
    for names in lists:
        seen: dict[str, int] = {}
        merged = []
        for name in names:
            seen[name] = seen.get(name, 0) + 1
            merged.append(numbers.setdefault((name, seen[name]), len(numbers)))
        renumbered.append(np.array([*merged, -1], np.int64))
    return [name for name, _ in numbers], renumbered
