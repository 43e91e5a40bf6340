"""The readers of rasters, against the arrays that tifffile, imagecodecs and numpy were given."""

import io
import tracemalloc

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from forebay.media.images import BadMediaError
from forebay.media.rasters.opening import open_raster


def values(shape, dtype="uint16"):
    count = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(np.random.default_rng(0).bytes(count), dtype).reshape(shape)


def check(source, expected):
    """Read the raster in strips of several heights, and compare the bits."""
    expected = np.atleast_3d(expected)
    with open_raster(source) as raster:
        assert (raster.shape, raster.dtype) == (expected.shape, expected.dtype)
        for step in (1, 7, 1000):
            strips = [raster.rows(top, top + step) for top in range(0, len(expected), step)]
            assert np.concatenate(strips).tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "float32"])
@pytest.mark.parametrize("planar", ["contig", "separate"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"byteorder": ">", "rowsperstrip": 5},
        {"tile": (16, 32), "bigtiff": True},
        {"tile": (16, 16), "compression": "zstd", "byteorder": ">"},
        {"rowsperstrip": 6, "compression": "lzw", "predictor": True},
        {"compression": "zlib"},
    ],
)
def test_tiffs_of_every_layout(tmp_path, dtype, planar, options):
    bands = values((37, 45, 5), dtype)
    saved = bands if planar == "contig" else bands.transpose(2, 0, 1)
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, saved, photometric="minisblack", planarconfig=planar, **options)
    check(path, bands)
    check(path.read_bytes(), bands)


@pytest.mark.parametrize("shape", [(40, 50, 13), (40, 40, 6), (24, 50, 13)])
@pytest.mark.parametrize("bands_first", [False, True])
def test_tifffiles_defaults_for_many_bands(tmp_path, shape, bands_first):
    bands = values(shape)
    tifffile.imwrite(tmp_path / "a.tif", bands.transpose(2, 0, 1) if bands_first else bands)
    check(tmp_path / "a.tif", bands)


def test_axes_that_lengths_cannot_tell_apart_must_be_named(tmp_path):
    bands, path = values((40, 40, 100)), tmp_path / "a.tif"
    tifffile.imwrite(path, bands)
    with pytest.raises(BadMediaError, match="first or last"):
        check(path, bands)
    tifffile.imwrite(path, bands, metadata={"axes": "YXC"})
    check(path, bands)


def test_pages_are_bands_and_overviews_are_not(tmp_path):
    bands = values((20, 30, 2))
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(bands[..., 0])
        tiff.write(bands[::2, ::2, 0], subfiletype=1)
        tiff.write(bands[..., 1])
    check(tmp_path / "a.tif", bands)


def test_the_gaps_of_a_sparse_tiff_have_its_value_for_no_data(tmp_path):
    tile, nodata = values((16, 16), "int16"), [(42113, "s", 0, "-9999")]
    layout = {"shape": (16, 32), "dtype": "int16", "tile": (16, 16), "extratags": nodata}
    tifffile.imwrite(tmp_path / "a.tif", iter([tile, None]), **layout)
    check(tmp_path / "a.tif", np.hstack([tile, np.full_like(tile, -9999)]))


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("shape", [(9, 11), (9, 11, 2), (9, 11, 3), (9, 11, 4)])
def test_pngs_keep_every_bit_of_every_channel(dtype, shape):
    check(bytes(imagecodecs.png_encode(values(shape, dtype))), values(shape, dtype))


@pytest.mark.parametrize("change", [np.asarray, np.asfortranarray, lambda a: a.astype(">u2")])
@pytest.mark.parametrize("shape", [(9, 11), (9, 11, 7)])
def test_npy_files_and_arrays(tmp_path, change, shape):
    np.save(path := tmp_path / "a.npy", change(values(shape)))
    for source in (path, path.read_bytes(), change(values(shape))):
        check(source, values(shape))


@pytest.mark.parametrize("name", ["plain.tif", "tiled.tif", "a.npy"])
def test_a_few_rows_take_little_memory(tmp_path, name):
    scene, path = np.zeros((2048, 512, 4), np.uint16), tmp_path / name
    options = {"tile": (64, 64), "compression": "zstd"} if name == "tiled.tif" else {}
    np.save(path, scene) if name == "a.npy" else tifffile.imwrite(path, scene, **options)
    tracemalloc.start()
    try:
        with open_raster(path) as raster:
            raster.rows(1000, 1032)
        assert tracemalloc.get_traced_memory()[1] < scene.nbytes / 8
    finally:
        tracemalloc.stop()


def _tiff(*pages):
    with tifffile.TiffWriter(file := io.BytesIO()) as tiff:
        for page in pages:
            tiff.write(page)
    return file.getvalue()


def _jpeg():
    Image.new("RGB", (4, 4)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: np.zeros((4, 4)), "holds float64"),
        (lambda: np.zeros((13, 64, 64), np.uint16), "looks like C×H×W"),
        (lambda: np.zeros((2, 2, 2, 2), np.uint8), "H×W or H×W×C"),
        (lambda: np.zeros((0, 4), np.uint8), "no pixels"),
        (lambda: b"", "is empty"),
        (_jpeg, "not a TIFF, PNG or .npy"),
        (lambda: _tiff(values((8, 8)), values((4, 4))), "different sizes"),
        (lambda: _tiff(values((32, 32)))[:-100], "cut short"),
        (lambda: b"II*\0", "TIFF"),
    ],
)
def test_what_is_no_raster_is_refused_with_the_reason(make, message):
    with pytest.raises(BadMediaError, match=message), open_raster(make()):
        pass
