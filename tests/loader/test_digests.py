"""Batches match pinned digests to the byte, as a check on refactoring and no promise to users.

`fixtures/digests-v2.json` adds to and overrides `fixtures/digests-v1.json`. A commit that changes
pixels or random draws on purpose pins the new digests there, and says so.
"""

import json

import numpy as np
import pytest
import xxhash
from making import ROOT, encoded, flow_field, flow_tree, image_folder, npy, picture, write_files
from PIL import Image, ImageOps

import forebay as fb
from forebay import transforms as T

PINNED = ROOT / "tests/fixtures/digests-v1.json"
CORRECTED = ROOT / "tests/fixtures/digests-v2.json"


def noisy(x, rng):
    if isinstance(x, dict):
        return x | {"noise": rng.random()}
    return x.flip(-1) if rng.random() < 0.5 else x


FLIP, RESIZED = T.RandomHorizontalFlip(), T.RandomResizedCrop((20, 27))
GEOMETRY = {
    "none": [],
    "resized crop": [RESIZED, FLIP],
    "bicubic": [FLIP, T.RandomResizedCrop(33, interpolation="bicubic")],
    "nearest": [T.CenterCrop(36), T.RandomCrop(30), FLIP, T.Resize((17, 19), "nearest")],
    "evaluation": [T.Resize(32, max_size=37), T.CenterCrop(24)],
    "short side": [T.Resize(25)],
    "crop": [T.RandomCrop(20), FLIP],
    "padded": [FLIP, T.RandomCrop(120, 3, pad_if_needed=True)],
    "filled": [T.Resize(20), T.RandomCrop(24, (1, 2, 3, 4), True, 99), FLIP],
    "reflected": [T.RandomCrop(38, 9, padding_mode="reflect"), T.RandomCrop(30, 4, fill=7)],
    "two resizes": [T.Resize(30), FLIP, RESIZED, T.CenterCrop(25)],
    "normalised": [RESIZED, FLIP, T.ToTensor(), T.Normalize(0.4, 0.3)],
    "floats first": [T.ToTensor(), RESIZED, T.RandomCrop(22, 2, fill=0.5)],
    "callable": [RESIZED, noisy, T.RandomCrop(12), T.Normalize(0.5, 2)],
    "views": [T.RandomCrop(30), T.Views([RESIZED, FLIP], [T.RandomCrop(9)]), T.ToTensor()],
    "ten crops": [T.Resize((21, 24)), T.TenCrop(16)],
}
JITTER = T.ColorJitter(0.4, 0.4, 0.4, 0.2)
COLOUR = {
    "jitter": [RESIZED, JITTER, T.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.4])],
    "jitter first": [JITTER, T.RandomCrop(20)],
    "jitter on floats": [RESIZED, T.ToTensor(), JITTER],
    "on Pillow": [RESIZED, T.OnPIL(ImageOps.invert), FLIP],
}
CLIPS = {
    "stacked": [T.RandomClip(2, 2), RESIZED, FLIP, T.StackFrames(), T.Normalize(0.5, 2)],
    "repeated": [T.CenterClip(9, pad_if_needed=True), T.RandomCrop(16)],
    "uniform": [T.UniformClips(2, 3), T.CenterCrop(10), T.StackFrames()],
    "slow and fast": [T.Views(T.RandomClip(2, 3), T.RandomClip(3)), RESIZED],
}
PICTURES = ("images", "folder", "arrays", "Pillow", "dicts", "marked", "marked pairs", "pair pack")
VIDEOS = ("flow", "lossy flow", "frames", "pictures")
CASES = {f"{data}: {name}": GEOMETRY[name] for data in PICTURES for name in GEOMETRY}
CASES |= {f"{data}: {name}": COLOUR[name] for data in PICTURES for name in COLOUR}
CASES |= {
    f"{data}: {name}": [T.RandomClip(2), *GEOMETRY[name]] for data in VIDEOS for name in GEOMETRY
}
CASES |= {f"{data}: {name}": CLIPS[name] for data in VIDEOS for name in CLIPS}
CASES |= {f"{data}: whole": [] for data in (*VIDEOS, "rows", "values")}
CASES |= {
    "pictures: jitter": [T.RandomClip(2), *COLOUR["jitter"]],
    "flow: stacked means": [T.RandomClip(2), T.StackFrames(), T.Normalize([1, 2, 3, 4], 2)],
    "rows: unflipped crop": [RESIZED],  # A flip of two unmarked channels is refused.
}
del CASES["Pillow: jitter"]  # Those images are grey.
# That callable flips only the image of a pair, which is refused.
del CASES["marked pairs: callable"], CASES["pair pack: callable"]


