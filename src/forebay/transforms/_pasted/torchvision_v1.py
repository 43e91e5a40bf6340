from typing import Any

import numpy as np

from forebay._system.arrays import Array
from forebay.transforms import _crops
from forebay.transforms._draw import Draw
from forebay.transforms._pasted.torchvision import Torchvision
from forebay.transforms._pasted.tv_tensors import ImageType
from forebay.transforms._scales import Pad


class _RandomCrop(_crops.RandomCrop):
    """v1's crop adds `padding` first, and `pad_if_needed` then mirrors the padded image."""

    def _crop(self, draw: Draw, starts: Array) -> None:
        Pad(self.padding, self.fill, self.padding_mode)._draw(draw)
        left, top, _, _ = self.padding
        super()._crop(draw, starts + np.array([top, left]))


class TorchvisionV1(Torchvision):
    """The adapter for `torchvision.transforms`, whose transforms take one image."""

    module = "torchvision.transforms"

    def _make(self, name: str, step: Any, arguments: dict[str, Any]) -> Any:
        pads_twice = name == "RandomCrop" and step.pad_if_needed and step.padding
        if pads_twice and step.padding_mode in ("reflect", "symmetric"):
            return _RandomCrop(**arguments)
        return super()._make(name, step, arguments)

    def skips(self, step: Any, image_type: ImageType, is_grey: bool) -> bool:
        return is_grey and type(step).__name__ == "Grayscale" and step.num_output_channels == 3
