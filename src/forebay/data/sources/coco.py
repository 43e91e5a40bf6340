"""A folder of images and its COCO annotations, as a source."""

from typing import Any

from forebay.data.sources.listing import Source
from forebay.data.sources.options import Options


def from_coco(source: Any, options: Options, storage: Any) -> Source | None:
    return None
