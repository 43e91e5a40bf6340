"""The rule that decides whether two labels are spellings of one class.

Two labels are spellings of one class if they differ only in:

1. letter case, unless the label is a single letter, as in a dataset of handwritten letters;
2. accents that are stored apart, full-width letters, invisible characters or leftover markup;
3. the spaces, underscores or hyphen between two words;
4. quotation marks around the label, or a full stop, comma or semicolon after it.

Other signs tell classes apart, as in C and C++, or R and R'.
"""

import re
import unicodedata

from forebay._system.terminal import warn
from forebay.errors import DataError

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_MARKUP = re.compile(r"</?[a-z]+>|&nbsp;|\*\*", re.IGNORECASE)
_WORD_SEPARATOR = re.compile(r"(?<=[^\W_])(-|[\s_]+)(?=[^\W_])")
_QUOTES = "\"'`"
_BLANKS = frozenset({"na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?", "-"})


def is_one_line(text: str) -> bool:
    return not _CONTROL.search(text)


def without_case(name: str) -> str:
    """A name in lower case and with single spaces. A single letter keeps its case."""
    return name if len(name) == 1 else " ".join(name.casefold().split())


def class_key(name: str) -> str:
    """The text that all spellings of one class share."""
    visible = (_usual_width(letter) for letter in name if unicodedata.category(letter) != "Cf")
    text = _MARKUP.sub("", unicodedata.normalize("NFC", "".join(visible)))
    text = _WORD_SEPARATOR.sub(" ", text).strip().rstrip(".,; ")
    if text.startswith(tuple(_QUOTES)):
        text = text.strip(_QUOTES + " ").rstrip(".,; ")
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
    """The class names of one source. `remedy` says how to keep two spellings as two classes."""

    def __init__(self, remedy: str = "") -> None:
        self._remedy = remedy
        self._names: set[str] = set()
        self._by_key: dict[str, str] = {}
        self._by_stem: dict[str, str] = {}

    def add(self, name: str, location: str) -> str:
        """Record a name, and return the first spelling of its class."""
        first = self._by_key.setdefault(key := class_key(name), name)
        similar = self._by_stem.setdefault(key.rstrip(":!" + _QUOTES).casefold() or key, name)
        if first == name and class_key(similar).casefold() != key.casefold():
            warn(
                f"{location}: {similar!r} and {name!r} are taken as two classes. If they are one "
                "class, spell it one way."
            )
        return first

    def label(self, cell: str, location: str) -> int | str:
        """Read a cell as a class number or name, and refuse a second spelling of a class."""
        if not is_one_line(cell):
            raise DataError(
                f"{location}: the label {cell!r:.60} has a line break or a control "
                "character in it.\nRemove that, or close the quotation mark."
            )
        label = parse_label(unicodedata.normalize("NFC", cell))
        if isinstance(label, str) and label not in self._names:
            self._names.add(label)
            if (first := self.add(label, location)) != label:
                raise DataError(
                    f"{location}: the label {label!r} was {first!r} before.\n"
                    f"Spell each class one way. If they are two classes, {self._remedy}."
                )
            if label.lower() in _BLANKS:
                warn(f"{location}: {label!r} is taken as a class. For no label, write -1.")
        return label
