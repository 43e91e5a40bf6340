"""Draw the pictures of the transforms in docs/transforms.md, on a scene that this paints."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

import forebay as fb
from forebay import transforms as T

DOCS = Path(__file__).parents[1] / "docs"
WIDTH, HEIGHT, GAP, CAPTION, ACROSS = 128, 96, 4, 20, 3
HOUSE, TREE = [44, 50, 116, 108], [122, 52, 150, 104]
SEED = 3
FONT = ImageFont.load_default(13)
SHEETS = {
    "geometry": [
        T.CenterCrop(64),
        T.RandomCrop(64),
        T.RandomResizedCrop(96),
        T.Resize(48),
        T.RandomResize(30, 96),
        T.RandomShortestSize((40, 60, 80)),
        T.ScaleJitter((96, 128), (0.3, 1)),
        T.Pad(20),
        T.Letterbox(96, fill=114),
        T.RandomZoomOut(side_range=(1.2, 2.5), p=1),
        T.RandomHorizontalFlip(1),
        T.RandomVerticalFlip(1),
        T.RandomRotate90(),
        T.RandomRotation(45),
        T.RandomAffine(15, (0.2, 0.2), (0.6, 1.1), 25),
        T.RandomPerspective(0.6, 1),
    ],
    "pixels": [
        T.ColorJitter(0.5, 0.5, 0.5, 0.3),
        T.RandomPhotometricDistort(p=1),
        T.Grayscale(3),
        T.RandomGrayscale(1),
        T.RandomSolarize(150, 1),
        T.RandomPosterize(2, 1),
        T.RandomInvert(1),
        T.RandomEqualize(1),
        T.RandomAutocontrast(1),
        T.RandomAdjustSharpness(8, 1),
        T.GaussianBlur(15, (1, 4)),
        T.RandomErasing(1),
        T.ToTensor(),
        T.Normalize(0.4, 0.3),
    ],
    "others": [
        T.RandAugment(3, 15),
        T.TrivialAugmentWide(),
        T.AutoAugment(),
        T.RandomApply([T.RandomInvert(1)], 0.5),
        T.RandomChoice([T.Grayscale(3), T.RandomVerticalFlip(1)]),
        T.OnPIL(ImageOps.mirror),
        T.RandomIoUCrop(),
        T.SanitizeBoundingBoxes(),
        T.Views([T.RandomResizedCrop(96)], [T.RandomResizedCrop(48, (0.05, 0.4))]),
        T.TenCrop(64),
        T.MixUp(alpha=8, num_classes=2),
        T.CutMix(alpha=8, num_classes=2),
    ],
    "clips": [
        T.RandomClip(4, 2),
        T.CenterClip(4, 2),
        T.SegmentFrames(4),
        T.UniformClips(4, 2),
        T.StackFrames(),
    ],
}


def scene(frame=None):
    """In soft colours, so that transforms that stretch them show. A frame has its number."""
    sky = np.linspace((90, 130, 190), (200, 195, 180), 120)[:, None].repeat(160, 1)
    grain = np.random.default_rng(0).normal(0, 3, (120, 160, 1))
    pen = ImageDraw.Draw(image := Image.fromarray((sky + grain).astype(np.uint8)))
    pen.ellipse((12, 10, 38, 36), (215, 190, 80))
    pen.chord((-60, 84, 230, 200), 180, 360, (80, 140, 80))
    pen.rectangle((52, 74, 108, 108), (205, 190, 165))
    pen.polygon(((44, 74), (80, 50), (116, 74)), (165, 65, 55))
    pen.rectangle((60, 86, 72, 108), (90, 65, 50))
    pen.rectangle((84, 84, 100, 96), (70, 105, 150))
    pen.rectangle((134, 80, 139, 104), (90, 65, 50))
    pen.ellipse((122, 52, 150, 86), (50, 105, 65))
    if frame is not None:
        pen.text((80, 60), str(frame), "black", ImageFont.load_default(90), anchor="mm")
    return np.array(image)


def shown(planes, boxes=()):
    planes = planes if planes.dtype == np.uint8 else (planes.clip(0, 1) * 255).astype(np.uint8)
    pen = ImageDraw.Draw(image := Image.fromarray(planes.transpose(1, 2, 0)))
    for box in boxes:
        pen.rectangle(box.tolist(), outline="yellow", width=2)
    return image


def batch(samples, steps):
    with fb.Loader(
        samples, len(samples), transform=steps, output="numpy", seed=SEED, workers=0
    ) as loader:
        return next(iter(loader))


def side_by_side(frames):
    corners = [np.hstack(list(row.transpose(0, 2, 3, 1))) for row in np.split(frames, 2)]
    return Image.fromarray(np.vstack(corners))


def pictures(step):
    """Two of its results."""
    image = fb.Image(scene())
    if step in SHEETS["clips"]:
        video = {"clip": fb.Video([scene(number) for number in range(24)])}
        steps = [T.RandomClip(4), step] if isinstance(step, T.StackFrames) else step
        clips = batch([video] * 2, steps)["clip"].reshape(-1, 4, 3, 120, 160)
        return list(map(side_by_side, clips[:2]))
    if isinstance(step, T.RandomIoUCrop | T.SanitizeBoundingBoxes):
        steps = [step if isinstance(step, T.RandomIoUCrop) else T.RandomCrop(80)]
        sample = {"image": image, "boxes": fb.Boxes([HOUSE, TREE])}
        found = batch([sample] * 2, [*steps, T.SanitizeBoundingBoxes()])
        return list(map(shown, found["image"], found["boxes"]))
    if isinstance(step, T.MixUp | T.CutMix):
        pair = [(scene(), 0), (255 - scene()[:, ::-1], 1)]
        return list(map(shown, batch(pair, [T.ToTensor(), step])[0]))
    x, _ = batch([(scene(), 0)] * 8, step)
    if isinstance(step, T.Views):
        return [shown(view[0]) for view in x]
    first, *others = x[0][::8] if isinstance(step, T.TenCrop) else x
    return [shown(first), shown(max(others, key=lambda other: not np.array_equal(first, other)))]


def draw(name):
    tiles = [("The picture", [Image.fromarray(scene())])] * (name != "clips")
    tiles += [(type(step).__name__, pictures(step)) for step in SHEETS[name]]
    width, height = 2 * (WIDTH + GAP) + 3 * GAP, HEIGHT + CAPTION + 2 * GAP
    sheet = Image.new("RGB", (ACROSS * width, -(-len(tiles) // ACROSS) * height), "white")
    for number, (title, results) in enumerate(tiles):
        left, top = number % ACROSS * width, number // ACROSS * height
        ImageDraw.Draw(sheet).text((left, top + 2), title, "black", FONT)
        for at, result in enumerate(results):
            result.thumbnail((WIDTH, HEIGHT))
            sheet.paste(result, (left + at * (WIDTH + GAP), top + CAPTION))
    sheet.save(DOCS / f"steps-{name}.jpg", quality=85, subsampling=0)


if __name__ == "__main__":
    for name in SHEETS:
        draw(name)
