"""The choice of an image's bucket, and the transform that `Loader(buckets=...)` runs first."""

from dataclasses import dataclass

import numpy as np

from forebay._system.arrays import Array
from forebay.transforms._crops import Cropping, below, central
from forebay.transforms._draw import Draw
from forebay.transforms._step import Shape

BucketSizes = tuple[tuple[int, int], ...]
"""The height and width of each bucket."""


def nearest_bucket(sizes: Array, buckets: BucketSizes) -> Array:
    """For N×2 heights and widths, the number of the bucket whose aspect ratio is nearest.

    Ratios are compared by their quotient, so the nearest bucket is the one that crops least. An
    image that is halfway between two buckets goes to the wider one.
    """
    heights, widths = np.array(buckets, np.float64).T
    by_ratio = np.argsort(heights / widths)
    heights, widths = heights[by_ratio], widths[by_ratio]
    # Squares need no logarithm or root, whose last bit could differ between two ranks' machines.
    borders = heights[:-1] * heights[1:] / (widths[:-1] * widths[1:])
    squares = np.square(np.maximum(sizes, 1), dtype=np.float64)
    return by_ratio[np.searchsorted(borders, squares[:, 0] / squares[:, 1])]


@dataclass(frozen=True)
class CropToBucket(Cropping):
    """Resize to just cover the nearest bucket, keeping the shape, and crop to that bucket.

    A sample's first picture chooses the bucket, and its other pictures are resized to match it.
    """

    buckets: BucketSizes
    at_random: bool

    _evens_sizes = True

    def _bucket_sizes(self, sizes: Array) -> Array:
        return np.array(self.buckets)[nearest_bucket(sizes, self.buckets)]

    def _result(self, shape: Shape) -> Shape:
        if shape.size is None and len(self.buckets) > 1:
            return shape
        height, width = self._bucket_sizes(np.array([shape.size or (1, 1)]))[0].tolist()
        return shape._replace(size=(height, width))

    def _draw(self, draw: Draw) -> None:
        sizes = np.maximum(draw.first_sizes, 1)
        buckets = self._bucket_sizes(sizes)
        scales = (buckets / sizes).max(axis=1, keepdims=True)
        covering = np.maximum(np.rint(sizes * scales).astype(np.int64), buckets)
        spare = covering - buckets
        draw.resize(covering, "bilinear")
        draw.crop(below(draw.uniform(2), spare + 1) if self.at_random else central(spare), buckets)
