"""Tiny jobs that use the kernels of each part of forebay.

They go through the public functions, so they compile for just the types that real jobs pass.
"""

import contextlib
import importlib.util
import io
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import forebay as fb
from forebay import transforms as T
from forebay._system.arrays import Array

_SAMPLES = 8
_SIDE = 128  # A JPEG of noise with this side is large enough to get a crop index.
_CROP = 48
_NORMALIZE = T.ToTensor(), T.Normalize([0.5] * 3, [0.25] * 3)


def _noise(*shape: int, below: int = 256) -> Array:
    return np.random.default_rng(0).integers(0, below, shape, np.uint8)


def _pack(source: Any, folder: Path, **options: Any) -> Any:
    """Pack without the notes on a table's columns or a video's quality."""
    with contextlib.redirect_stderr(io.StringIO()):
        return fb.pack(source, folder, **options)


def _load(data: Any, *transforms: Any, batch_size: int = 4, **options: Any) -> None:
    options = {"shuffle": True, "transform": list(transforms) or None, **options}
    with fb.Loader(data, batch_size, rank=0, world_size=1, output="numpy", **options) as loader:
        for _ in loader:
            pass


def _photo(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(_noise(_SIDE, _SIDE, 3)).save(path, quality=90)
    return path


def _pixel_changes() -> Iterator[Any]:
    yield from (T.RandomAutocontrast(1), T.RandomEqualize(1), T.RandomInvert(1))
    yield from (T.RandomPosterize(4, 1), T.RandomSolarize(128, 1), T.RandomAdjustSharpness(2, 1))
    yield from (T.ColorJitter(0.4, 0.4, 0.4, 0.1), T.RandomGrayscale(1), T.GaussianBlur(5))
    yield from (T.RandomRotation(30), T.RandomRotation(30, "bilinear"), T.RandomRotate90())
    yield from (T.RandAugment(16), T.AutoAugment(), T.RandomErasing(1))


def _images(folder: Path) -> None:
    for number in range(_SAMPLES):
        _photo(folder / f"images/{number % 2}/{number}.jpg")
    data = fb.pack(folder / "images", folder / "pack")
    crop = T.RandomResizedCrop(_CROP)
    erasing = T.RandomErasing(1), T.RandomErasing(1, value="random")
    _load(data, crop, *_pixel_changes(), *_NORMALIZE, *erasing, epoch_size=64 * _SAMPLES)
    # The later crops start from planes, and not from a decoder's pixels.
    later = T.RandomRotation(30), T.RandomCrop(_CROP + 8), T.RandomRotation(30), crop
    _load(data, *later, T.ToTensor(), T.MixUp(), shuffle=False)
    _load(data, crop, T.ToTensor(), T.CutMix(), weights="balanced")
    _load(fb.open(folder / "images"), crop)
    bicubic = T.RandomResizedCrop(_CROP, interpolation="bicubic")
    _load(data, bicubic, T.RandomRotation(30, "bicubic"), bicubic)
    _load(fb.pack((_noise(_SAMPLES, 8), np.arange(_SAMPLES)), folder / "arrays"))
    data[0]  # Indexing decodes a whole image, by another path.


def _dense(folder: Path) -> None:
    image, mask = _photo(folder / "image.jpg"), folder / "mask.png"
    Image.fromarray(_noise(_SIDE, _SIDE, below=4)).save(mask)
    sample = {
        "image": fb.Image(image),
        "mask": fb.Mask(mask),
        "depth": fb.Raster(_noise(_SIDE, _SIDE).astype(np.float32)),
        "boxes": fb.Boxes([[8, 8, 100, 100]]),
        "labels": [1],
    }
    moves = T.RandomIoUCrop(), T.RandomResizedCrop(_CROP), T.RandomRotation(30, "bilinear")
    for tiles in (False, True):
        data = fb.pack([sample] * _SAMPLES, folder / f"tiles-{tiles}", tiles=tiles)
        _load(data, *moves, T.SanitizeBoundingBoxes(), *_NORMALIZE)


def _video(folder: Path) -> None:
    frames = _noise(_SAMPLES, _CROP + 16, _CROP + 16, 3)
    sample = {"clip": fb.Video(frames), "flow": fb.Flow(frames[..., :2].astype(np.float32))}
    coded = "h264" if importlib.util.find_spec("av") else "frames"  # PyAV is an extra.
    for video, max_error in (("frames", None), (coded, 1 / 16)):
        data = _pack([sample] * 2, folder / f"{max_error}", video=video, max_error=max_error)
        for crop in (T.RandomCrop(_CROP), T.RandomResizedCrop(_CROP)):
            _load(data, T.RandomClip(4), crop, T.RandomHorizontalFlip(), *_NORMALIZE)


def _text(folder: Path) -> None:
    # Small and large vocabularies are stored in different dtypes.
    for dtype in (np.uint16, np.uint32):
        largest = min(np.iinfo(dtype).max, 1 << 20)
        ids = np.arange(largest - 64, largest, dtype=dtype)
        rows = [{"input_ids": ids[: 2 + number].tolist()} for number in range(_SAMPLES)]
        data = fb.pack(rows, folder / f"{largest}.fb")
        _load(data, batch_size=1, max_tokens=32)
        _load(data, pack_to=32)
        np.save(path := folder / f"{largest}.npy", ids)
        _load(fb.tokens(path, length=4))


def _tables(folder: Path) -> None:
    rows = (f'{n / 7},"{"abc"[n % 3]}",{"yes" if n % 2 else "no"}\n' for n in range(64))
    (folder / "table.csv").write_text("number,kind,answer\n" + "".join(rows))
    data = _pack(folder / "table.csv", folder / "pack", target="answer")
    for shuffle in (False, True, "blocks"):
        _load(data, shuffle=shuffle)


def _svm(folder: Path) -> None:
    from scipy import sparse

    from forebay.svm import SVC, SVR

    generator = np.random.default_rng(0)
    # Small and large problems have different solvers, and so do narrow, wide and sparse ones.
    for rows, columns in ((60, 4), (3000, 4), (3000, 100)):
        dense = generator.normal(size=(rows, columns))
        target = dense[:, 0] + dense[:, 1]
        mostly_zeros = sparse.csr_matrix(dense * (np.abs(dense) > 2))
        for x, kernel in itertools.product((dense, mostly_zeros), ("rbf", "linear")):
            SVC(kernel=kernel).fit(x, np.digitize(target, (-1, 1))).predict(x)
        SVC(probability=True).fit(dense, target > 0).predict_proba(dense)
        SVR().fit(dense, target).predict(dense)


JOBS: dict[str, Callable[[Path], None]] = {
    "images": _images,
    "dense": _dense,
    "video": _video,
    "text": _text,
    "tables": _tables,
    "svm": _svm,
}
