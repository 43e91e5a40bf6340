"""One check for any step: torchvision's v2, given the parameters that the step drew.

It needs torchvision, so the tests that use it are in `peers`.
"""

import tempfile
from unittest import mock

import numpy as np
import pytest
import torch
from making import picture
from PIL import Image

import forebay as fb
from forebay.media.taps import FILTERS
from forebay.transforms._draw import Draw

F = pytest.importorskip("torchvision.transforms.v2.functional")
tv_tensors = pytest.importorskip("torchvision.tv_tensors")
Mode = F.InterpolationMode

SIZE = 48, 60


def torchvision_sample():
    pixels = picture(*SIZE)
    boxes = [[1.0, 2, 9, 11], [20.5, 10, 44, 30], [25, 25, 60, 48]]
    return {
        "image": Image.fromarray(pixels),
        "mask": tv_tensors.Mask(picture(*SIZE, noise=0)[..., 0] // 64),
        "masks": tv_tensors.Mask((picture(*SIZE, 1, 0) > 128).transpose(2, 0, 1).astype("u1")),
        "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=SIZE),
        "points": tv_tensors.KeyPoints(torch.tensor([[3.0, 4], [30.5, 47]]), canvas_size=SIZE),
    }


def _one(value):
    return np.reshape(value, (-1, 2))[0].tolist()


def _crop(value, starts, sizes, padding=None):
    (top, left), (height, width), (have, wide) = _one(starts), _one(sizes), F.get_size(value)
    margins = [max(n, 0) for n in (-left, -top, left + width - wide, top + height - have)]
    if any(margins):
        fill = padding.fill.mask if isinstance(value, tv_tensors.Mask) else padding.fill.image
        fill = [int(each) for each in np.ravel(fill)]
        is_points = isinstance(value, tv_tensors.BoundingBoxes | tv_tensors.KeyPoints)
        mode = "constant" if is_points else padding.mode
        value = F.pad(value, margins, fill[0] if len(fill) == 1 else fill, mode)
    return F.crop(value, max(top, 0), max(left, 0), height, width)


def _resize(value, sizes, filters, mask_filter=None):
    name = filters if isinstance(filters, str) else FILTERS[filters[0]]
    exact = name == "nearest" or isinstance(value, tv_tensors.Mask)
    return F.resize(value, _one(sizes), Mode.NEAREST_EXACT if exact else Mode(name))


def _warp(value, matrices, filters, fill, sizes=None):
    matrix = matrices[0] / matrices[0, 2, 2]
    name = filters if isinstance(filters, str) else FILTERS[filters[0]]
    height, width = F.get_size(value) if sizes is None else _one(sizes)
    data = matrix.ravel()[:8].tolist()
    if isinstance(value, Image.Image):
        method = Image.Transform.PERSPECTIVE if any(data[6:]) else Image.Transform.AFFINE
        colour = tuple(int(each) for each in np.broadcast_to(fill.image, 3))
        kind = Image.Resampling[name.upper()]
        return value.transform((width, height), method, data, kind, fillcolor=colour)
    if not isinstance(value, tv_tensors.Mask):
        value = tv_tensors.wrap(value, like=value, canvas_size=(height, width))
        return F.perspective(value, None, None, coefficients=data)
    have, wide = F.get_size(value)
    value = F.pad(value, [0, 0, max(width - wide, 0), max(height - have, 0)], fill.mask)
    value = F.perspective(value, None, None, fill=fill.mask, coefficients=data)
    return F.crop(value, 0, 0, height, width)


REPLAYS = {
    "crop": _crop,
    "pad": lambda value, before, sizes, padding: _crop(value, -before, sizes, padding),
    "resize": _resize,
    "warp": _warp,
    "flip": lambda value, axis: (F.horizontal_flip if axis else F.vertical_flip)(value),
}
"""What torchvision does for each thing that a step can ask of a `Draw`."""


def asked_of_draw(data, steps, seed, replays):
    """The first sample of an epoch, and the calls that its steps made."""
    calls = []

    def spy(name):
        method = getattr(Draw, name)

        def record(draw, *arguments, **options):
            calls.extend([(name, arguments)] * len(draw))
            return method(draw, *arguments, **options)

        return record

    with (
        mock.patch.multiple(Draw, **{name: spy(name) for name in replays}),
        fb.Loader(data, transform=steps, seed=seed, workers=0) as loader,
    ):
        return next(iter(loader)), calls


def check_step(steps, levels, *, seed=0, count=6, pixels=None):
    """Images must be within `levels` of torchvision's. With `None`, nearly all pixels are equal,
    as when rounding decides which is the nearest.

    `pixels(image, kernel, *parameters)` is torchvision's result for a call of `Draw.pixels`.
    """

    def change(value, step, kernel, *parameters):
        is_image = isinstance(value, Image.Image)
        return (
            pixels(value, kernel, *(np.squeeze(p).tolist() for p in parameters))
            if is_image
            else value
        )

    replays = REPLAYS | {"pixels": change}
    for own in range(seed, seed + count):
        expected = torchvision_sample()
        batch, calls = asked_of_draw([expected], steps, own, replays)
        for name, arguments in calls:
            expected = {key: replays[name](value, *arguments) for key, value in expected.items()}
        off = (batch["image"][0].int() - F.pil_to_tensor(expected["image"])).abs()
        assert (off > 0).float().mean() < 0.5 if levels is None else off.max() <= levels
        for name in ("mask", "masks"):
            assert (batch[name][0] != expected[name]).float().mean() < 0.05
        for name in ("boxes", "points"):
            torch.testing.assert_close(
                batch[name][0], expected[name].as_subclass(torch.Tensor), atol=1e-3, rtol=1e-5
            )
    if count > 1:
        _check_pack_and_workers(steps, seed)


def _check_pack_and_workers(steps, seed):
    samples = [torchvision_sample()] * 5
    with tempfile.TemporaryDirectory() as folder:
        pack = fb.pack(samples, f"{folder}/pack")
        found = [
            list(fb.Loader(data, 4, transform=steps, seed=seed, workers=workers, output="numpy"))
            for data, workers in ((samples, 1), (pack, 1), (pack, 2))
        ]
    np.testing.assert_equal(found[1], found[0])
    np.testing.assert_equal(found[2], found[0])
