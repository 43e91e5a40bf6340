"""What a pool knows of one tensor, which to the pool is just bytes."""

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from torch import Tensor

from forebay._system.arrays import Bytes
from forebay.memory.shadows import Shadow
from forebay.memory.spill import Spilled

Origin: TypeAlias = Callable[[int, Bytes], None]
"""Fills an array with a tensor's bytes from this one on."""


@dataclass(eq=False, slots=True)
class Entry:
    number: int
    nbytes: int
    name: Hashable
    """Its own among the living. What takes its place in the next step of training has the same."""
    kind: str = "other"
    """One of `stats.KINDS`."""
    buffer: Tensor | None = None
    """Its bytes on the top tier. While it is `busy` being fetched, they are not valid yet."""
    view: tuple[Any, Tensor] | None = None
    """A place in the buffer and the view of it, kept for the next use."""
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
    """Its place among the possible victims, if it is one."""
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
