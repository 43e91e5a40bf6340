import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from making import encoded, picture, write_files, write_tar
from PIL import Image

import forebay as fb
from forebay.errors import DataError, ForebayWarning, UsageError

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
    "stack.tif": (encoded(picture(6, 8), "TIFF", **PAGES), "several pages"),
    "moving.webp": (encoded(picture(6, 8), "WEBP", **PAGES), "several pages"),
}


@pytest.mark.parametrize("name", LOSSY)
def test_what_an_image_loses_is_told_once_with_its_name(name, tmp_path):
    content, loss = LOSSY[name]
    source = write_files(tmp_path / "source", {f"a/{name}": content, f"b/{name}": content})
    with pytest.warns(ForebayWarning, match=f"{name} has {loss}") as told:
        fb.pack(source, tmp_path / "pack")
    assert len(told) == 1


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
    with pytest.warns(ForebayWarning, match="16-bit numbers are cut to 8"):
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


def photo(pixels, orientation, kind="PNG"):
    """A file that a viewer shows as `pixels`."""
    exif = Image.Exif()
    exif[274] = orientation
    stored = {2: pixels[:, ::-1], 3: np.rot90(pixels, 2), 6: np.rot90(pixels)}[orientation]
    return encoded(stored.copy(), kind, exif=exif)


@pytest.mark.parametrize("orientation", [2, 3, 6])
@pytest.mark.parametrize("given", ["path", "pillow"])
def test_a_turned_photo_and_its_mask_are_aligned_or_bring_a_warning(orientation, given, tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(photo(MASK * 255, orientation, "JPEG"))
    with Image.open(path) as image:
        samples = [{"image": fb.Image(path if given == "path" else image), "mask": fb.Mask(MASK)}]
        for use in (loaded, lambda samples: fb.pack(samples, tmp_path / "as stored")):
            with pytest.warns(ForebayWarning, match="(?s)EXIF orientation.*exif_rotate=True"):
                use(samples)
        batch = loaded(fb.pack(samples, tmp_path / "turned", exif_rotate=True))
    assert np.array_equal(batch["image"][0, 0] > 127, MASK)
    assert np.array_equal(batch["mask"][0], MASK)


def test_a_mask_with_the_orientation_of_its_photo_turns_with_it(tmp_path):
    samples = [{"image": fb.Image(photo(MASK, 6)), "mask": fb.Mask(photo(MASK, 6))}]
    assert np.array_equal(fb.pack(samples, tmp_path / "as stored")[0]["mask"], np.rot90(MASK))
    turned = fb.pack(samples, tmp_path / "turned", exif_rotate=True)[0]
    assert np.array_equal(turned["mask"], MASK)
    assert np.array_equal(turned["image"][..., 0], MASK)


def test_exif_rotate_is_refused_where_it_would_do_harm_or_nothing(tmp_path):
    samples = [{"image": fb.Image(photo(MASK, 6)), "mask": fb.Mask(np.rot90(MASK))}]
    with pytest.raises(DataError, match="fits image as it is stored"):
        fb.pack(samples, tmp_path / "pack", exif_rotate=True)
    with pytest.raises(UsageError, match="have none"):
        fb.pack([(b"abc", 0)], tmp_path / "other", exif_rotate=True)
