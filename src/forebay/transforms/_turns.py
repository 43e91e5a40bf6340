from dataclasses import dataclass

from forebay.transforms._crops import Geometric, below
from forebay.transforms._draw import Draw
from forebay.transforms._step import Shape, Sometimes


class Turning(Geometric):
    """A transform that swaps the height and the width of some samples."""

    def _result(self, shape: Shape) -> Shape:
        is_square = shape.size and shape.size[0] == shape.size[1]
        return shape if is_square else shape._replace(size=None)


@dataclass(frozen=True)
class RandomRotate90(Sometimes, Turning):
    """With probability `p`, rotate the image by 0°, 90°, 180° or 270°, each equally likely.

    Pixels are not interpolated. If images are not square, the results differ in size.
    """

    p: float = 1.0

    def _draw(self, draw: Draw) -> None:
        chosen = draw.sometimes(self.p)
        turns = below(chosen.uniform(2)[:, 1], 4)
        # The flips come first, where they join a crop or a resize at no cost.
        chosen.where(turns >= 2).flip(0)
        chosen.where((turns == 1) | (turns == 2)).flip(1)
        chosen.where(turns % 2 == 1).transpose()
