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
_STRAY_QUOTE = -1


@dataclass(frozen=True, eq=False)
class Block:
    data: Bytes
    lines: Array
    widths: Array
    """For each record that is not blank: its first line, and its number of cells."""


def blocks(file: IO[bytes], name: str, separator: str, nbytes: int) -> Iterator[Block]:
    """Blank records come as empty lines, and a quoted cell starts with its quotation mark."""
    rest, line = file.read(3).removeprefix(b"\xef\xbb\xbf"), 1
    while True:
        text = file.read(wanted := max(nbytes, len(rest)))
        more = len(text) == wanted
        data = np.frombuffer(bytearray(rest + text + b"\n\n" * (not more)), np.uint8)
        end, line, records = _scan(data, ord(separator), line)
        rest = data[end:].tobytes()
        stray = records[records[:, 1] == _STRAY_QUOTE, 0].tolist()
        if stray or len(rest) > (MOST_RECORD_BYTES if more else 1):
            raise DataError(
                f"{name}, line {(stray or [line])[0]:,}: a quotation mark is not closed, or the "
                'row is longer than 16 MiB.\nClose it. Inside a quoted cell, write " as "".'
            )
        if len(records):
            yield Block(data[:end], records[:, 0], records[:, 1])
        if not more:
            return


@kernel
def _scan(data: Bytes, separator: int, line: int) -> tuple[int, int, Array]:
    """The end of the last whole record, the line after it, and each record's line and width."""
    most = 0
    for byte in data:
        most += byte in (_LF, _CR)
    records = np.empty((most, 2), np.int64)
    count = start = cell = breaks = at = 0
    width, blank, stray, quoted, may_quote = 1, True, False, False, True
    # The last byte is only looked at, as it may be the first half of "" or of a line break.
    while at < len(data) - 1:
        byte, following = data[at], data[at + 1]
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
            else:
                records[count, 0], records[count, 1] = line, _STRAY_QUOTE if stray else width
                count += 1
            line, start, cell, breaks = line + breaks + 1, at + 1, at + 1, 0
            width, blank, stray, may_quote = 1, True, False, True
        elif byte == _QUOTE and may_quote:
            data[at], data[cell] = data[cell], _QUOTE
            quoted, may_quote = True, False
        elif byte != _SPACE:
            blank, may_quote = blank and byte < _SPACE, False
        at += 1
    return start, line, records[:count]
