"""LIBSVM's text: a line for each row, with leading numbers and then `index:value` pairs."""

import bz2
import contextlib
import gzip
import itertools
import lzma
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from forebay._system.arrays import Array
from forebay.errors import DataError
from forebay.svm._matrix import Csr

MOST_INDEX = 2**31 - 2

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_LONGEST_LINE, _BLOCK_CHARACTERS = 1 << 25, 1 << 20
_TOKEN = r"[-+.0-9eE]++"
# A pair that is certainly valid, which spares a long line most of the slower checks.
_PLAIN_PAIR = re.compile(r"[0-9]+:[-+]?[0-9]{1,99}(?:\.[0-9]*)?(?:[eE][-+]?[0-9]{1,2})?")
_LINE = re.compile(rf"((?:{_TOKEN}(?:[ \t]++|$))*+)((?:[0-9]++:{_TOKEN}(?:[ \t]++|$))*+)")


@contextlib.contextmanager
def numbered_lines(path: Path, *, is_saved: bool = False) -> Iterator[Iterator[tuple[int, str]]]:
    """Yield non-blank lines without comments. If `is_saved`, every line must end in a break."""
    try:
        opener = _OPENERS.get(path.suffix.lower(), open)
        with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            lines = _lines(path, file)
            checked = (_ended(path, *entry) for entry in lines) if is_saved else lines
            yield ((at, text) for at, line in checked if (text := line.partition("#")[0].strip()))
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise DataError(
            f"Could not read {path}: {getattr(error, 'strerror', '') or error}."
        ) from None


def bad_line(path: Path, number: int, problem: str) -> DataError:
    return DataError(f"{path}, line {number:,}: {problem}.")


def _lines(path: Path, file: IO[str]) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE + 1), ""), start=1):
        if len(line) > _LONGEST_LINE:
            problem = f"the line is over the limit of {_LONGEST_LINE:,} characters"
            raise bad_line(path, number, f"{problem}. Put each row on a line of its own")
        yield number, line


def _ended(path: Path, number: int, line: str) -> tuple[int, str]:
    if not line[-1].isspace():
        raise bad_line(path, number, "the file is cut short. If it is complete, add a line break")
    return number, line


def _is_number(text: str) -> bool:
    try:
        return bool(re.fullmatch(_TOKEN, text)) and bool(np.isfinite(float(text)))
    except ValueError:
        return False


def _syntax_error(line: str, leading: int) -> str:
    words = (match[0] for match in re.finditer("[^ \t]+", line))
    heads = list(itertools.islice(words, leading))
    for word in heads:
        if not _is_number(word):
            return f"{word!r:.40} stands where a label or a coefficient should, and is no number"
    for word in itertools.filterfalse(_PLAIN_PAIR.fullmatch, words):
        index, colon, value = word.partition(":")
        if not (colon and index.isascii() and index.isdigit() and _is_number(value)):
            return f"{word!r:.40} is not index:value, such as 3:0.5"
    return f"it must start with {leading} numbers" if len(heads) < leading else ""


def _numbers(text: str) -> Array:
    """Parse a piece at a time, because a list of words takes ten times the memory of its text."""
    pieces = re.findall(rf"(?s).{{1,{_BLOCK_CHARACTERS}}}\S*", text) or [""]
    return np.concatenate([np.array(piece.split(), float) for piece in pieces])


def _block(path: Path, lines: list[tuple[int, str]], leading: int, first: int) -> tuple[Array, ...]:
    matches: list[Any] = [_LINE.fullmatch(line) for _, line in lines]
    try:
        heads = np.array([match[1].split(None, leading) for match in matches], float)
        heads = heads.reshape(len(lines), leading)
        tails = [match[2] for match in matches]
        pairs = _numbers(" ".join(tails).replace(":", " ")).reshape(-1, 2)
        if not (np.isfinite(heads).all() and np.isfinite(pairs[:, 1]).all()):
            raise ValueError
    except (TypeError, ValueError):
        faults = ((number, _syntax_error(line, leading)) for number, line in lines)
        raise bad_line(path, *next(fault for fault in faults if fault[1])) from None
    counts, indices = np.array([tail.count(":") for tail in tails], np.int64), pairs[:, 0]
    owners = np.repeat(np.arange(len(lines)), counts)
    repeats = (np.diff(indices, prepend=-1) <= 0) & (np.diff(owners, prepend=-1) == 0)
    zero_based = "indices start at 1. Add 1 to each, as scikit-learn's zero_based=False does"
    for bad, problem in (
        (indices < first, zero_based),
        (indices > MOST_INDEX, f"an index is above the limit of {MOST_INDEX:,}"),
        (repeats, "the indices must rise from each to the next"),
    ):
        if bad.any():
            raise bad_line(path, lines[owners[bad.argmax()]][0], problem)
    line_numbers = np.array([number for number, _ in lines])
    return heads, counts, (indices - first).astype(np.int32), pairs[:, 1].copy(), line_numbers


def parse_rows(
    path: Path, lines: Iterable[tuple[int, str]], leading: int, first: int
) -> tuple[Array, Csr, Array]:
    """Return the leading numbers, the rows and their line numbers. Index `first` is column 0."""
    blocks, pending, size = [], [], 0
    for entry in lines:
        pending.append(entry)
        if (size := size + len(entry[1])) > _BLOCK_CHARACTERS:
            blocks.append(_block(path, pending, leading, first))
            pending, size = [], 0
    blocks.append(_block(path, pending, leading, first))
    heads, counts, indices, values, numbers = map(np.concatenate, zip(*blocks, strict=True))
    rows = Csr(np.append(0, np.cumsum(counts)), indices, values, int(indices.max(initial=0)) + 1)
    return heads, rows, numbers


def read_data(path: Path, *, precomputed: bool = False) -> tuple[Array, Csr, Array]:
    """Return labels, rows and line numbers. Feature 1 is column 0, unless `precomputed`."""
    with numbered_lines(path) as lines:
        labels, rows, numbers = parse_rows(path, lines, 1, 0 if precomputed else 1)
    if not len(rows):
        raise DataError(f"{path} has no rows.")
    return labels[:, 0].copy(), rows, numbers


def format_rows(heads: Array, rows: Csr, first: int, form: Any = repr) -> Iterator[str]:
    for row, (start, stop) in enumerate(itertools.pairwise(rows.indptr.tolist())):
        indices, values = rows.indices[start:stop].tolist(), rows.values[start:stop].tolist()
        pairs = zip(indices, values, strict=True)
        words = [f"{head:.17g}" for head in heads[row].tolist()]
        words += (f"{index + first}:{form(value)}" for index, value in pairs if value)
        yield " ".join(words) + " \n"
