"""What the class of a transform shows: whose it is, and whether it may move pixels."""

from typing import Any

_LIBRARIES = {
    "torchvision.transforms.v2": "v2",
    "torchvision.transforms": "v1",
    "timm.data": "timm",
}
# Parts of the names of the libraries' steps that move no pixel.
_IN_PLACE = (
    "Tensor Image Dtype Numpy Normalize Jitter Photometric Gray RGB Channel Blur Noise JPEG "
    "Solarize Posterize Invert Equalize Autocontrast Sharpness Erasing Identity BoundingBox "
    "KeyPoints"
)


def library_of(step: Any) -> str:
    """Whose class this is: "v1", "v2" or "timm", or else nobody's."""
    if type(step).__name__ == "Sequential" and hasattr(step, "children"):
        return next(map(library_of, step.children()), "")
    module = type(step).__module__
    return next((name for start, name in _LIBRARIES.items() if module.startswith(start)), "")


def may_move(step: Any) -> bool:
    """Whether one of a library's transforms may move pixels, as far as its name shows."""
    if type(step).__name__ == "Sequential":
        return any(map(may_move, step.children()))
    if hasattr(step, "transforms"):
        return any(not library_of(inner) or may_move(inner) for inner in step.transforms)
    return _sounds_moving(type(step).__name__)


def may_flip(step: Any) -> bool:
    inner = step.children() if type(step).__name__ == "Sequential" else ()
    is_flip = "Flip" in type(step).__name__ or type(step).__name__ == "TenCrop"
    return is_flip or any(map(may_flip, getattr(step, "transforms", inner)))


def is_v2(step: Any) -> bool:
    """Whether it is one of v2's transforms, or of a subclass of one."""
    bases = type(step).__mro__
    return library_of(step) == "v2" or any(".transforms.v2." in kind.__module__ for kind in bases)


def extends_a_move(step: Any) -> bool:
    """Whether its class extends a transform of v1 or timm that moves pixels."""
    return not is_v2(step) and any(
        kind.__module__.startswith(tuple(_LIBRARIES)) and _sounds_moving(kind.__name__)
        for kind in type(step).__mro__[1:]
    )


def _sounds_moving(name: str) -> bool:
    return name == "ScaleJitter" or not any(part in name for part in _IN_PLACE.split())
