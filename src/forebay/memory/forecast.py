"""Predict which tensors are used next, assuming that training steps repeat.

Each use is matched with an earlier one: that after the last match while the two agree, and
otherwise the latest that followed the same two uses. What came after the match is expected again,
as far ahead as the two have agreed, so that a wrong guess fetches little.
"""

from collections.abc import Hashable, Iterator

_MOST_USES = 1 << 16


class Forecast:
    """A history of uses by name, which predicts the coming ones."""

    def __init__(self) -> None:
        self._forget()

    def _forget(self) -> None:
        self._names: list[Hashable] = []
        self._gaps: list[int] = []
        """The distance from each use to the next use of the same name."""
        self._last: dict[Hashable, int] = {}
        self._contexts: dict[tuple[Hashable, ...], int] = {}
        self._match: int | None = None
        self._agreed = 0

    def see(self, name: Hashable) -> int | None:
        """Note a use. Returns how many uses from now the next of this name is expected."""
        if len(self._names) == _MOST_USES:
            recent = self._names[_MOST_USES // 2 :]
            self._forget()
            for earlier in recent:
                self.see(earlier)
        names, now = self._names, len(self._names)
        names.append(name)
        self._gaps.append(0)
        if (last := self._last.get(name)) is not None:
            self._gaps[last] = now - last
        context = tuple(names[-3:])
        if self._match is not None and names[self._match + 1] == name:
            self._match, self._agreed = self._match + 1, self._agreed + 1
        else:
            self._match = self._contexts.get(context, last)
            self._agreed = len(context) if context in self._contexts else 0
        self._contexts[context] = self._last[name] = now
        return None if self._match is None else self._gaps[self._match]

    def coming(self, most: int) -> Iterator[Hashable]:
        if self._match is not None:
            yield from self._names[self._match + 1 : self._match + 1 + min(most, self._agreed)]
