"""Digests of tensors, values and functions, by which a run recognises its job.

A *fingerprint* is a named list of digests, each of a further part of the same thing. Two
fingerprints are compared as far as both go, and one that only one job has is not compared. So a
fingerprint may stop when its time is up, and whatever cannot be repeated may be left out.
"""

import contextlib
import dis
import enum
import functools
import inspect
import numbers
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
import xxhash
from PIL import Image
from torch import Tensor, nn

from forebay.memory.weights.files import StoredTensor
from forebay.memory.weights.tensor import in_order

Fingerprints: TypeAlias = dict[str, list[str]]

_DEEPEST = 8
_SIMPLE = (str, bytes, numbers.Number, np.generic, enum.Enum, types.NoneType)
# The code of these packages may change with their versions while they compute the same.
_LIBRARIES = {"torch", "torchvision", "timm", "transformers", "forebay", *sys.stdlib_module_names}


def differing(old: Fingerprints, new: Fingerprints) -> list[str]:
    """Return the names of the fingerprints that contradict each other."""
    return [
        name
        for name, digests in new.items()
        if any(now != before for now, before in zip(digests, old.get(name, ()), strict=False))
    ]


def digest_of(value: Any) -> str:
    """A digest of the numbers and text in a value. Any other object counts only by its class."""
    state = xxhash.xxh3_64()
    for piece in _pieces(value, _DEEPEST):
        state.update(piece)
    return state.hexdigest()


def _pieces(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, Tensor | StoredTensor):
        yield f"{value.dtype}{tuple(value.shape)}".encode()
        yield from _tensor_pieces(value)
    elif isinstance(value, np.ndarray | Image.Image):
        array = np.asarray(value)
        yield f"{array.dtype}{array.shape}".encode()
        yield from _pieces(array.tolist(), depth) if array.dtype.hasobject else [array.tobytes()]
    elif isinstance(value, _SIMPLE):
        yield ascii(value.item() if isinstance(value, np.generic) else value).encode() + b","
    elif depth and isinstance(value, Mapping | list | tuple):
        yield f"[{len(value)}".encode()
        is_mapping = isinstance(value, Mapping)
        for item in sorted(value.items(), key=lambda item: str(item[0])) if is_mapping else value:  # type: ignore[union-attr]
            yield from _pieces(item, depth - 1)
    else:
        yield type(value).__name__.encode()


def _tensor_pieces(tensor: Tensor | StoredTensor) -> Iterator[Any]:
    """A tensor gives the same bytes from memory, from a pool and from a file."""
    if isinstance(tensor, StoredTensor):
        yield from (piece.data for piece in tensor.pieces())
    elif tensor.layout != torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        yield from _pieces([sparse.indices(), sparse.values()], 1)
    elif tensor.numel() and not (tensor.is_meta or tensor.is_quantized):
        for piece in in_order(tensor):
            values = piece.cpu().resolve_conj().contiguous()
            yield values.as_strided((len(values),), (1,)).view(torch.uint8).numpy().data


def of_functions(name: str, functions: Iterable[Any]) -> Fingerprints:
    """Fingerprint the settings and the code of a user's functions and callable objects."""
    code: list[Any] = []
    settings = [_settings(function, code, _DEEPEST) for function in functions]
    python = f"{sys.version_info.major}.{sys.version_info.minor}"  # Each has its own bytecode.
    return {
        f"the settings of {name}": [digest_of(settings)],
        f"the code of {name} (Python {python})": [digest_of(code)],
    }


def _settings(value: Any, code: list[Any], depth: int) -> str:
    """Digest the arguments that `value` was made with, and add its bytecode to `code`."""
    parts: Any
    if isinstance(value, nn.Parameter):  # It trains, or starts at random.
        return ""
    if isinstance(value, (*_SIMPLE, Tensor, np.ndarray)):
        return digest_of(value)
    if not depth or isinstance(value, type):
        return ""
    if isinstance(value, list | tuple | nn.ModuleList | nn.Sequential):
        parts = list(value)
    elif isinstance(value, dict):
        parts = [part for pair in value.items() for part in pair]
    elif isinstance(value, functools.partial):
        parts = [value.func, value.args, value.keywords]
    elif isinstance(value, types.MethodType):
        parts = [value.__func__, value.__self__]
    elif isinstance(value, types.FunctionType):
        parts = [value.__name__]
        if str(value.__module__).partition(".")[0] not in _LIBRARIES:
            code.append(_instructions(value.__code__))
            parts += [_constants(value.__defaults__ or ()), *_outer_values(value)]
            parts += _constants((value.__kwdefaults__ or {}).values())
    elif callable(value):
        call = inspect.getattr_static(type(value), "forward", None) or type(value).__call__
        parts = [getattr(value, "__name__", type(value).__name__), call, *_arguments(value)]
    else:
        return type(value).__name__
    return digest_of([_settings(part, code, depth - 1) for part in parts])


def _constants(values: Iterable[Any]) -> list[Any]:
    """Drop lists and dicts from a function's defaults, since they usually hold its state."""
    return [value for value in values if not isinstance(value, list | dict)]


def _instructions(code: types.CodeType) -> list[Any]:
    constants = [
        _instructions(value) if isinstance(value, types.CodeType) else value
        for value in code.co_consts
    ]
    return [code.co_code, code.co_names, digest_of(constants)]


def _outer_values(function: types.FunctionType) -> Iterator[Any]:
    """The numbers, vectors and torch's losses that a function reads from outer variables.

    Containers and other tensors there are as often counters and logs as settings.
    """
    code = function.__code__
    uses = [(op.opname, op.argval) for op in dis.get_instructions(code)]
    read = {name for use, name in uses if use in ("LOAD_GLOBAL", "LOAD_DEREF")}
    assigned = {name for use, name in uses if use in ("STORE_GLOBAL", "STORE_DEREF")}
    outer = {name: function.__globals__.get(name) for name in code.co_names}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            outer[name] = cell.cell_contents
    for name, value in outer.items():
        is_vector = isinstance(value, Tensor) and value.ndim == 1 and not value.requires_grad
        is_setting = is_vector or isinstance(value, int | float | nn.modules.loss._Loss)
        if is_setting and name in read - assigned:
            yield value


def _arguments(instance: Any) -> Iterator[Any]:
    """The attributes that are named as the constructor's arguments. The others may be state."""
    try:
        parameters = inspect.signature(type(instance)).parameters
    except (TypeError, ValueError):
        return
    attributes = dict(getattr(instance, "__dict__", {}))
    if isinstance(instance, nn.Module):
        attributes.update([*instance.named_children(), *instance.named_buffers(recurse=False)])
    for name, parameter in parameters.items():
        value = attributes.get(name)
        is_default = isinstance(value, _SIMPLE) and value == parameter.default
        if not (value is None or is_default):
            yield name, value
