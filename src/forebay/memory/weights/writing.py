"""Write safetensors files a block at a time, also for callers of the safetensors library.

The library takes the addresses of all tensors before it writes any, which a pool cannot give.
"""

import functools
import json
import os
import struct
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from forebay._system.atomic import write_aside, write_through
from forebay._system.sizes import MIB
from forebay.errors import UsageError
from forebay.memory.weights.files import DTYPES
from forebay.memory.weights.tensor import Pooled, in_order

DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_SYNCED_BYTES = 64 * MIB
# Among dtypes of one width, the library writes these first, in this order.
_FIRST_DTYPES = ("U64", "I64", "F64", "F32", "U32", "BF16", "F16", "U16", "I8", "U8")


def write_tensors(
    path: Path,
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, str] | None,
    checksum: xxhash.xxh3_64 | None = None,
) -> None:
    """Write tensors in the given order. `path` is replaced only once all are written.

    A `checksum` is updated with their bytes, and stored in the metadata.
    """
    entries, offset = {}, 0
    for name, tensor in tensors.items():
        span = [offset, offset := offset + tensor.numel() * tensor.element_size()]
        dtype = DTYPE_NAMES[tensor.dtype]
        entries[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": span}

    def header() -> bytes:
        facts = {**(metadata or {}), **({"checksum": checksum.hexdigest()} if checksum else {})}
        content = {"__metadata__": facts, **entries} if facts else entries
        text = json.dumps(content, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return struct.pack("<Q", len(text)) + text

    assert sys.byteorder == "little"
    with write_aside(path) as file:
        file.write(header())
        synced = 0
        for piece in (piece for tensor in tensors.values() for piece in in_order(tensor)):
            file.write(data := piece.cpu().contiguous().view(torch.uint8).numpy().data)
            if checksum:
                checksum.update(data)
            if file.tell() > synced + _SYNCED_BYTES:
                synced = write_through(file)
        if checksum:
            file.seek(0)
            file.write(header())


@dataclass(frozen=True)
class _Unflattened:
    """Tensors on their way to the library's writer, of which some are pooled."""

    tensors: dict[str, Tensor]


def _save_file(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype not in DTYPE_NAMES:
            raise UsageError(
                f"{name} is {tensor.dtype}, which cannot be written to {path} beside tensors that "
                "are in a pool.\nConvert it, or save it in a file of its own."
            )
    for key, value in (metadata or {}).items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise UsageError(f"The metadata of {path} must be text, not {key!r}: {value!r:.40}.")

    def position(name: str) -> tuple[int, int, str]:
        dtype = tensors[name].dtype
        ranks = (*_FIRST_DTYPES, DTYPE_NAMES[dtype])
        return -dtype.itemsize, ranks.index(ranks[-1]), name

    write_tensors(path, {name: tensors[name] for name in sorted(tensors, key=position)}, metadata)


@functools.cache
def watch_safetensors() -> None:
    """Make `safetensors.torch.save_file` and `save` take pooled tensors.

    Callers import those two by name, so the functions that they call are replaced: one that takes
    the addresses, and one each that writes. Calls without a pooled tensor go on as before.
    """
    import safetensors.torch

    library = vars(safetensors.torch)
    flatten_name = "_flatten_as_ptr" if "_flatten_as_ptr" in library else "_flatten"
    names = flatten_name, "serialize_file", "serialize"
    if not all(name in library for name in names):
        return  # The library then asks for an address, which raises.
    flatten, serialize_file, serialize = (library[name] for name in names)

    def flatten_unless_pooled(tensors: Any, *args: Any) -> Any:
        values = tensors.values() if isinstance(tensors, dict) else ()
        if not any(isinstance(value, Pooled) for value in values):
            return flatten(tensors, *args)
        # The library checks the ordinary ones, on which this copies nothing that is in RAM.
        flatten({name: t for name, t in tensors.items() if not isinstance(t, Pooled)}, *args)
        return _Unflattened(tensors)

    def to_file(flat: Any, filename: Any, metadata: Any = None) -> None:
        if isinstance(flat, _Unflattened):
            _save_file(flat.tensors, Path(os.fspath(filename)), metadata)
        else:
            serialize_file(flat, filename, metadata=metadata)

    def to_bytes(flat: Any, metadata: Any = None) -> Any:
        if not isinstance(flat, _Unflattened):
            return serialize(flat, metadata=metadata)
        copies = {name: tensor.detach().cpu().contiguous() for name, tensor in flat.tensors.items()}
        return safetensors.torch.save(copies, metadata)

    library.update(zip(names, (flatten_unless_pooled, to_file, to_bytes), strict=True))
