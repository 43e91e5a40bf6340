"""Nested state with tensors in it, as one safetensors file with a checksum. Nothing is pickled.

The safetensors library reads these files. It writes only from memory and refuses tied weights, so
they are written here, one tensor at a time.
"""

import json
import struct
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch
import xxhash
from torch import Tensor

from forebay._system.atomic import write_aside
from forebay.errors import DataError, UsageError

VERSION = 1

_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_CONTAINERS: dict[str, Any] = {"tuple": tuple, "counter": Counter, "dict": dict}


class NewerFormatError(DataError):
    """The file is sound, and must not be passed over as a damaged one would be."""


def encode(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """`value` as JSON. Its tensors go into `tensors`, named by their paths."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, np.ndarray | Tensor):
        tensor = value if isinstance(value, Tensor) else torch.from_numpy(value.copy())
        if tensor.dtype in _DTYPES and tensor.layout == torch.strided:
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


def _decode(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [_decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind in ("tensor", "array"):
        return tensors[content] if kind == "tensor" else tensors[content].numpy()
    items = _decode(content, tensors)
    return _CONTAINERS[kind](items if kind == "tuple" else dict(items))


def _bytes(tensor: Tensor) -> Any:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def _in_order(tensors: dict[str, Tensor]) -> list[str]:
    """The widest first, so that each is aligned."""
    return sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))


def write_state(path: Path, state: Mapping[str, Any], **notes: str) -> None:
    tensors: dict[str, Tensor] = {}
    tree = json.dumps(encode(state, "", tensors))
    entries, offset = {}, 0
    for name in _in_order(tensors):
        tensor = tensors[name]
        span = [offset, offset := offset + tensor.numel() * tensor.element_size()]
        entries[name] = {
            "dtype": _DTYPES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": span,
        }
    checksum = xxhash.xxh3_64(tree.encode())

    def header() -> bytes:
        facts = {"format": "pt", "forebay_version": str(VERSION), "state": tree, **notes}
        text = json.dumps({"__metadata__": facts | {"checksum": checksum.hexdigest()}, **entries})
        text += " " * (-len(text) % 8)
        return struct.pack("<Q", len(text)) + text.encode()

    assert sys.byteorder == "little"
    with write_aside(path) as file:
        file.write(header())
        for name in entries:
            checksum.update(data := _bytes(tensors[name]))
            file.write(data)
        file.seek(0)
        file.write(header())


def read_state(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The state, with its tensors on the CPU, and the notes."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            notes = file.metadata() or {}
            if notes["forebay_version"] != str(VERSION):
                raise NewerFormatError(f"{path} is from a newer forebay. Upgrade to read it.")
            tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
        checksum = xxhash.xxh3_64(notes["state"].encode())
        for name in _in_order(tensors):
            checksum.update(_bytes(tensors[name]))
        if checksum.hexdigest() != notes["checksum"]:
            raise ValueError("it does not match its checksum")
        return _decode(json.loads(notes["state"]), tensors), notes
    except FileNotFoundError:
        raise DataError(f"{path} does not exist.") from None
    except (OSError, ValueError, LookupError, TypeError, safetensors.SafetensorError) as error:
        raise DataError(f"{path} is damaged, or forebay did not write it: {error}.") from None
