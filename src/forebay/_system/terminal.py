"""What forebay shows on a terminal: text that stays text, and one live progress line."""

import re
import sys
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from forebay._credentials import redacted
from forebay.errors import ForebayWarning

# Control characters, the marks that reorder text, and the stand-ins for undecodable file names.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LOG_SECONDS = 30
_PACKAGE = str(Path(__file__).parents[1])


def plain(text: str) -> str:
    """Return `text` fit to show: without credentials, and with control characters spelled out."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], redacted(text))


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def some(names: Sequence[object], total: int | None = None, shown: int = 3) -> str:
    """The first few names, and how many more there are."""
    more = (len(names) if total is None else total) - min(len(names), shown)
    return ", ".join(map(str, names[:shown])) + (f" and {more:,} more" if more else "")


def tell(text: str, *, shown: bool = True) -> None:
    """Print on standard error, where no bar is live."""
    if shown:
        print(plain(text), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    """Issue a `ForebayWarning` from the line of the user's code that led here."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        level, frame = level + 1, frame.f_back
    warnings.warn(plain(message), ForebayWarning, stacklevel=level)


class Progress:
    """A live bar on standard error. Where that is a log file, a line every half minute."""

    def __init__(
        self, title: str, total: int | None, unit: str, done: int = 0, *, shown: bool = True
    ) -> None:
        from rich import console, progress

        self._console = console.Console(
            stderr=True, markup=False, highlight=False, emoji=False, quiet=not shown
        )
        self._live = self._console.is_interactive or self._console.is_jupyter
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=20),
            progress.TextColumn("{task.fields[text]}", markup=False),
            progress.TimeRemainingColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task(plain(title), total=total, completed=done, text="")
        self._title, self._total, self._unit, self._done = plain(title), total, unit, done
        self._shown = self._logged = time.monotonic()
        self.note = ""

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._live:
            self._bar.stop()

    def advance(self, amount: int = 1) -> None:
        self._done += amount
        now = time.monotonic()
        if now - self._shown < 0.1:
            return
        self._shown = now
        of_total = "" if self._total is None else f"/{self._total:,}"
        text = f"{self._done:,}{of_total} {self._unit}  {plain(self.note)}".rstrip()
        if self._live:
            self._bar.update(self._task, completed=self._done, text=text)
        elif now - self._logged >= _LOG_SECONDS:
            self.say(f"{self._title} {text}")

    def say(self, line: str) -> None:
        """Print a line that stays, above the bar."""
        self._logged = time.monotonic()
        self._console.print(plain(line), soft_wrap=True)
