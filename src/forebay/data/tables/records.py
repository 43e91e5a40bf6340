"""Cut delimited text into blocks of whole records, and say on which line each record starts."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np

from forebay._system.arrays import Array, Bytes
from forebay._system.jit import kernel
from forebay._system.sizes import MIB
from forebay.errors import DataError

MOST_RECORD_BYTES = 16 * MIB

_LF, _CR, _SPACE, _QUOTE = b'\n\r "'
_LINE, _LAST_LINE, _WIDTH, _START, _STOP, _KIND = range(6)
_PLAIN, _EMPTY, _JOINED, _STRAY_QUOTE = range(4)


@dataclass(frozen=True, eq=False)
class RecordBlock:
    """The bytes of several complete records, and the layout of each."""

    data: Bytes
    lines: Array
    last_lines: Array
    widths: Array
    spans: Array
    joined: Array
    """For each record that is not blank: its first and last line, its number of cells, its bytes,
    and whether it has several lines that each have as many separators as the record."""
    empty: Array
    """The lines that hold only separators and quotation marks."""

    def text(self, record: int) -> str:
        start, stop = self.spans[record]
        return str(self.data[start:stop].data, "utf-8")


def unclosed_quote(name: str, line: int) -> DataError:
    return DataError(
        f"{name}, line {line:,}: a quotation mark is not closed, or the row is longer than 16 MiB."
        '\nClose it. Inside a quoted cell, write " as "".'
    )


def blocks(file: IO[bytes], name: str, separator: str, nbytes: int) -> Iterator[RecordBlock]:
    """Yield blocks in which blank records are empty lines, and quoted cells start with a quote."""
    rest, line = file.read(3).removeprefix(b"\xef\xbb\xbf"), 1
    while True:
        text = file.read(wanted := max(nbytes, len(rest)))
        more = len(text) == wanted
        data = np.frombuffer(bytearray(rest + text + b"\n\n" * (not more)), np.uint8)
        end, line, records = _scan(data, ord(separator), line)
        rest = data[end:].tobytes()
        stray = records[records[:, _KIND] == _STRAY_QUOTE, _LINE].tolist()
        if stray or len(rest) > (MOST_RECORD_BYTES if more else 1):
            raise unclosed_quote(name, (stray or [line])[0])
        if len(records):
            is_empty = records[:, _KIND] == _EMPTY
            empty, records = records[is_empty, _LINE], records[~is_empty]
            lines, last_lines, widths = records[:, :_START].T
            spans, joined = records[:, _START:_KIND], records[:, _KIND] == _JOINED
            yield RecordBlock(data[:end], lines, last_lines, widths, spans, joined, empty)
        if not more:
            return


@kernel
def _scan(data: Bytes, separator: int, line: int) -> tuple[int, int, Array]:
    """The end of the last whole record, the line after it, and a row of facts for each record."""
    records = np.empty((1024, _KIND + 1), np.int64)
    count = start = cell = breaks = at = 0
    width, blank, stray, quoted, may_quote = 1, True, False, False, True
    has_quotes = False
    # The separators in this line of the record, quoted or not, and the range of those before it.
    in_line, fewest, most = 0, len(data), 0
    # The last byte is only looked at, as it may be the first half of "" or of a line break.
    while at < len(data) - 1:
        byte, following = data[at], data[at + 1]
        in_line += byte == separator
        if byte in (_LF, _CR) and at > start and data[at - 1] != _LF and data[at - 1] != _CR:
            fewest, most, in_line = min(fewest, in_line), max(most, in_line), 0
        if quoted:
            if byte == _QUOTE and following == _QUOTE:
                at, blank = at + 1, False
            elif byte == _QUOTE:
                quoted = False
                stray |= breaks > 0 and following != separator and following > _SPACE
            else:
                breaks += byte == _LF or (byte == _CR and following != _LF)
                blank &= byte <= _SPACE
        elif byte == separator:
            width, cell, may_quote = width + 1, at + 1, True
        elif byte in (_LF, _CR):
            at += byte == _CR and following == _LF
            if blank:
                data[start:at] = _LF
            if not blank or width > 1 or has_quotes:
                kind = _JOINED if breaks and fewest == most == width - 1 else _PLAIN
                kind = _EMPTY if blank else _STRAY_QUOTE if stray else kind
                # Room for every line break would take gigabytes after a quote that is not closed.
                if count == len(records):
                    full, records = records, np.empty((2 * count, _KIND + 1), np.int64)
                    for row in range(count):
                        for fact in range(_KIND + 1):
                            records[row, fact] = full[row, fact]
                records[count] = line, line + breaks, width, start, at, kind
                count += 1
            fewest, most, has_quotes = len(data), 0, False
            line, start, cell, breaks = line + breaks + 1, at + 1, at + 1, 0
            width, blank, stray, may_quote = 1, True, False, True
        elif byte == _QUOTE and may_quote:
            data[at], data[cell] = data[cell], _QUOTE
            quoted, may_quote, has_quotes = True, False, True
        elif byte != _SPACE:
            blank, may_quote = blank and byte < _SPACE, False
        at += 1
    return start, line, records[:count]
