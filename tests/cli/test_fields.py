"""`preview`, `info`, `bench` and `verify`, on packs with more than an image and a class."""

import json

import numpy as np
import pytest
from making import forge, pillow

import forebay as fb
from forebay.media import contact_sheet, overlays

SIDE, GAP = 96, 6


def named(samples, path, classes):
    fb.pack(samples, path)
    forge(path, lambda manifest, _: manifest.update(classes=classes))
    return path


def square():
    """A black picture, and a mask of its white square from 30 to 70 across and 20 to 60 down."""
    mask = np.zeros((SIDE, SIDE), np.uint8)
    mask[20:60, 30:70] = 1
    return fb.Image(np.dstack([mask * 255] * 3)), mask


def extent(chosen):
    rows, columns = np.nonzero(chosen)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.fixture
def drawn(command, tmp_path):
    def draw(pack, seed=0):
        flags = "--count", 1, "--image-size", SIDE, "--seed", seed
        command("preview", pack, "-o", tmp_path / "out.png", *flags)
        return pillow(tmp_path / "out.png")[GAP : GAP + SIDE, GAP:-GAP].astype(int)

    return draw


@pytest.fixture
def written(monkeypatch):
    """The lines that are drawn."""
    lines, wrap = [], contact_sheet.wrap

    def watched(*arguments):
        found = wrap(*arguments)
        lines.extend(line for line, _ in found)
        return found

    for module in (contact_sheet, overlays):
        monkeypatch.setattr(module, "wrap", watched)
    return lines


@pytest.mark.parametrize(
    "mark",
    [
        lambda mask: fb.Boxes([[30, 20, 70, 60]]),
        lambda mask: fb.Boxes([[30, 20, 40, 40]], format="xywh"),
        lambda mask: fb.Boxes([[50, 40, 40, 40]], format="cxcywh"),
        fb.Mask,
        lambda mask: fb.Mask(mask[None]),
    ],
)
def test_boxes_and_masks_lie_on_what_they_mark_after_the_augmentation(mark, drawn, tmp_path):
    image, mask = square()
    fb.pack([(image, mark(mask))], tmp_path / "marked")
    fb.pack([image], tmp_path / "bare")
    white, coloured = drawn(tmp_path / "bare", 3)[..., 0] > 127, drawn(tmp_path / "marked", 3)
    assert extent(white) != [30, 20, 70, 60]
    assert extent(np.ptp(coloured, axis=2) > 30) == pytest.approx(extent(white), abs=2)


def test_a_mask_of_half_the_size_is_laid_over_its_image(drawn, tmp_path):
    image, mask = square()
    fb.pack([(image, fb.Mask(mask[::2, ::2]))], tmp_path / "pack")
    tile = drawn(tmp_path / "pack", 3)
    assert extent(np.ptp(tile, axis=2) > 30) == pytest.approx(extent(tile.min(2) > 160), abs=3)


def test_a_keypoint_is_drawn_unless_it_is_missing(drawn, tmp_path):
    pixels = np.zeros((SIDE, SIDE, 3), np.uint8)
    pixels[30:50, 40:60] = 255
    fb.pack([(fb.Image(pixels), fb.Keypoints([[[50, 40], [np.nan] * 2]]))], tmp_path / "pack")
    tile = drawn(tmp_path / "pack", 3)
    dot, white = np.argwhere(np.ptp(tile, axis=2) > 30), np.argwhere(tile.min(2) > 200)
    assert dot.mean(0) == pytest.approx(white.mean(0), abs=1.5)
    assert np.ptp(dot, axis=0).max() < 8


def test_flow_stands_beside_its_image(drawn, tmp_path):
    flow = np.broadcast_to(np.float32([0, 1]), (SIDE, SIDE, 2))
    fb.pack([{"image": square()[0], "flow": fb.Flow(flow)}], tmp_path / "pack")
    tile = drawn(tmp_path / "pack")
    assert not np.ptp(tile[:, :SIDE], axis=2).any()
    assert np.abs(tile[:, -SIDE:] - (255, 230, 0)).max() < 8  # Middlebury's colour for down.


def test_classes_and_captions_are_written(drawn, written, tmp_path):
    target = {"boxes": fb.Boxes([[0, 0, SIDE, SIDE]]), "iscrowd": [0], "labels": [1]}
    caption = "Кошка 猫\x1b[2J\n" + "on a bench " * 10_000
    samples = [{"image": square()[0], "target": target, "caption": caption}]
    drawn(named(samples, tmp_path / "boxes", ["cat", "dog"]))
    assert (written[0], len(written), written[-1][-1]) == ("dog", 6, "…")
    assert " ".join(written[1:]).startswith("Кошка 猫\\x1b[2J on a bench on")
    written.clear()
    drawn(named([(square()[0], np.float32([1, 0, 1]))], tmp_path / "labels", ["a", "b", "c"]))
    assert written == ["a, c"]


def test_fields_are_listed_measured_and_verified(command, tmp_path):
    samples = [
        {"image": square()[0], "boxes": fb.Boxes([[0, 0, 9, 9]] * n), "labels": np.zeros(n, int)}
        for n in (2, 0, 5)
    ]
    pack = named(samples, tmp_path / "pack", ["cat", "dog"])
    lines = [" ".join(line.split()) for line in command("info", pack).out.splitlines()]
    assert {
        "classes 2: cat, dog",
        "fields image image 96 high, 96 wide",
        "boxes xyxy boxes 0 to 5 boxes a sample",
        "labels array int64, of shape (2,) in the first sample",
    } <= set(lines)
    assert not any(line.startswith("unlabelled") for line in lines)
    facts = json.loads(command("info", pack, "--json").out)
    assert (facts["unlabelled"], facts["class_counts"], facts["height"]["max"]) == (0, [], SIDE)
    assert "3×32×32" in command("bench", pack, "--seconds", 0.01, "--image-size", 32).out
    assert "is intact" in command("verify", pack).out
