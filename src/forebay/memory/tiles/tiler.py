"""Decide from a pool's budget what is tiled, and how large the tiles are."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from forebay._system.sizes import KIB, MIB
from forebay.memory.core import PoolCore
from forebay.memory.quota import least_budget
from forebay.memory.tiles.share import OperatorShare
from forebay.memory.unbacked import StoredInBlocks

# Shares of the budget. An operator and its backward hold about five tensors of one size.
_WHOLE_SHARE, _SPILLING_SHARE, _TILES_SHARE, _WEIGHT_PARTS_SHARE = 8, 32, 8, 24
_WORTH_TILING_BYTES = 2 * MIB
_LEAST_TILES_BYTES = 256 * KIB
_COPIES_OF_A_WEIGHT = 4  # Itself, its gradient and Adam's two moments.


class CannotTile(Exception):
    """A rule does not cover this call, which then runs on whole tensors."""


class Tiler:
    """What the tiled tensors of one pool share.

    Whether a tensor is tiled depends only on sizes, and never on what the pool holds at the moment.
    A resumed run and a recomputed forward pass therefore round exactly as the first ones did.
    """

    def __init__(self, core: PoolCore, call: Callable[..., Any]) -> None:
        self.core, self.share = core, OperatorShare(core)
        self.call = call
        """Runs a function of torch that has a tiled tensor among its arguments."""
        self.function_name = ""
        """The function that is running on whole tensors, for the statistics."""
        self.is_watched = False
        """Whether `TilingMode` made the running call, so that its result may be tiled."""
        self.open_blocks = self.pooled_weight_bytes = 0

    @contextlib.contextmanager
    def forward_pass(self) -> Iterator[None]:
        if not self.open_blocks:
            self.share.begin()
        self.open_blocks += 1
        try:
            yield
        finally:
            self.open_blocks -= 1

    @property
    def budget(self) -> int:
        return self.core.budget.nbytes

    @property
    def largest_whole(self) -> int:
        """The bytes of the largest activation that the budget can hold whole."""
        small = min(max(self.budget // 2, _LEAST_TILES_BYTES), _WORTH_TILING_BYTES)
        return max(self.budget // _WHOLE_SHARE, small)

    @property
    def tiles_bytes(self) -> int:
        """The bytes for all values of one tile, and their gradients."""
        return max(self.budget // _TILES_SHARE, _LEAST_TILES_BYTES)

    @property
    def weight_parts_bytes(self) -> int:
        """The bytes for the parts of weights that one block of columns reads."""
        return max(self.budget // _WEIGHT_PARTS_SHARE, _LEAST_TILES_BYTES)

    def should_tile(self, rows: int, inner: int, columns: int, itemsize: int) -> bool:
        """Return whether the product of a `rows`×`inner` and an `inner`×`columns` matrix is tiled.

        A result that is no wider than its input saves little as a formula, which holds the input.
        """
        nbytes = rows * columns * itemsize
        if columns <= inner:
            return columns == inner and nbytes > max(self.budget // 2, self.largest_whole)
        # When even the weights spill, a long batch's wide layers cost less to recompute than to
        # write to disk and read back.
        spills = self.pooled_weight_bytes * _COPIES_OF_A_WEIGHT > self.budget
        if spills and rows > inner and columns >= 2 * inner:
            least = max(self.budget // _SPILLING_SHARE, 2 * _WORTH_TILING_BYTES)
            return nbytes > min(least, self.largest_whole)
        return nbytes > self.largest_whole

    def needs_blocks(self, weight: Tensor) -> bool:
        """Return whether a weight is in the pool and cannot be there whole."""
        is_pooled = isinstance(weight, StoredInBlocks)
        return is_pooled and least_budget(weight.nbytes, weight.element_size()) > self.budget

    def note_whole(self, name: str, nbytes: int) -> None:
        """Record that an operator needed a tensor whole, unless the budget can hold that."""
        if nbytes > self.largest_whole:
            self.core.tiers.stats._note_whole(self.function_name or name, nbytes)
