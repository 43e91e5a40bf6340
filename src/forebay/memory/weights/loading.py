"""Read the files of a training checkpoint with their large tensors in a pool."""

import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from forebay._system.arrays import drop_mapped_pages
from forebay.errors import DataError
from forebay.memory.weights.files import TensorFile
from forebay.memory.weights.storage import Weights
from forebay.memory.weights.tensor import from_pieces


def load_safetensors(path: str | Path, weights: Weights) -> dict[str, Tensor]:
    """Return what safetensors' `load_file` does. Large tensors stay in the file until needed."""
    return {
        name: stored.pooled(weights) if _is_large(stored, weights) else stored.load()
        for name, stored in TensorFile(Path(path)).tensors().items()
    }


def load_pickled(path: str | Path, weights: Weights) -> Any:
    """Return what `torch.load` does for an optimizer's state. It is copied a block at a time."""
    if not zipfile.is_zipfile(path):
        raise DataError(
            f"{path} is missing or cut short, or torch.save did not write it.\n"
            "Resume from an earlier checkpoint."
        )
    return _placed(torch.load(path, "cpu", weights_only=True, mmap=True), weights)


def _is_large(tensor: Any, weights: Weights) -> bool:
    nbytes = math.prod(tensor.shape) * tensor.dtype.itemsize
    return bool(tensor.dtype.is_floating_point and nbytes >= weights.least_bytes)


def _placed(value: Any, weights: Weights) -> Any:
    if isinstance(value, dict):
        for key, item in value.items():
            value[key] = _placed(item, weights)
        return value
    if type(value) in (list, tuple):
        return type(value)(_placed(item, weights) for item in value)
    if type(value) is not Tensor or value.layout != torch.strided:
        return value
    if not _is_large(value, weights):
        return value.clone()  # It must not depend on the file, which a later save may overwrite.
    # State has its parameter's layout, such as channels last, and is read in that order.
    axes = sorted(range(value.ndim), key=value.stride().__getitem__, reverse=True)
    stored = value.permute(axes)
    result = from_pieces(_mapped_pieces(stored.reshape(-1), weights), stored, weights, "state")
    return result.permute([axes.index(axis) for axis in range(value.ndim)])


def _mapped_pieces(values: Tensor, weights: Weights) -> Iterator[Tensor]:
    """Yield copies of a vector's parts. The pages of a mapped file would count as memory."""
    for part in values.split(weights.block_elements):
        copy = part.clone()
        drop_mapped_pages(part.data_ptr(), part.nbytes)
        yield copy
