from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay._system.options import real
from forebay.errors import UsageError
from forebay.media.points import inverted
from forebay.transforms._crops import Warping, below
from forebay.transforms._draw import Draw
from forebay.transforms._recorded import Fill
from forebay.transforms._step import Shape, lerp, probability, settle, title


def affine_matrices(
    centres: Array, angles: Any = 0.0, shifts: Any = 0.0, scales: Any = 1.0, shears: Any = 0.0
) -> Array:
    """The N×3×3 matrices of torchvision's `affine`, from the result to the source.

    `centres` is N×2, and like `shifts` and `shears` has x first. The others are for each sample or
    for all. Angles and shears are in degrees, and a positive angle turns clockwise.
    """
    turn = np.radians(angles)
    shear_x, shear_y = np.radians(np.broadcast_to(shears, centres.shape)).T
    # Rounded as Pillow rounds them, so that right angles are exact.
    a, c = (np.round(wave(turn - shear_y), 15) / np.cos(shear_y) for wave in (np.cos, np.sin))
    b = a * np.tan(shear_x) + np.round(np.sin(turn), 15)
    d = np.round(np.cos(turn), 15) - c * np.tan(shear_x)
    matrices = np.zeros((len(centres), 3, 3))
    matrices[:, (0, 0, 1, 1), (0, 1, 0, 1)] = (np.array([d, b, -c, a]) / scales).T
    matrices[:, :2, 2] = _applied(matrices, -centres - shifts) + centres
    matrices[:, 2, 2] = 1
    return matrices


def _applied(matrices: Array, points: Array) -> Array:
    """Apply each sample's affine matrix to its (x, y) point."""
    moved: Array = (matrices[:, :2, :2] * points[:, None]).sum(axis=2) + matrices[:, :2, 2]
    return moved


def from_square(corners: Array) -> Array:
    """The projections of the unit square onto N×4×2 corners, clockwise from the top left."""
    ends = np.concatenate([corners, np.ones((len(corners), 4, 1))], axis=2)
    # The far corner is a weighted sum of the other three, and the weights are their depths.
    others = ends[:, (1, 3, 0)].transpose(0, 2, 1)
    matrices: Array = others * (inverted(others) * ends[:, None, 2]).sum(axis=2)[:, None]
    matrices[..., :2] += matrices[..., 2:]
    matrices[..., 2] *= -1
    return matrices


def _numbers(
    step: object, name: str, counts: Sequence[int] = (2,), least: float = -1e6, most: float = 1e6
) -> Any:
    """Check an argument that is `None` or a sequence whose length is in `counts`."""
    if (given := getattr(step, name)) is None:
        return None
    if not isinstance(given, Sequence) or len(given) not in counts:
        wanted = " or ".join(map(str, counts))
        raise UsageError(f"{title(step, name)} must be {wanted} numbers, not {given!r}.")
    return tuple(real(title(step, name), value, least, most) for value in given)


def _angles(step: object, name: str, counts: Sequence[int] = (2,)) -> Any:
    if isinstance(given := getattr(step, name), Sequence):
        return _numbers(step, name, counts)
    most = real(title(step, name), given, 0, 1e6)
    return -most, most


def _centres(center: Sequence[float] | None, sizes: Array) -> Array:
    return sizes[:, ::-1] / 2 if center is None else np.broadcast_to(center, sizes.shape)


