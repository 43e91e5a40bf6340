"""Find the left and right keypoints of a COCO category from their names."""

import re
from typing import Any

from forebay.data.spec import FlipPairs

_LEFT, _RIGHT = "<", ">"
_SIDES = {
    **dict.fromkeys(("left", "l", "lt", "lft", "links", "gauche", "左"), _LEFT),
    **dict.fromkeys(("right", "r", "rt", "rgt", "rechts", "droit", "droite", "右"), _RIGHT),
}
# These split "left_eye", "LEye", "eye.L" and "wingR2" into words.
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[左右]|[^\W_]")
# In a name such as "lefteye", "lsho" or "eyel", the side is not a word of its own.
_JOINED = [("left", "right"), ("^l", "^r"), ("l$", "r$")]
_LEGS = {"lf": "rf", "lh": "rh", "lb": "rb", "fl": "fr", "hl": "hr", "bl": "br", "tl": "tr"}
_OTHER_LEG = _LEGS | {right: left for left, right in _LEGS.items()}
# Points on the body's middle line, which keep their meaning in a mirror.
_MIDDLE = re.compile(
    "nose|snout|head|neck|chin|mouth|throat|chest|thorax|spine|pelvis|tail|beak|cent(er|re)|middle"
)


def flip_pairs(names: Any) -> FlipPairs | None:
    """The pairs of points that swap in a mirror image, or `None` if the names do not show them.

    The result is `None` if a side has no partner, or if the names have no sides, like "1" and "2".
    """
    if not (isinstance(names, list) and names and all(isinstance(name, str) for name in names)):
        return None
    keys = [_key(name) for name in names]
    pairs = set()
    for at, key in enumerate(keys):
        partners = [mirror for mirror in _mirrored(key) if mirror != key and mirror in keys]
        if partners and keys.count(key) == keys.count(partners[0]) == 1:
            partner = keys.index(partners[0])
            pairs.add((min(at, partner), max(at, partner)))
        elif partners or re.search(f"[{_LEFT}{_RIGHT}]|^left|^right", key):
            return None
    paired = [point for pair in pairs for point in pair]
    if len(set(paired)) < len(paired):
        return None
    if pairs or len(keys) == 1 or all(map(_MIDDLE.search, keys)):
        return tuple(sorted(pairs))
    return None


def _key(name: str) -> str:
    """The name's words in lower case, with one sign for every spelling of a side."""
    words = (word.lower() for word in _WORDS.findall(name))
    return " ".join(_SIDES.get(word, word) for word in words)


def _mirrored(key: str) -> list[str]:
    """What the point on the other side may be called, the likeliest first."""
    candidates = [
        key.translate(str.maketrans(_LEFT + _RIGHT, _RIGHT + _LEFT)),
        " ".join(_OTHER_LEG.get(word, word) for word in key.split()),
    ]
    for left, right in _JOINED:
        candidates += [re.sub(left, right.strip("^$"), key), re.sub(right, left.strip("^$"), key)]
    return candidates
