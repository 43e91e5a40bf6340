import re
import struct

import numpy as np
import pytest
from making import encoded, picture, pillow, write_files
from PIL import Image, ImageOps

import forebay as fb
from forebay import transforms as T
from forebay.errors import DataError

RGB = Image.fromarray(picture(90, 120))
SIXTEEN = np.random.default_rng(0).integers(0, 1 << 16, (20, 30), np.uint16)


def every_way(root, files, **options):
    """The first image as a pack and a folder give it, by index and through a loader."""
    folder = write_files(root / "source", files)
    sets = [fb.pack(folder, root / "pack", **options)] + ([] if options else [fb.open(folder)])
    for data in sets:
        yield data[0][0]
        with fb.Loader(data, 1, output="numpy") as loader:
            yield next(iter(loader))[0][0].transpose(1, 2, 0)


KINDS = {
    "cmyk.jpg": encoded(RGB.convert("CMYK")),
    "grey.JPEG": encoded(RGB.convert("L"), quality=98),
    "progressive.jpg": encoded(RGB, progressive=True),
    "restarts.jpg": encoded(RGB, restart_marker_blocks=3),
    "really-png.JPEG": encoded(RGB, "PNG"),
    "really-gif.jpg": encoded(RGB, "GIF"),
    "palette.png": encoded(RGB.convert("P"), "PNG"),
    "alpha.PNG": encoded(RGB.convert("RGBA"), "PNG"),
    "bits.png": encoded(RGB.convert("1"), "PNG"),
    "a.WebP": encoded(RGB, "WEBP"),
    "a.bmp": encoded(RGB, "BMP"),
    "a.ppm": encoded(RGB, "PPM"),
    "a.TIF": encoded(RGB, "TIFF", compression="tiff_lzw"),
}


@pytest.mark.parametrize("name", KINDS)
def test_pixels_are_pillows(name, tmp_path):
    for found in every_way(tmp_path, {name: KINDS[name]}):
        assert np.array_equal(found, pillow(KINDS[name]))


@pytest.mark.parametrize(("suffix", "kind"), [("png", "PNG"), ("tiff", "TIFF"), ("pgm", "PPM")])
def test_sixteen_bit_grey_is_exact_or_refused(suffix, kind, tmp_path):
    deep = every_way(tmp_path / "deep", {f"a.{suffix}": encoded(SIXTEEN, kind)})
    if kind == "TIFF":  # A pack takes it as a raster.
        np.testing.assert_array_equal(next(deep), SIXTEEN, strict=True)
        np.testing.assert_array_equal(next(deep), SIXTEEN[..., None], strict=True)
    with pytest.raises(DataError, match=r"more than 8 bits.*fb\.Raster"):
        next(deep)
    for found in every_way(tmp_path, {f"a.{suffix}": encoded((SIXTEEN >> 8) * 257, kind)}):
        assert np.array_equal(found, np.dstack([SIXTEEN >> 8] * 3))


def test_partial_transparency_is_blended_with_white(tmp_path):
    layer = RGB.copy()
    layer.putalpha(128)
    expected = np.rint((np.array(RGB, int) * 128 + 255 * 127) / 255)
    for found in every_way(tmp_path, {"a.png": encoded(layer, "PNG")}):
        assert np.array_equal(found, expected)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_unless_it_is_declined(orientation, tmp_path):
    exif = Image.Exif()
    exif[274] = orientation
    files = {"a.jpg": encoded(RGB, exif=exif, quality=95)}
    for found in every_way(tmp_path / "as stored", files, exif_rotate=False):
        assert np.array_equal(found, pillow(files["a.jpg"]))
    with Image.open(tmp_path / "as stored/source/a.jpg") as image:
        upright = np.array(ImageOps.exif_transpose(image))
    for found in every_way(tmp_path / "turned", files):
        assert np.array_equal(found, upright)


def huge_jpeg():
    data = encoded(RGB)
    at = data.index(b"\xff\xc0") + 5
    return data[:at] + struct.pack(">HH", 60_000, 60_000) + data[at + 4 :]


BAD = {
    "is empty": b"",
    "is cut short": encoded(RGB, quality=95)[:-2000],
    "is a web page": b"<!DOCTYPE html><title>404</title>",
    "is not an image": b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n",
    "has 32 bits": encoded(SIXTEEN.astype(np.float32), "TIFF"),
    "is too large: 60,000×60,000": huge_jpeg(),
}


@pytest.mark.parametrize("problem", BAD)
def test_a_bad_file_is_refused_with_its_path_and_its_fault(problem, tmp_path):
    folder = write_files(tmp_path / "source", {"cat/bad.jpg": BAD[problem]})
    message = re.escape(f"{folder / 'cat/bad.jpg'} {problem}")
    with pytest.raises(DataError, match=message):
        fb.pack(folder, tmp_path / "pack")
    with pytest.raises(DataError, match=message):
        fb.open(folder)[0]
    with pytest.raises(DataError, match=message):
        list(fb.Loader(folder, transform=T.CenterCrop(8)))


def test_unusual_public_jpegs_load_as_in_pillow_or_are_refused_by_name(public_data, tmp_path):
    refused = []
    for path in sorted((public_data / "jpeg").iterdir()):
        ways = every_way(tmp_path / path.stem, {path.name: path.read_bytes()})
        try:
            with Image.open(path) as image:
                expected = np.array(ImageOps.exif_transpose(image).convert("RGB"))
        except OSError:
            refused.append(path.name)
            with pytest.raises(DataError, match=path.name):
                next(ways)
        else:
            assert all(np.array_equal(found, expected) for found in ways), path
    assert refused == ["testorig12.jpg"]