@dataclass(frozen=True)
class RandomAffine(Warping):
    """Randomly rotate, translate, scale and shear the image, keeping its size.

    `degrees` is a clockwise range (low, high), or one number for ± that angle. `translate` is the
    largest shift, as fractions of the width and height. `scale` is (low, high). `shear` is like
    `degrees` for a shear along x, or four numbers for x and then y. `center` is (x, y) in pixels,
    by default the image's centre. `interpolation` is "nearest", "bilinear" or "bicubic", and `fill`
    is as in `RandomCrop`.

    Results match Pillow's within one grey level. On tensors, torchvision blends the image's edge
    with `fill` over one pixel, whereas forebay keeps the edge sharp. With "nearest", a few pixels
    in ten thousand come from the neighbour of the pixel that torchvision takes from a tensor.
    """

    degrees: Any
    translate: Sequence[float] | None = None
    scale: Sequence[float] | None = None
    shear: Any = None
    interpolation: Any = "nearest"
    fill: Any = 0
    center: Sequence[float] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(
            self,
            degrees=_angles(self, "degrees"),
            translate=_numbers(self, "translate", least=0, most=1),
            scale=_numbers(self, "scale", least=1e-6),
            shear=None if self.shear is None else _angles(self, "shear", (2, 4)),
            center=_numbers(self, "center"),
        )

    def _draw(self, draw: Draw) -> None:
        sizes, draws = draw.sizes, draw.uniform(6)
        shear = (*(self.shear or ()), 0, 0, 0, 0)
        matrices = affine_matrices(
            _centres(self.center, sizes),
            lerp(self.degrees, draws[:, 0]),
            np.rint((2 * draws[:, 1:3] - 1) * sizes[:, ::-1] * (self.translate or 0)),
            lerp(self.scale or (1, 1), draws[:, 3]),
            np.stack([lerp(shear, draws[:, 4]), lerp(shear[2:], draws[:, 5])], axis=1),
        )
        draw.warp(matrices, self.interpolation, Fill.of(self.fill))


@dataclass(frozen=True)
class RandomRotation(Warping):
    """Rotate anticlockwise by a random angle from `degrees`, which is (low, high) or ± a number.

    With `expand`, the output grows to hold the full image rotated about its centre, so the results
    differ in size. Boxes and keypoints then stay aligned with the pixels, whereas torchvision's can
    be off by one. The other arguments and the accuracy are as in `RandomAffine`.
    """

    degrees: Any
    interpolation: Any = "nearest"
    expand: bool = False
    center: Sequence[float] | None = None
    fill: Any = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(self, degrees=_angles(self, "degrees"), center=_numbers(self, "center"))

    def _result(self, shape: Shape) -> Shape:
        return shape._replace(size=None) if self.expand else shape

    def _draw(self, draw: Draw) -> None:
        sizes, angles = draw.sizes, lerp(self.degrees, draw.uniform(1)[:, 0])
        matrices = affine_matrices(_centres(self.center, sizes), -angles)
        if self.expand:
            sides = sizes[:, ::-1]
            corners = [_applied(matrices, sides * at) for at in ((0, 0), (1, 0), (1, 1), (0, 1))]
            grown = np.ceil(np.max(corners, axis=0)) - np.floor(np.min(corners, axis=0))
            if self.center is None:
                # A quarter turn swaps the sides, even if the corners then fall inside pixels.
                grown = np.where((angles % 180 == 90)[:, None], sizes, grown)
            matrices[:, :2, 2] = _applied(matrices, (sides - grown) / 2)
            sizes = grown[:, ::-1].astype(np.int64)
        draw.warp(matrices, self.interpolation, Fill.of(self.fill), sizes)


@dataclass(frozen=True)
class RandomPerspective(Warping):
    """With probability `p`, distort the perspective by moving each corner inward.

    A corner moves by up to `distortion_scale` times half the width and half the height. The other
    arguments and the accuracy are as in `RandomAffine`.
    """

    distortion_scale: float = 0.5
    p: float = 0.5
    interpolation: Any = "bilinear"
    fill: Any = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        scale = real(title(self, "distortion_scale"), self.distortion_scale, 0, 1)
        settle(self, distortion_scale=scale, p=probability(self))

    def _draw(self, draw: Draw) -> None:
        chosen = draw.sometimes(self.p)
        sides = chosen.sizes[:, None, ::-1]
        far = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
        reach = (self.distortion_scale * (sides // 2)).astype(np.int64)
        inward = below(chosen.uniform(9)[:, 1:].reshape(-1, 4, 2), reach + 1)
        corners = far * (sides - 1) + (1 - 2 * far) * inward
        matrices = inverted(from_square(corners))
        matrices[:, :2] *= (sides - 1).transpose(0, 2, 1)
        # Three corners on one line, as in an image one pixel wide, allow no projection.
        edges = corners[:, (1, 2, 3, 0)] - corners
        turns = edges * edges[:, (1, 2, 3, 0), ::-1]
        valid = (turns[..., 0] != turns[..., 1]).all(axis=1)
        chosen.where(valid).warp(matrices[valid], self.interpolation, Fill.of(self.fill))
