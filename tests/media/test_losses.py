import io
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from making import encoded, picture, write_files, write_tar
from PIL import Image

import forebay as fb
from forebay.errors import DataError

DEEP = np.random.default_rng(0).integers(0, 1 << 16, (6, 8, 4)).astype(">u2")
MASK = np.zeros((48, 32), np.uint8)
MASK[:16, :8] = 1


def deep_png(channels):
    head = struct.pack(">IIBB3x", 8, 6, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels])
    rows = b"".join(b"\0" + row.tobytes() for row in DEEP[..., :channels])
    chunks = b"IHDR" + head, b"IDAT" + zlib.compress(rows), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def deep_tiff():
    tags = {256: 8, 257: 6, 258: 16, 262: 2, 273: 98, 277: 3, 279: 288}
    entries = b"".join(struct.pack(">HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    return b"MM\0*\0\0\0\x08\0\x07" + entries + bytes(4) + DEEP[..., :3].tobytes()


def loaded(data):
    with fb.Loader(data, 1, workers=0, output="numpy") as loader:
        return next(iter(loader))


PAGES = {"save_all": True, "append_images": [Image.fromarray(picture(6, 8, 1))]}
LOSSY = {
    **{f"{channels}.png": (deep_png(channels), "more than 8 bits") for channels in (1, 2, 3, 4)},
    "a.tif": (deep_tiff(), "more than 8 bits"),
    "a.ppm": (b"P6 8 6 65535\n" + DEEP[..., :3].tobytes(), "more than 8 bits"),
    "12 of 16.png": (encoded(DEEP[..., 0].astype("u2") >> 4, "PNG"), "more than 8 bits"),
    "8 of 16.png": (encoded(DEEP[..., 0].astype("u2") >> 8, "PNG"), "more than 8 bits"),
    "infrared.tif": (encoded((DEEP >> 8).astype("u1"), "TIFF"), "a band that"),
    "stack.tif": (encoded(picture(6, 8), "TIFF", **PAGES), "several pages"),
    "moving.webp": (encoded(picture(6, 8), "WEBP", **PAGES), "several pages"),
}


@pytest.mark.parametrize("name", LOSSY)
def test_a_file_that_rgb_cannot_hold_is_a_bad_sample(name, tmp_path):
    content, loss = LOSSY[name]
    files = {f"a/{name}": content, "a/good.png": encoded(MASK, "PNG")}
    source = write_files(tmp_path / "source", files)
    with pytest.raises(DataError, match=f"{name} has {loss}"):
        fb.pack(source, tmp_path / "pack")


@pytest.mark.parametrize(
    "use",
    [
        lambda root, dest: fb.pack(root, dest, frames=True),
        lambda root, dest: fb.pack(root, dest, resize=4),
        lambda root, dest: fb.pack(root, dest, executor=ThreadPoolExecutor(1)),
        lambda root, dest: fb.pack(
            write_tar(root / "a.tar", {"1.png": deep_png(3), "1.cls": b"0"}), dest
        ),
        lambda root, dest: fb.pack([{"x": fb.Image(root / "v/1.png")}], dest),
        lambda root, dest: fb.open(root)[0],
        lambda root, dest: loaded(root),
        lambda root, dest: loaded([{"x": fb.Image(root / "v/1.png")}]),
    ],
)
def test_sixteen_bits_are_never_cut_in_silence(use, tmp_path):
    with pytest.raises(DataError, match="more than 8 bits"):
        use(write_files(tmp_path / "source", {"v/1.png": deep_png(3)}), tmp_path / "pack")


@pytest.mark.parametrize(
    ("content", "message"),
    [(deep_png(3), "cut to 8"), (encoded(MASK / np.float32(2), "TIFF"), "holds floats")],
    ids=["deep", "floats"],
)
def test_a_mask_whose_numbers_would_change_is_refused(content, message, tmp_path):
    for use in (loaded, lambda samples: fb.pack(samples, tmp_path / "pack")):
        with pytest.raises(DataError, match=message):
            use([{"mask": fb.Mask(content)}])


@pytest.mark.parametrize("shape", [(8, 8), (8, 8, 2), (8, 8, 3)])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_an_image_of_other_numbers_loads_but_is_not_packed(shape, dtype, tmp_path):
    samples = [{"image": fb.Image(np.full(shape, 70_000, dtype))}]
    assert (loaded(samples)["image"] == 70_000).all()
    with pytest.raises(DataError, match=f"Sample 0 has an fb.Image .* {dtype} of shape"):
        fb.pack(samples, tmp_path / "pack")


def every_way(content, tmp_path):
    """A file's pixels from a pack, from a folder and from a list."""
    root = write_files(tmp_path / "source", {"a/1.png": content})
    listed = loaded([{"x": fb.Image(content)}])["x"][0].transpose(1, 2, 0)
    return fb.pack(root, tmp_path / "pack")[0][0], fb.open(root)[0][0], listed


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("ink", [0, 255])
def test_ink_on_a_transparent_ground_stays_visible(ink, mode, tmp_path):
    if mode == "P":
        image = Image.fromarray(MASK)
        image.putpalette([ink] * 6)
        image.info["transparency"] = 0
    else:
        image = Image.fromarray(np.dstack([np.full_like(MASK, ink), MASK * 255])).convert(mode)
    image.save(file := io.BytesIO(), "PNG")
    for pixels in every_way(file.getvalue(), tmp_path):
        assert np.array_equal(pixels[..., 1], np.where(MASK, ink, 255 - ink))


def test_grey_that_was_widened_to_sixteen_bits_is_exact(tmp_path):
    grey = picture(6, 8)[..., 0]
    for pixels in every_way(encoded(grey.astype("u2") * 257, "PNG"), tmp_path):
        assert np.array_equal(pixels[..., 0], grey)


def test_a_fourth_band_of_an_array_is_not_dropped(tmp_path):
    bands = (DEEP >> 8).astype("u1")
    with pytest.raises(DataError, match=r"as fb\.Raster"):
        fb.pack([{"image": fb.Image(bands)}], tmp_path / "marked")
    assert np.array_equal(fb.pack([{"image": bands}], tmp_path / "plain")[0]["image"], bands)


def test_a_jpeg_with_missing_blocks_is_a_bad_sample(tmp_path):
    whole = encoded(picture(128, 128), "JPEG", quality=95)
    root = write_files(tmp_path / "source", {"a/1.jpg": whole[: len(whole) // 2] + b"\xff\xd9"})
    for use in (lambda: fb.pack(root, tmp_path / "pack"), lambda: fb.open(root)[0]):
        with pytest.raises(DataError, match="is damaged"):
            use()
