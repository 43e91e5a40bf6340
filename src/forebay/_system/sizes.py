import math
import operator
import re
from fractions import Fraction
from typing import TypeAlias

from forebay.errors import UsageError

Size: TypeAlias = int | str

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_PREFIXES = "kmgtp"
_SIZE = re.compile(rf"(\d{{1,20}}(?:\.\d{{0,20}})?|\.\d{{1,20}}) *(?:([{_PREFIXES}])(i?))?b?")


def parse_size(name: str, size: Size) -> int:
    """Bytes from an int or from text such as "512MB" (powers of 1000) or "8GiB" (of 1024)."""
    if isinstance(size, str):
        if match := _SIZE.fullmatch(size.strip().lower()):
            number, prefix, binary = match.groups()
            power = _PREFIXES.index(prefix) + 1 if prefix else 0
            return int(Fraction(number) * (1024 if binary else 1000) ** power)
    elif hasattr(size, "__index__") and not isinstance(size, bool) and size >= 0:
        return operator.index(size)
    raise UsageError(f'{name} must be an int of bytes or a size such as "512MB", not {size!r}.')


def format_size(nbytes: float, *, upwards: bool = False) -> str:
    """Three digits and a decimal unit. With `upwards`, the text parses to at least `nbytes`."""
    digits = len(str(int(nbytes)))
    if digits <= 3:
        return f"{int(nbytes)} B"
    last_place = 10 ** (digits - 3)
    rounded = (math.ceil if upwards else round)(Fraction(nbytes) / last_place) * last_place
    power = min((len(str(rounded)) - 1) // 3, len(_PREFIXES))
    return f"{rounded / 1000**power:g} {'kMGTP'[power - 1]}B"


def round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
