"""Tell from an image before and after a user's function whether the function moved its pixels.

Changing colours leaves an image's edges where they were, and a few rows and columns show that
cheaply for most samples. The same lines show an exact flip or quarter turn. Other samples leave
room for doubt: they may have little contrast, or be their own mirror image once inverted. The
function is then tried on random textures, in which a move of one pixel is plain.

All functions here take C×H×W arrays.
"""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageFilter

from forebay._system.arrays import Array

Turn = Callable[[Array], Array]

_LINES = 12
_EXACT = 0.9999
_TURNS: tuple[Turn, ...] = (
    lambda x: x[..., ::-1],
    lambda x: x[..., ::-1, :],
    lambda x: x[..., ::-1, ::-1],
    lambda x: x.swapaxes(-1, -2),
    lambda x: x.swapaxes(-1, -2)[..., ::-1],
    lambda x: x.swapaxes(-1, -2)[..., ::-1, :],
)
_NEIGHBOURS = [(y, x) for y in (-1, 0, 1) for x in (-1, 0, 1) if y or x]
_TEXTURE_BLUR = 1.2
_PATCH = 11


def _grey(planes: Array) -> Array:
    grey: Array = planes.sum(axis=0, dtype=np.float32)
    return grey if planes.dtype == np.uint8 else np.nan_to_num(grey, False, 0, 0, 0)


def _shrunk(grey: Array, side: int) -> Array:
    return np.asarray(Image.fromarray(grey).resize((side, side), Image.Resampling.BILINEAR))


def _cosine(first: Array, second: Array) -> float:
    first, second = first.astype(np.float64).ravel(), second.astype(np.float64).ravel()
    # einsum, unlike a matrix product, starts no threads of BLAS.
    lengths = np.einsum("i,i", first, first) * np.einsum("i,i", second, second)
    return float(np.einsum("i,i", first, second) / lengths**0.5) if lengths else 0.0


def _correlation(first: Array, second: Array) -> float:
    return _cosine(first - first.mean(), second - second.mean()) if first.size else 0.0


def _edges(before: Array, after: Array) -> list[tuple[Array, Array]]:
    """The differences of neighbours in both images, along some rows and along some columns."""
    edges = []
    for pair in ((before, after), (before.swapaxes(1, 2), after.swapaxes(1, 2))):
        for step in (max(pair[0].shape[1] // _LINES, 1), 1):
            old, new = (np.diff(_grey(x[:, step // 2 :: step])) for x in pair)
            if old.any():  # Otherwise these lines may have missed a small object.
                edges.append((old, new))
                break
    return edges


def is_in_place(before: Array, after: Array) -> bool:
    """Whether it is certain that nothing has moved, or that the image is of one colour."""
    for old, new in _edges(before, after):
        if (fit := _cosine(old, new)) > _EXACT:
            continue
        shifted = max(_cosine(old[:, 1:], new[:, :-1]), _cosine(old[:, :-1], new[:, 1:]), 0)
        if 1 - fit > (1 - shifted) / 4:
            return False
    return True


def exact_turn(before: Array, after: Array) -> Turn | None:
    """The flip or quarter turn that makes `after` of `before`, unless a change of colour does."""

    def fit(planes: Array) -> float:
        step = max(after.shape[1] // _LINES, 1)
        return _correlation(*(_grey(x[:, step // 2 :: step]) for x in (planes, after)))

    if abs(fit(before)) > 0.9:
        return None
    turns = (turn for turn in _TURNS if turn(before).shape == before.shape)
    return next((turn for turn in turns if fit(turn(before)) > 0.99), None)


def is_resized(before: Array, after: Array) -> bool:
    """Whether two images of different sizes show the same scene, from edge to edge."""
    old, new = _shrunk(_grey(before), 4), _shrunk(_grey(after), 4)
    return not np.ptp(old) or abs(_correlation(old, new)) > 0.9


def texture(size: tuple[int, ...], seed: int) -> Array:
    """H×W values from 0 to 1, with spots that are a few pixels wide."""
    noise = np.random.default_rng(seed).integers(0, 256, size, np.uint8)
    spots = np.asarray(Image.fromarray(noise).filter(ImageFilter.GaussianBlur(_TEXTURE_BLUR)), "f4")
    values: Array = np.clip((spots - spots.mean()) / (5 * spots.std() + 1e-6) + 0.5, 0, 1)
    return values


def _patches(grey: Array, down: int, right: int) -> Array:
    """A shifted grid of patches, each with a mean of 0 and a length of 1, along axes 1 and 3."""
    rows, columns = ((side - 2) // _PATCH for side in grey.shape)
    part = grey[1 + down :, 1 + right :][: rows * _PATCH, : columns * _PATCH]
    patches = part.reshape(rows, _PATCH, columns, _PATCH).astype(np.float64)
    patches -= patches.mean(axis=(1, 3), keepdims=True)
    lengths = np.sqrt(np.square(patches).sum(axis=(1, 3), keepdims=True))
    unit: Array = patches / np.where(lengths > 0, lengths, 1)
    return unit


def texture_has_moved(before: Array, after: Array) -> bool:
    """`before` holds a `texture`. In a very small one, only flips and quarter turns show."""
    if exact_turn(before, after):
        return True
    old, new = _grey(before), _grey(after)
    if min(old.shape) < 2 * _PATCH + 2 or abs(_correlation(old, new)) > 0.99:
        return False
    # After a small move, patches of the texture fit better a pixel away from where they were.
    patches = _patches(new, 0, 0)
    here, *beside = (
        np.abs((_patches(old, y, x) * patches).sum(axis=(1, 3))) for y, x in ((0, 0), *_NEIGHBOURS)
    )
    better = np.max(beside, axis=0) > np.maximum((1 + here) / 2 + 0.01, 0.85)
    if better.sum() >= max(better.size / 16, 2):
        return True
    # After a large move, the result is still a texture, but one that has nothing to do with it.
    old_edges, new_edges = (np.hypot(*np.gradient(grey)) for grey in (old, new))
    pairs = [(old, new), (old_edges, new_edges), (old_edges, new)]
    if _correlation(new[:, 4:], new[:, :-4]) > 0.4:  # A wide blur keeps only the large features.
        pairs += [(_shrunk(old, side), _shrunk(new, side)) for side in (4, 16)]
    is_unrelated = all(abs(_correlation(*pair)) < 0.3 for pair in pairs)
    is_texture = _correlation(new[:, 1:], new[:, :-1]) > 0.5
    return is_unrelated and is_texture and bool(np.mean(new_edges > 0) > 0.5)
