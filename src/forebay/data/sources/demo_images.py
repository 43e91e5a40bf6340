"""The demo's data: handwritten digits drawn over photographs, both of which scikit-learn ships.

The digits are UCI's (Alpaydin and Kaynak). The photographs are by danielbuechele and vultilion,
under CC BY 2.0. No digit is in both splits.
"""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits, load_sample_images

from forebay._system.atomic import writing

NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")

_SIDE = 256
_HELD_OUT = 5
_COPIES = 2
_DIMMING = 0.6


def write_demo_images(folder: Path) -> None:
    """Fill `folder/train` and `folder/eval` with a folder of JPEGs for each digit."""
    random = np.random.default_rng(0)
    digits = load_digits()
    photographs = [
        (photograph * _DIMMING).astype(np.uint8) for photograph in load_sample_images().images
    ]
    for number, (digit, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        held_out = number % _HELD_OUT == 0
        class_folder = folder / ("eval" if held_out else "train") / NAMES[label]
        ink = Image.fromarray((digit * (255 / 16)).astype(np.uint8))
        for copy in range(1 if held_out else _COPIES):
            photograph = photographs[random.integers(len(photographs))]
            top, left = random.integers(np.array(photograph.shape[:2]) - _SIDE)
            image = Image.fromarray(photograph[top : top + _SIDE, left : left + _SIDE])
            size = int(random.integers(_SIDE * 5 // 8, _SIDE * 3 // 4))
            corner = ((_SIDE - size) // 2 + random.integers(-12, 13, 2)).tolist()
            colour = tuple(random.integers(200, 256, 3).tolist())
            image.paste(colour, corner, ink.resize((size, size), Image.Resampling.BICUBIC))
            with writing(class_folder):
                class_folder.mkdir(parents=True, exist_ok=True)
                image.save(class_folder / f"{number:04d}-{copy}.jpg", quality=95, subsampling=0)
