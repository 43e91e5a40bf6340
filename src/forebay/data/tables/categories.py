"""Find the entry of a category, however a cell spells it."""

import re
from collections.abc import Sequence

from forebay.data.class_names import class_key, without_case
from forebay.data.tables import cells

_LONGEST_NAME = 100
_TRUTHS = (("true", "yes", "y", "t", "1"), ("false", "no", "n", "f", "0"))
_LEADING_ZEROS = re.compile(r"^0+(?=\d+$)")


def category_key(name: str) -> str:
    """The text that all spellings of one category share. Long text differs only by its case."""
    return class_key(name) if len(name) <= _LONGEST_NAME else without_case(name)


def is_yes_or_no(names: Sequence[str]) -> bool:
    """Whether one name means true and the other false."""
    found = [sum(name.lower() in words for name in names) for words in _TRUTHS]
    return len(names) == 2 and found == [1, 1]


class Categories:
    """The entries of one column. The closest spelling wins, and `unknown` comes last."""

    def __init__(self, entries: Sequence[str]) -> None:
        self.unknown = len(entries)
        names = list(map(cells.name_of, entries))
        self._exact = {name: at for given in (names, entries) for at, name in enumerate(given)}
        self._caseless = {without_case(name): at for at, name in enumerate(names)}
        self._keys = {category_key(name): at for at, name in enumerate(names)}
        self.has_digits = any(map(str.isdecimal, "".join(names)))
        for at, name in enumerate(names):
            # A spreadsheet drops the zeros in front of a code.
            self._keys.setdefault(_LEADING_ZEROS.sub("", name), at)
        if is_yes_or_no(names):
            for at, name in enumerate(names):
                words = next(words for words in _TRUTHS if name.lower() in words)
                self._keys |= dict.fromkeys([*words, *map(str.upper, words)], at)

    def find(self, cell: str) -> int:
        if cell in self._exact:
            return self._exact[cell]
        name = cells.name_of(cell)
        at = self._exact.get(name, self._caseless.get(without_case(name)))
        return self._keys.get(category_key(name), self.unknown) if at is None else at
