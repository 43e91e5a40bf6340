"""Nested state with tensors in it, as one safetensors file with a checksum. Nothing is pickled."""

import json
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from forebay._system.local_paths import local_path
from forebay.errors import DataError, UsageError
from forebay.memory.weights.files import StoredTensor, TensorFile
from forebay.memory.weights.storage import Weights
from forebay.memory.weights.writing import DTYPE_NAMES, write_tensors

VERSION = 1

_CONTAINERS: dict[str, Any] = {"tuple": tuple, "counter": Counter, "dict": dict}


class NewerFormatError(DataError):
    """The file is from a newer release, and must not be skipped as a damaged one would be."""


def encode(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Return `value` as JSON, and put its tensors into `tensors`, named by their paths."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, np.ndarray | Tensor):
        tensor = value if isinstance(value, Tensor) else torch.from_numpy(value.copy())
        if tensor.dtype in DTYPE_NAMES and tensor.layout == torch.strided:
            while name in tensors:
                name += "'"
            tensors[name] = tensor
            return {"tensor" if tensor is value else "array": name}
    prefix = f"{name}/" if name else ""
    if isinstance(value, list | tuple):
        items = [encode(item, f"{prefix}{at}", tensors) for at, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, Mapping):
        pairs = [
            [encode(key, name, tensors), encode(item, f"{prefix}{key}", tensors)]
            for key, item in value.items()
        ]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    raise UsageError(
        f"A checkpoint cannot hold {name}, which is a {type(value).__name__}.\n"
        "Keep only dense tensors, numbers, text, lists and dicts in a state_dict."
    )


def _decode(value: Any, tensors: Mapping[str, Any]) -> Any:
    if isinstance(value, list):
        return [_decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind in ("tensor", "array"):
        tensor = tensors[content]
        return tensor.cpu().numpy() if kind == "array" and isinstance(tensor, Tensor) else tensor
    items = _decode(content, tensors)
    return _CONTAINERS[kind](items if kind == "tuple" else dict(items))


def _in_order(tensors: Mapping[str, Tensor | StoredTensor]) -> list[str]:
    """Sort the names with the widest dtype first, so that every tensor is aligned."""
    return sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))


def save_weights(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Save a model's `state_dict` as safetensors, one tensor at a time, even from a pool.

    Tied weights are saved under each of their names. `path` is replaced only after everything is
    written, so it may be the checkpoint that the model is reading from.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"save_weights takes a torch module, not a {type(model).__name__}.")
    write_state(local_path(path, "save_weights"), model.state_dict())


def write_state(path: Path, state: Mapping[str, Any], **notes: str) -> None:
    tensors: dict[str, Tensor] = {}
    tree = json.dumps(encode(state, "", tensors))
    facts = {"format": "pt", "forebay_version": str(VERSION), "state": tree, **notes}
    ordered = {name: tensors[name] for name in _in_order(tensors)}
    write_tensors(path, ordered, facts, xxhash.xxh3_64(tree.encode()))


def read_outline(path: Path) -> dict[str, Any]:
    """The state with a `StoredTensor` for each tensor. Its checksum is not checked."""
    file = TensorFile(path)
    try:
        state: dict[str, Any] = _decode(json.loads(file.metadata["state"]), file.tensors())
    except (ValueError, LookupError, TypeError) as error:
        raise DataError(f"{path} is damaged, or forebay did not write it: {error}.") from None
    return state


def read_state(path: Path, weights: Weights | None = None) -> dict[str, Any]:
    """Read a state onto the CPU. Given `weights`, large tensors stay in the file until needed."""
    file = TensorFile(path)
    stored, notes = file.tensors(), file.metadata
    tensors: dict[str, Tensor] = {}
    try:
        if notes["forebay_version"] != str(VERSION):
            raise NewerFormatError(f"{path} is from a newer forebay. Upgrade to read it.")
        checksum = xxhash.xxh3_64(notes["state"].encode())
        for name in _in_order(stored):
            entry = stored[name]
            if weights and entry.dtype.is_floating_point and entry.nbytes >= weights.least_bytes:
                tensors[name], pieces = entry.pooled(weights), entry.pieces()
            else:
                tensors[name] = entry.load()
                pieces = iter([tensors[name].view(-1).view(torch.uint8).numpy()])
            for piece in pieces:
                checksum.update(piece.data)
        if checksum.hexdigest() != notes["checksum"]:
            raise ValueError("it does not match its checksum")
        state: dict[str, Any] = _decode(json.loads(notes["state"]), tensors)
        return state
    except DataError:
        raise
    except (ValueError, LookupError, TypeError) as error:
        raise DataError(f"{path} is damaged, or forebay did not write it: {error}.") from None