def make_data(root):
    folder = image_folder(root / "images", 7)
    write_files(folder, {"class0/a.png": encoded(picture(60, 70), "PNG")})
    pixels = [picture(90 + n, 110 - n, n) for n in range(5)]
    jpegs = [encoded(image, quality=95) for image in pixels]
    masks = [image[..., 0].astype(np.int32) * (1 + n // 4) for n, image in enumerate(pixels)]
    pairs = [(fb.Image(a), fb.Mask(b)) for a, b in zip(jpegs, masks, strict=True)]
    marked = [
        {"image": a, "mask": b, "name": "n" * n, "counts": np.arange(n), "label": n % 2}
        for n, (a, b) in enumerate(pairs)
    ]
    flow_tree(root / "flow", {"a/1": 5, "a/2": 7, "b/3": 4})
    frames = [(video, n) for video in range(3) for n in range(5)]
    write_files(
        root,
        {f"frames/a/{v}/{n}.npy": npy(picture(40, 50, v + n)) for v, n in frames}
        | {
            f"pictures/a/{v}/{n}.jpg": jpegs[v] if v else encoded(pixels[0][n : n + 80])
            for v, n in frames
        },
    )
    rows = np.stack([flow_field(12, 14, n).transpose(2, 0, 1) for n in range(9)])
    sources = {
        "images": (folder, {}),
        "dicts": (marked, {}),
        "pair pack": (pairs, {}),
        "flow": (root / "flow", {}),
        "lossy flow": (root / "flow", {"max_error": 0.1}),
        "frames": (root / "frames", {}),
        "pictures": (root / "pictures", {"frames": True}),
        "rows": ((rows, np.arange(9) % 2), {}),
        "values": ([(np.arange(n), b"b" * n, "t" * n) for n in range(5)], {}),
    }
    return {
        name: fb.pack(source, root / f"{name}.fb", **options)
        for name, (source, options) in sources.items()
    } | {
        "folder": folder,
        "arrays": [(image, 0) for image in pixels],
        "Pillow": [(Image.fromarray(image).convert("L"), 0.5) for image in pixels],
        "marked": marked,
        "marked pairs": pairs,
    }


def facts(value):
    if isinstance(value, dict):
        return {name: facts(item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return [type(value) is tuple, *map(facts, value)]
    if isinstance(value, np.ndarray):
        return [value.dtype.name, value.shape, xxhash.xxh3_64_hexdigest(value.tobytes())]
    return repr(value)


def digest(data, case, workers=0):
    source = data[case.partition(":")[0]]
    options = {"shuffle": True, "seed": 3, "epoch_size": 12, "output": "numpy", "workers": workers}
    with fb.Loader(source, 4, transform=CASES[case], **options) as loader:
        return xxhash.xxh3_64_hexdigest(json.dumps(facts(list(loader))).encode())


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return make_data(tmp_path_factory.mktemp("digests"))


@pytest.mark.parametrize("case", CASES)
def test_batches_match_their_digests(case, data):
    pinned = json.loads(PINNED.read_text()) | json.loads(CORRECTED.read_text())
    assert digest(data, case) == pinned[case]
