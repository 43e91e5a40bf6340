"""The policies that AutoAugment's authors found (Cubuk et al., 2019), as torchvision has them."""

import functools

import numpy as np

from forebay._system.arrays import Array

# Each has 25 pairs of operations. A name is followed by two digits: the probability in tenths,
# where "a" is ten, and the magnitude from 0 to 9. One that has no magnitude has only the first.
POLICIES = {
    "imagenet": """
        Posterize:48+Rotate:69 Solarize:65+AutoContrast:6 Equalize:8+Equalize:6
        Posterize:67+Posterize:66 Equalize:4+Solarize:24 Equalize:4+Rotate:88 Solarize:63+Equalize:6
        Posterize:85+Equalize:a Rotate:23+Solarize:68 Equalize:6+Posterize:46 Rotate:88+Color:40
        Rotate:49+Equalize:6 Equalize:0+Equalize:8 Invert:6+Equalize:a Color:64+Contrast:a8
        Rotate:88+Color:a2 Color:88+Solarize:87 Sharpness:47+Invert:6 ShearX:65+Equalize:a
        Color:40+Equalize:6 Equalize:4+Solarize:24 Solarize:65+AutoContrast:6 Invert:6+Equalize:a
        Color:64+Contrast:a8 Equalize:8+Equalize:6
    """,
    "cifar10": """
        Invert:1+Contrast:26 Rotate:72+TranslateX:39 Sharpness:81+Sharpness:93
        ShearY:58+TranslateY:79 AutoContrast:5+Equalize:9 ShearY:27+Posterize:37
        Color:43+Brightness:67 Sharpness:39+Brightness:79 Equalize:6+Equalize:5
        Contrast:67+Sharpness:65 Color:77+TranslateX:58 Equalize:3+AutoContrast:4
        TranslateY:43+Sharpness:26 Brightness:96+Color:28 Solarize:52+Invert:0
        Equalize:2+AutoContrast:6 Equalize:2+Equalize:6 Color:99+Equalize:6
        AutoContrast:8+Solarize:28 Brightness:13+Color:70 Solarize:45+AutoContrast:9
        TranslateY:99+TranslateY:79 AutoContrast:9+Solarize:83 Equalize:8+Invert:1
        TranslateY:79+AutoContrast:9
    """,
    "svhn": """
        ShearX:94+Invert:2 ShearY:98+Invert:7 Equalize:6+Solarize:66 Invert:9+Equalize:6
        Equalize:6+Rotate:93 ShearX:94+AutoContrast:8 ShearY:98+Invert:4 ShearY:95+Solarize:26
        Invert:9+AutoContrast:8 Equalize:6+Rotate:93 ShearX:94+Solarize:33 ShearY:88+Invert:7
        Equalize:9+TranslateY:66 Invert:9+Equalize:6 Contrast:33+Rotate:84 Invert:8+TranslateY:02
        ShearY:76+Solarize:48 Invert:6+Rotate:84 ShearY:37+TranslateX:93 ShearX:16+Invert:6
        Solarize:72+TranslateY:67 ShearY:84+Invert:8 ShearX:79+TranslateY:83
        ShearY:85+AutoContrast:7 ShearX:72+Invert:1
    """,
}


@functools.cache
def table(policy: str, names: tuple[str, ...]) -> Array:
    """2×3×25: for each of the two turns, indices into `names`, tenths and magnitudes."""
    operations = (text.split(":") for text in POLICIES[policy].replace("+", " ").split())
    rows = [(names.index(name), int(code[0], 16), int(code[1:] or 0)) for name, code in operations]
    return np.reshape(rows, (-1, 2, 3)).transpose(1, 2, 0)
