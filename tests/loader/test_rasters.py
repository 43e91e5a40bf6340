"""Rasters from a list and from a pack, against numpy and Pillow."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image

import forebay as fb
from forebay import transforms as T
from forebay.cli.drawing import Drawing
from forebay.data.packing.unpacker import unpack
from forebay.errors import DataError, UsageError

DTYPES = ["uint8", "uint16", "int16", "float32"]


def bits(shape, dtype="uint16", seed=0):
    """Any bits at all, which for floats include NaN."""
    count = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(np.random.default_rng(seed).bytes(count), dtype).reshape(shape)


def planes(values):
    return np.atleast_3d(values).transpose(2, 0, 1)


@pytest.fixture(params=["list", "pack"])
def load(request, tmp_path_factory):
    def first_batch(samples, steps=None, **options):
        data = samples
        if request.param == "pack":
            data = fb.pack(samples, tmp_path_factory.mktemp("rasters") / "pack")
        with fb.Loader(data, len(samples), transform=steps, output="numpy", **options) as loader:
            return next(iter(loader))

    return first_batch


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bands", [(), (3,), (13,)])
def test_crops_flips_and_quarter_turns_keep_every_bit(load, dtype, bands):
    scene = bits((140, 140, *bands), dtype)
    places = np.arange(140 * 140, dtype=np.uint16).reshape(140, 140)
    steps = [T.RandomCrop(40), T.RandomHorizontalFlip(), T.RandomVerticalFlip()]
    steps.append(T.RandomApply([T.RandomRotation((90, 90), interpolation="bilinear")]))
    batch = load([{"image": fb.Raster(scene), "places": fb.Raster(places)}] * 12, steps)
    expected = planes(scene).reshape(-1, 140 * 140)[:, batch["places"][:, 0]].swapaxes(0, 1)
    assert (batch["image"].dtype, batch["image"].shape) == (dtype, expected.shape)
    assert batch["image"].tobytes() == expected.tobytes()
    assert len({place.tobytes() for place in batch["places"]}) == 12


@pytest.mark.parametrize("dtype", ["uint16", "int16"])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_a_resize_is_pillows_on_floats_rounded_and_clipped(load, dtype, interpolation):
    scene = bits((20, 24, 5), dtype)
    x, _ = load([(fb.Raster(scene), 0)], [T.Resize((33, 17), interpolation)])
    kind, limits = Image.Resampling[interpolation.upper()], np.iinfo(dtype)
    expected = [Image.fromarray(band.astype("f")).resize((17, 33), kind) for band in planes(scene)]
    assert x.dtype == dtype
    assert np.abs(x[0] - np.clip(expected, limits.min, limits.max)).max() < 0.55


def test_a_resize_keeps_nan_from_pixels_that_give_it_no_weight(load):
    scene = np.ones((36, 30), np.float32)
    scene[16, 13] = np.nan  # At the very centre of one new pixel.
    x, _ = load([(fb.Raster(scene), 0)], [T.Resize((12, 10))])
    assert np.argwhere(np.isnan(x[0, 0])).tolist() == [[5, 4]]


def test_a_warp_is_pillows_on_floats_rounded(load):
    scene = bits((20, 24, 2))
    x, _ = load([(fb.Raster(scene), 0)], [T.RandomRotation((20, 20), interpolation="bilinear")])
    bands = [Image.fromarray(band.astype("f")) for band in planes(scene)]
    expected = [band.rotate(20, Image.Resampling.BILINEAR) for band in bands]
    assert x.dtype == "uint16"
    assert np.abs(x[0] - np.array(expected)).max() < 0.55


def test_only_the_image_is_normalized_and_no_raster_is_coloured(load):
    scene, depth = bits((8, 9, 4)), bits((8, 9), "int16")
    mean, std = np.array([1000, 2000, 3000, 4000]), np.array([10, 20, 30, 40])
    steps = [T.ColorJitter(0.9, 0.9), T.Grayscale(), T.GaussianBlur(3), T.Normalize(mean, std)]
    batch = load([{"depth": fb.Raster(depth), "image": fb.Raster(scene)}], steps)
    assert (batch["image"].dtype, batch["depth"].dtype) == ("float32", "int16")
    np.testing.assert_allclose(batch["image"][0], planes((scene - mean) / std), 1e-6)
    np.testing.assert_array_equal(batch["depth"][0], planes(depth))


@pytest.mark.parametrize("mark", [fb.Image, np.asarray])
def test_a_raster_beside_a_photograph_is_not_the_image(load, mark):
    photo, heat = bits((8, 9, 3), "uint8"), bits((8, 9, 3), "uint8", seed=1)
    steps = [T.RandomHorizontalFlip(1), T.RandomInvert(1), T.ToTensor()]
    batch = load([{"heat": fb.Raster(heat), "image": mark(photo)}], steps)
    np.testing.assert_allclose(batch["image"][0], planes(255 - photo)[..., ::-1] / 255, 1e-6)
    np.testing.assert_array_equal(batch["heat"][0], planes(heat)[..., ::-1], strict=True)


def test_masks_and_boxes_follow_a_raster(load):
    scene, mask = bits((20, 30, 6)), bits((20, 30), "uint8")
    sample = {"x": fb.Raster(scene), "mask": fb.Mask(mask), "boxes": fb.Boxes([[2, 3, 10, 12]])}
    batch = load([sample], [T.RandomHorizontalFlip(1), T.Pad(1, fill=7)])
    expected = np.pad(planes(scene)[..., ::-1], ((0, 0), (1, 1), (1, 1)), constant_values=7)
    np.testing.assert_array_equal(batch["x"][0], expected, strict=True)
    np.testing.assert_array_equal(batch["mask"][0, 1:-1, 1:-1], mask[:, ::-1])
    assert batch["boxes"][0].tolist() == [[21, 4, 29, 13]]


def test_an_unmarked_image_of_16_bits_beside_a_mask_is_a_raster(load):
    scene = bits((20, 30, 6))
    batch = load([{"image": scene, "mask": fb.Mask(bits((20, 30), "uint8"))}], [T.CenterCrop(10)])
    np.testing.assert_array_equal(batch["image"][0], planes(scene)[:, 5:15, 10:20], strict=True)


def test_pad_keeps_the_values_and_the_dtype(load):
    scenes = bits((5, 9, 6)), bits((7, 4, 6))
    batch = load([{"image": fb.Raster(s), "depth": fb.Raster(s[..., 0])} for s in scenes], pad=4)
    expected = np.zeros((2, 6, 8, 12), np.uint16)
    expected[0, :, :5, :9], expected[1, :, :7, :4] = map(planes, scenes)
    np.testing.assert_array_equal(batch["image"], expected, strict=True)
    np.testing.assert_array_equal(batch["depth"], expected[:, :1], strict=True)
    assert batch["pixel_mask"].sum(axis=(1, 2)).tolist() == [45, 28]


def test_buckets(tmp_path):
    scenes = [np.full((*size, 5), 40_000, np.uint16) for size in [(20, 40), (40, 20)] * 2]
    data = fb.pack([(fb.Raster(scene), 0) for scene in scenes], tmp_path / "pack")
    assert data.sizes.tolist() == [[20, 40], [40, 20]] * 2
    with fb.Loader(data, 2, buckets=[(8, 16), (16, 8)], output="numpy") as loader:
        found = {(x.shape, x.dtype.name, x.min(), x.max()) for x, _ in loader}
    assert found == {((2, 5, *size), "uint16", 40_000, 40_000) for size in [(8, 16), (16, 8)]}


def test_mixup_rounds_whole_numbers(load):
    scenes = bits((6, 6, 5)), bits((6, 6, 5), seed=1)
    x, y = load([(fb.Raster(s), at) for at, s in enumerate(scenes)], [T.MixUp(num_classes=2)])
    assert x.dtype == "uint16"
    assert np.abs(x - np.tensordot(y.astype(float), list(map(planes, scenes)), 1)).max() < 0.52


def test_views_and_functions_get_the_rasters_own_dtype(load):
    scene = bits((12, 12, 5), "int16")
    views = T.Views([T.CenterCrop(4)], [T.RandomVerticalFlip(1), lambda x: x + 0, T.ToTensor()])
    (crop, floats), _ = load([(fb.Raster(scene), 0)], [views])
    np.testing.assert_array_equal(crop[0], planes(scene)[:, 4:8, 4:8], strict=True)
    np.testing.assert_array_equal(floats[0], planes(scene)[:, ::-1].astype("f"), strict=True)


def test_a_folder_of_deep_tiffs_packs_and_unpacks_as_rasters(tmp_path):
    scenes = {f"{name}/{at}.tif": bits((20, 24, 13), seed=at) for at, name in enumerate("aab")}
    for key, scene in scenes.items():
        (path := tmp_path / "tiffs" / key).parent.mkdir(exist_ok=True, parents=True)
        tifffile.imwrite(path, scene, photometric="minisblack", planarconfig="contig")
    data = fb.pack(tmp_path / "tiffs", tmp_path / "pack")
    unpack(data._store, tmp_path / "out")
    assert data.labels.tolist() == [0, 0, 1]
    for at, (key, scene) in enumerate(scenes.items()):
        np.testing.assert_array_equal(data[at][0], scene, strict=True)
        np.testing.assert_array_equal(np.load(tmp_path / "out" / f"{key}.npy"), scene, strict=True)


def test_a_generator_may_reuse_its_array_and_its_file(tmp_path):
    def samples(scene):
        for level in range(3):
            scene[:] = level
            np.save(tmp_path / "a.npy", scene)
            yield {"a": fb.Raster(scene), "b": fb.Raster(tmp_path / "a.npy")}

    data = fb.pack(samples(np.zeros((4, 4), np.int16)), tmp_path / "pack")
    assert [(data[at]["a"].max(), data[at]["b"].max()) for at in range(3)] == [
        (n, n) for n in range(3)
    ]


def test_a_raster_with_other_bands_or_no_file_is_a_bad_sample(tmp_path):
    first = fb.Raster(bits((4, 4, 5)))
    with pytest.raises(DataError, match=r"Sample 1 .*6 × uint16.*5 × uint16"):
        fb.pack([first, fb.Raster(bits((4, 4, 6)))], tmp_path / "bands")
    with pytest.raises(DataError, match=r"Sample 1 .*gone\.tif"):
        fb.pack([first, fb.Raster(tmp_path / "gone.tif")], tmp_path / "gone")


def test_a_preview_stretches_each_band_past_outliers_and_nan(tmp_path):
    ramp = np.tile(np.linspace(0.2, 0.3, 100, dtype="f"), (100, 1))
    scene = np.dstack([ramp, ramp.T, ramp, ramp])
    scene[0, 0], scene[0, 1] = 1e9, np.nan
    spec = fb.pack([{"image": fb.Raster(scene)}], tmp_path / "pack")._store.spec
    (picture,) = Drawing(spec, [], {"image": planes(scene)}).tile().pictures
    assert picture[0, 1].tolist() == [0, 0, 0]
    assert picture[99, 0].tolist() == [0, 255, 0]
    assert np.abs(picture[50, 50].astype(int) - 128).max() < 4


def geotiff(values, nodata="-9999"):
    tifffile.imwrite(file := io.BytesIO(), values, extratags=[(42113, "s", 0, nodata)])
    return fb.Raster(file.getvalue())


HEIGHTS = np.arange(100, 164, dtype=np.int16).reshape(8, 8)
WITH_GAP = np.where(HEIGHTS < 120, -9999, HEIGHTS).astype(np.int16)


@pytest.mark.parametrize("step", [T.Resize(4), T.RandomRotation((9, 9), interpolation="bilinear")])
@pytest.mark.parametrize("beside", [{}, {"image": np.zeros((8, 8, 3), np.uint8)}])
def test_no_data_is_not_blended_into_real_values(load, step, beside):
    samples = [{"height": geotiff(values), **beside} for values in (HEIGHTS, WITH_GAP)]
    with pytest.raises(UsageError, match=r"in 'height' has pixels of -9999, .* \"no data\""):
        load(samples, [step])


def test_no_data_may_be_moved_and_a_raster_without_it_blended(load):
    turn = T.RandomRotation((180, 180), interpolation="bilinear")
    steps = [T.RandomHorizontalFlip(1), T.Resize(16, "nearest"), turn]
    (x,) = load([geotiff(WITH_GAP)], steps)
    assert np.array_equal(x[0], WITH_GAP[::-1].repeat(2, 0).repeat(2, 1))
    blended = [load([raster], [T.Resize(4)]) for raster in (geotiff(HEIGHTS), fb.Raster(HEIGHTS))]
    assert np.array_equal(*blended)


def test_no_data_is_known_after_resizing_while_packing_and_in_a_concatenation(tmp_path):
    whole = fb.pack([geotiff(HEIGHTS)], tmp_path / "a")
    data = fb.concat([whole, fb.pack([geotiff(WITH_GAP, "-9999.0")], tmp_path / "b", resize=6)])
    with pytest.raises(UsageError, match="The raster has pixels of -9999,"):
        list(fb.Loader(data, 2, transform=[T.Resize(4)]))
