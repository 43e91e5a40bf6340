from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from torch import Tensor

from forebay._system.arrays import Bytes
from forebay.memory.shadows import Shadow
from forebay.memory.spill import Spilled

Origin: TypeAlias = Callable[[int, Bytes], None]
"""Fills an array with a tensor's bytes, starting at the given offset."""


@dataclass(eq=False, slots=True)
class Entry:
    """One tensor's bytes: where their copies are, who locks them, and when they are needed."""

    number: int
    nbytes: int
    name: Hashable
    """Unique among live entries. The entry's successor in the next training step has this name."""
    kind: str = "other"
    """One of `stats.KINDS`."""
    buffer: Tensor | None = None
    """Its bytes on the top tier. While it is `busy` being fetched, they are not valid yet."""
    view: tuple[Any, Tensor] | None = None
    """A layout in the buffer and its view, cached for the next use."""
    shadow: Shadow | None = None
    spilled: list[Spilled] | None = None
    origin: Origin | None = None
    """Reads its bytes from a file that has them, until they are changed."""
    event: Any = None
    """On a GPU, the end of the caller's last use of the buffer."""
    holders: list[int] = field(default_factory=list)
    """The thread of each lock."""
    is_written: bool = False
    busy: bool = False
    is_fetching: bool = False
    is_prefetched: bool = False
    """It has been prefetched, and not used since."""
    is_freed: bool = False

    key: float | None = None
    """Its sort key among the possible victims, if it is one."""
    uses: int = 0
    used_at: int = 0
    next_use: float = 0
    announced: deque[int] | None = None

    @property
    def is_clean(self) -> bool:
        return self.shadow is not None or self.spilled is not None or self.origin is not None

    @property
    def is_resident(self) -> bool:
        return self.buffer is not None and not self.is_fetching
