"""Crops, one resize and flips, composed for many samples at once into the geometry of a stage."""

import numpy as np

from forebay._system.arrays import Array
from forebay.media.taps import (
    BOX_SIZE,
    BOX_START,
    COLUMNS,
    FILTER,
    FILTERS,
    FLIP,
    RESIZED,
    WINDOW_SIZE,
    WINDOW_START,
)


class View:
    """What each of N images would show after the steps so far. Pairs are (vertical, horizontal).

    The stage that owns a view sees to it that only steps which compose exactly come together.
    """

    def __init__(self, sizes: Array) -> None:
        self.geometry = np.zeros((len(sizes), 2, COLUMNS), np.int64)
        for column in (BOX_SIZE, RESIZED, WINDOW_SIZE):
            self.geometry[..., column] = sizes
        self.problems: dict[int, str] = {}
        """Why a sample cannot be transformed, by its place among the N."""
        self._resized = False

    @property
    def sizes(self) -> Array:
        return self.geometry[..., WINDOW_SIZE].copy()

    def crop(self, starts: Array, sizes: Array | tuple[int, int]) -> None:
        """Keep a part of what is shown. A part that reaches outside is padded."""
        geometry = self.geometry
        if not self._resized:
            self._settle()
        mirrored = geometry[..., WINDOW_SIZE] - starts - sizes
        geometry[..., WINDOW_START] += np.where(geometry[..., FLIP], mirrored, starts)
        geometry[..., WINDOW_SIZE] = sizes

    def resize(self, sizes: Array | tuple[int, int], interpolation: str) -> None:
        self._settle()
        self.geometry[..., FILTER] = FILTERS.index(interpolation)
        self.geometry[..., RESIZED] = self.geometry[..., WINDOW_SIZE] = sizes
        self._resized = True

    def flip(self, chosen: Array) -> None:
        self.geometry[:, 1, FLIP] ^= chosen

    def _settle(self) -> None:
        """Make the window the box, so that what was cropped away is out of reach."""
        geometry = self.geometry
        geometry[..., BOX_START] += geometry[..., WINDOW_START]
        geometry[..., WINDOW_START] = 0
        geometry[..., BOX_SIZE] = geometry[..., RESIZED] = geometry[..., WINDOW_SIZE]
