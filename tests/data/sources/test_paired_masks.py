"""`masks=` pairs a folder of images with a folder of masks, or says why it cannot."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image

import forebay as fb
from forebay.errors import DataError, UsageError

SIZE = 6, 8


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)


def write(root, *pairs):
    """The image of pair n has the grey level 20 n, and its mask has the class n."""
    for number, (image, mask) in enumerate(pairs, 1):
        if image:
            save(root / image, np.full((*SIZE, 3), 20 * number, np.uint8))
        if mask:
            save(root / mask, np.full(SIZE, number, np.uint8))


def numbers(data):
    """Check that each image has its own mask, and return the numbers of the pairs."""
    found = [(round(it["image"].mean() / 20), int(it["mask"].max())) for it in data]
    assert all(image == mask for image, mask in found)
    return [mask for _, mask in found]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("image", "mask", "source", "masks"),
    [
        ("a/{}.jpg", "b/{}.png", "a", "b"),
        ("a/{}/x.JPG", "b/{}/x.bmp", "a", "b"),
        ("a/{}.jpg", "b/{}_mask.gif", "a", "b"),
        ("a/{}.jpg", "b/{}.jpg.png", "a", "b"),
        ("a/Img_{}.jpg", "b/mask_{}.png", "a", "b"),
        ("a/class{0}/{0}.jpg", "b/{}.png", "a", "b"),
        ("a/bonn/{}_leftImg8bit.png", "b/bonn/{}_gtFine_labelIds.png", "a", "b"),
        ("a/{}_sat.jpg", "a/{}_mask.png", "a", "a"),
        ("a/{}.jpg", "a/truth/{}.png", "a", "a/truth"),
        ("a/photos/{}.jpg", "a/{}.png", "a/photos", "a"),
        ("a/{}/images/x.png", "a/{}/masks/x.png", "a", "a"),
        ("a/{}/image.png", "a/{}/mask.png", "a", "a"),
        ("a/{}.jpg", "a/{}.png", "a", "a/*.png"),
        ("a/{}_eye.tif", "b/{}_manual1.gif", "a/*_eye.tif", "b/**/*_manual1.gif"),
    ],
)
def test_files_are_paired_by_name(tmp_path, image, mask, source, masks):
    write(tmp_path, *[(image.format(name), mask.format(name)) for name in (1, 10, 2)])
    assert sorted(numbers(fb.pack(source, "d.fb", masks=masks))) == [1, 2, 3]


def test_a_choice_of_masks_is_refused_until_a_pattern_makes_it(tmp_path):
    write(tmp_path, ("a/1.jpg", "b/1_seg.png"), (None, "b/1_mask.png"))
    with pytest.raises(DataError, match=r"which of 1_mask.png, 1_seg.png in b is the mask of 1"):
        fb.pack("a", "d.fb", masks="b")
    assert numbers(fb.pack("a", "d.fb", masks="b/*_seg.png")) == [1]


def test_files_with_no_partner_are_named_or_skipped(tmp_path):
    write(tmp_path, ("a/1.jpg", "b/1.png"), ("a/2.jpg", None), (None, "b/3.png"))
    with pytest.raises(DataError, match=r"1 image with no mask: 2.jpg.\n.*no image: 3.png"):
        fb.pack("a", "d.fb", masks="b")
    with pytest.warns(fb.errors.ForebayWarning):
        assert numbers(fb.pack("a", "d.fb", masks="b", on_error="skip")) == [1]
    lines = (tmp_path / "d.fb/skipped.jsonl").read_text().splitlines()
    assert sorted(json.loads(line)["key"] for line in lines) == ["2.jpg", "3.png"]


@pytest.mark.parametrize("masks", ["b/{}/7.png", "b/{}_masks/7.png"])
def test_a_split_takes_only_its_own_masks(tmp_path, masks):
    pairs = [(f"a/{split}/7.jpg", masks.format(split)) for split in ("train", "val")]
    write(tmp_path, *pairs, ("a/test/7.jpg", None))
    with pytest.raises(DataError, match="holds the splits test, train, val"):
        fb.pack("a", "d.fb", masks="b")
    assert numbers(fb.pack("a", "val.fb", masks="b", split="validation")) == [2]
    assert numbers(fb.pack("a/val", "own.fb", masks="b")) == [2]
    assert numbers(fb.pack("a", "both.fb", masks="b", split="train+val")) == [1, 2]


def test_the_masks_of_another_split_are_refused(tmp_path):
    write(tmp_path, ("a/train/1.jpg", "b/val/1.png"))
    with pytest.raises(DataError, match="split train, and the masks in b/val of val"):
        fb.pack("a/train", "d.fb", masks="b/val")


def test_splits_of_images_may_share_one_folder_of_masks(tmp_path):
    write(tmp_path, ("a/train/1.jpg", "b/1.png"), ("a/val/2.jpg", "b/2.png"))
    assert numbers(fb.pack("a", "d.fb", masks="b", split="val")) == [2]


@pytest.mark.parametrize("mode", ["P", "RGB", "RGBA", "LA", "I;16"])
def test_every_mode_gives_the_class_numbers(tmp_path, mode):
    write(tmp_path, ("a/1.jpg", None))
    classes = np.arange(48, dtype=np.uint8).reshape(SIZE)
    mask = Image.fromarray(classes).convert(mode)
    if mode == "P":
        mask.putpalette(np.random.default_rng(0).bytes(768))
    save(tmp_path / "b/1.png", mask)
    assert_array_equal(fb.pack("a", "d.fb", masks="b")[0]["mask"], classes)


@pytest.mark.parametrize(
    ("name", "pixels", "problem"),
    [
        ("1.png", np.zeros((8, 6), "u1"), "8 wide and 6 high, but its mask is 6 wide and 8 high"),
        ("1.png", np.full((*SIZE, 3), (128, 0, 0), "u1"), "mask that has colours"),
        ("1.png", np.zeros((*SIZE, 4), "u1"), "has transparent pixels"),
        ("1.jpg", np.zeros(SIZE, "u1"), "is a JPEG, which blurs"),
    ],
)
def test_a_mask_that_would_mislead_is_refused(tmp_path, name, pixels, problem):
    write(tmp_path, ("a/1.jpg", None))
    save(tmp_path / "b" / name, pixels)
    with pytest.raises(DataError, match=rf"a/1.jpg \(with b/{name}\) .*{problem}"):
        fb.pack("a", "d.fb", masks="b")


def test_palettes_that_number_a_colour_differently_are_refused(tmp_path):
    write(tmp_path, ("a/1.jpg", None), ("a/2.jpg", None))
    for name, colours in (("1", [0, 0, 0, 9, 0, 0, 0, 9, 0]), ("2", [0, 0, 0, 0, 9, 0])):
        (mask := Image.new("P", SIZE[::-1], 1)).putpalette(colours)
        save(tmp_path / f"b/{name}.png", mask)
    with pytest.raises(DataError, match=r"#000900 the number 1 in its palette, where another .* 2"):
        fb.pack("a", "d.fb", masks="b")


def test_tiffs_of_many_bands_become_rasters(tmp_path):
    write(tmp_path, (None, "b/1.png"))
    (tmp_path / "a").mkdir()
    bands = np.random.default_rng(0).integers(0, 9999, (*SIZE, 5), np.uint16)
    tifffile.imwrite("a/1.tif", bands, photometric="minisblack", planarconfig="contig")
    assert_array_equal(fb.pack("a", "d.fb", masks="b")[0]["image"], bands)
    sample = fb.pack("a", "small.fb", masks="b", resize=3)[0]
    assert (sample["image"].shape, sample["mask"].shape) == ((3, 4, 5), (3, 4))
    assert fb.pack("a", "alone.fb", resize=3)[0][0].shape == (3, 4, 5)


def test_a_mask_of_the_stored_pixels_turns_with_its_photo(tmp_path):
    (exif := Image.Exif())[274] = 6
    classes = np.arange(48, dtype=np.uint8).reshape(SIZE)
    save(tmp_path / "a/1.jpg", np.zeros((*SIZE, 3), np.uint8), exif=exif)
    save(tmp_path / "b/1.png", classes)
    assert_array_equal(fb.pack("a", "d.fb", masks="b")[0]["mask"], np.rot90(classes, -1))


@pytest.mark.parametrize("copy", [True, False])
def test_an_update_takes_in_a_new_pair_and_a_changed_mask(tmp_path, copy):
    write(tmp_path, ("set/a/1.jpg", "set/b/1.png"), ("set/a/2.jpg", "set/b/2.png"))
    save(tmp_path / "set/b/2.png", np.arange(48, dtype=np.uint8).reshape(SIZE))
    fb.pack("set/a", "d.fb", masks="set/b", copy=copy)
    write(tmp_path, (None, None), (None, "set/b/2.png"), ("set/a/3.jpg", "set/b/3.png"))
    assert numbers(fb.pack("set/a", "d.fb", masks="set/b", update=True)) == [1, 2, 3]
    if not copy:
        shutil.move("set", "moved")
        assert numbers(fb.open("d.fb", root="moved")) == [1, 2, 3]


def test_archives_and_urls_are_read_in_place(tmp_path):
    write(tmp_path, ("set/a/1.jpg", "set/b/1.png"), ("set/a/2.jpg", "set/b/2.png"))
    for name in "ab":
        shutil.make_archive(name, "zip", "set", name)
    with ThreadPoolExecutor(1) as executor:
        data = fb.pack("a.zip", "z.fb", masks="b.zip", copy=False, executor=executor)
    assert numbers(data) == [1, 2]
    fsspec.filesystem("memory").put("set", url := f"memory://{tmp_path.name}", recursive=True)
    assert numbers(fb.pack(f"{url}/a", "u.fb", masks=f"{url}/b", copy=False)) == [1, 2]
    with pytest.raises(UsageError, match="cannot be read in place"):
        fb.pack(f"{url}/a", "mixed.fb", masks="set/b", copy=False)


def test_the_command_takes_masks_and_tiles(tmp_path, command):
    write(tmp_path, ("a/1.jpg", "b/1.png"))
    assert "1 sample" in command("pack", "a", "d.fb", "--masks", "b", "--dry-run").out
    command("pack", "a", "d.fb", "--masks", "b", "--tiles")
    assert all(field.tiled for field in fb.open("d.fb")._store.spec.fields)
    assert numbers(fb.open("d.fb")) == [1]
