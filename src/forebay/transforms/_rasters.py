"""Keep rasters from the pasted transforms that run as they are and would take them for photos."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from forebay.data.spec import Path, Role
from forebay.errors import UsageError
from forebay.transforms._pasted import catalogue
from forebay.transforms._sample import Sample, replaced


def hidden_rasters(step: Any, sample: Sample, *, moves: bool) -> list[Path]:
    """The rasters that a library's transform must not see. Raises if it must also move them."""
    rasters = [path for path, field in sample.fields.items() if field.is_raster]
    if not rasters or catalogue.adapter_of(step).changes_only_colours(step):
        return rasters
    if inner := next(_colour_transforms(step), None):
        raise UsageError(
            f"{type(step).__name__} runs as it is, and its {type(inner).__name__} would change "
            "the values of a raster.\nPut that transform before it or after it."
        )
    return [] if moves or not sample.paths(Role.IMAGE) else sample.paths(Role.RASTER)


def _colour_transforms(step: Any) -> Iterator[Any]:
    for inner in catalogue.contents(step):
        if catalogue.adapter_of(inner).changes_only_colours(inner):
            yield inner
        else:
            yield from _colour_transforms(inner)


@contextlib.contextmanager
def hiding(sample: Sample, paths: Sequence[Path]) -> Iterator[None]:
    """Put `None` in place of some fields while a transform runs."""
    order, values = sample.fields, {path: sample.values.pop(path) for path in paths}
    sample.fields = {path: field for path, field in order.items() if path not in values}
    sample.tree = replaced(sample.tree, dict.fromkeys(paths))
    yield
    kept = {path: field for path, field in order.items() if path in values or path in sample.fields}
    sample.fields, sample.values = kept | sample.fields, sample.values | values
