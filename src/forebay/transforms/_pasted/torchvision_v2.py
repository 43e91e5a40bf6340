from collections.abc import Mapping
from typing import Any

import numpy as np

from forebay.data.spec import Path
from forebay.errors import UsageError
from forebay.transforms._pasted import torchvision
from forebay.transforms._pasted.tv_tensors import TYPE_NAMES, ImageType, full_name, wrap_field
from forebay.transforms._recorded import Fill
from forebay.transforms._sample import Sample
from forebay.transforms._step import checked_fill, settle


class TorchvisionV2(torchvision.Torchvision):
    """The adapter for torchvision's v2, which takes whole samples and picks fills by type."""

    module = "torchvision.transforms.v2"
    title = "v2 of torchvision's transforms"
    takes_samples = True

    def _make(self, name: str, step: Any, arguments: dict[str, Any]) -> Any:
        if name == "RandomCrop" and step.padding:
            left, right, top, bottom = step.padding
            arguments["padding"] = left, top, right, bottom
        # v2 draws from a private copy of the ratio, which does not follow the attribute.
        if hasattr(step, "_log_ratio") and not np.allclose(
            step._log_ratio.exp().tolist(), step.ratio
        ):
            raise UsageError("its ratio was changed after it was made")
        if name == "RandomErasing" and step.value is None:
            arguments["value"] = "random"
        if name in ("MixUp", "CutMix") and not torchvision.is_torchvisions(step._labels_getter):
            arguments["labels_getter"] = step._labels_getter
        return super()._make(name, step, arguments)

    def adapt(self, ours: Any, step: Any, image_type: ImageType) -> None:
        fills = [_for_type(getattr(step, "_fill", {}), kind) for kind in (image_type, "Mask")]
        if hasattr(step, "_fill"):
            image, mask = (Fill.of(checked_fill(ours, fill)) for fill in fills)
            settle(ours, fill=Fill(image.image, mask.mask))
        if hasattr(step, "antialias"):
            settle(ours, _mask_filter=torchvision.nearest_filter(step))
        torchvision.adapt_filters(ours, step, image_type, fills[0], "bicubic across first")

    def skips(self, step: Any, image_type: ImageType, is_grey: bool) -> bool:
        if (name := type(step).__name__) == "ToDtype" and isinstance(step.dtype, dict):
            return _for_type(step.dtype, image_type) is None
        return image_type == "Video" and name in ("Grayscale", "RandomGrayscale")

    def mark(self, sample: Sample, path: Path, tensor: Any, gets: str) -> Any:
        return wrap_field(sample, path, tensor, gets)


def _for_type(values: Mapping[Any, Any], type_name: str) -> Any:
    """What v2 takes from a dict of fills or dtypes for one type of value."""
    by_name = {full_name(kind): value for kind, value in values.items()}
    wanted = TYPE_NAMES["Image" if type_name == "unknown" else type_name]
    return by_name.get(wanted, by_name.get("others"))
