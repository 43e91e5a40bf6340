"""Send Python values between a loader and its processes, over a socket.

Arrays and tensors are not copied into the pickle. They follow it as plain bytes, and are used where
they were received. A message is its size and the number of its parts, the size of each part, and
then the parts, each aligned. The first part is the pickle.
"""

import contextlib
import io
import marshal
import pickle
import socket
import struct
import sys
import types
import weakref
from typing import Any

import cloudpickle
import numpy as np

from forebay._system.arrays import Array
from forebay._system.sizes import KIB, round_up
from forebay.loader.shared_state import global_generators, is_generator
from forebay.transforms._forms import is_tensor

_HEAD = struct.Struct("<QQ")
_ALIGNMENT = 64
_PADDING = memoryview(bytes(_ALIGNMENT))
_SMALLEST_PART = 4 * KIB
_PARTS_A_CALL = 512
# The bytes of later versions depend on reference counts, so an unchanged job would seem changed.
_STEADY_MARSHAL = 2

# A class defined in a script or a notebook is sent by value. If it came back by value, cloudpickle
# would replace its methods with copies. So it comes back as its id.
_sent_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_received_classes: dict[int, tuple[int, type]] = {}


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that sends arrays out of band, and records classes and random generators."""

    def __init__(self, file: io.BytesIO, parts: list[memoryview]) -> None:
        def is_inline(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes >= _SMALLEST_PART:
                parts.append(raw)
            return raw.nbytes < _SMALLEST_PART

        super().__init__(file, 5, is_inline)
        self.classes: dict[int, type] = {}
        self.user_generators: dict[int, Any] = {}
        # `from random import random` names a method of the global generator, which must not
        # become a copy that nothing seeds.
        self._generators = {id(rng): name for name, rng in global_generators().items()}

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and not value.flags.forc:
            order = _by_stride(value.strides)
            return np.transpose, (
                np.ascontiguousarray(value.transpose(order)),
                _inverse_permutation(order),
            )
        if is_tensor(value):
            return _reduced_tensor(value)
        if isinstance(value, types.CodeType):  # cloudpickle drops the file that a traceback names.
            return marshal.loads, (marshal.dumps(value, _STEADY_MARSHAL),)
        if id(value) in self._generators:
            return _generator, (self._generators[id(value)],)
        if is_generator(value):
            self.user_generators[id(value)] = value
        if id(value) in _received_classes:
            return _sent_class, _received_classes[id(value)][:1]
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, type):
            self.classes[id(value)] = value
        return reduced


def _generator(name: str) -> Any:
    return global_generators()[name]


def _sent_class(number: int) -> type:
    return _sent_classes[number]


def _by_stride(strides: tuple[int, ...]) -> list[int]:
    """The order of the axes in memory. It is kept, since sums of floats depend on it."""
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def _inverse_permutation(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _reduced_tensor(tensor: Any) -> Any:
    """Reduce a tensor to its own elements. torch would pickle all of a view's storage."""
    torch = sys.modules["torch"]
    if (
        tensor.layout is not torch.strided
        or not tensor.is_cpu
        or tensor.is_quantized
        or tensor.is_nested
        or isinstance(tensor, torch.nn.Parameter)
    ):
        return NotImplemented
    plain = tensor.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg()
    dense = plain.permute(order := _by_stride(plain.stride())).contiguous()
    data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
    form = dense.dtype, tuple(dense.shape), _inverse_permutation(order)
    return _tensor, (data, *form, type(tensor), tensor.requires_grad, vars(tensor))


def _tensor(
    data: Array, dtype: Any, shape: Any, order: list[int], kind: type, grad: bool, state: Any
) -> Any:
    import torch

    flat = torch.from_numpy(data).view(dtype) if len(data) else torch.empty(0, dtype=dtype)
    tensor: Any = flat.reshape(shape).permute(order)
    tensor = tensor if kind is torch.Tensor else tensor.as_subclass(kind)
    vars(tensor).update(state)
    return tensor.requires_grad_() if grad else tensor


def pack(value: Any) -> list[memoryview]:
    """The parts of a message. They share the memory of the value's arrays."""
    file = io.BytesIO()
    parts: list[memoryview] = []
    pickler = _Pickler(file, parts)
    # The dicts fill while the value is pickled, and are reached after it.
    pickler.dump((value, pickler.classes, pickler.user_generators))
    _sent_classes.update(pickler.classes)
    return [file.getbuffer(), *parts]


def unpack(parts: list[memoryview]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])[0]


def unpack_from_loader(parts: list[memoryview]) -> tuple[Any, list[Any]]:
    """In a process: the value, and the random generators that it holds.

    The classes that came by value will go back as their numbers.
    """
    value, classes, generators = pickle.loads(parts[0], buffers=parts[1:])
    _received_classes.update({id(kind): (number, kind) for number, kind in classes.items()})
    return value, list(generators.values())


def size(parts: list[memoryview]) -> int:
    return sum(part.nbytes for part in parts)


def send(connection: socket.socket, parts: list[memoryview]) -> None:
    sizes = memoryview(struct.pack(f"<{len(parts)}Q", *(part.nbytes for part in parts)))
    pieces = [
        piece for part in (sizes, *parts) for piece in (part, _PADDING[: -part.nbytes % _ALIGNMENT])
    ]
    pieces.insert(0, memoryview(_HEAD.pack(size(pieces), len(parts))))
    at = 0
    while at < len(pieces):
        # A script that has restored SIGPIPE's default must not be ended by a process's death.
        sent = connection.sendmsg(
            pieces[at : at + _PARTS_A_CALL], (), getattr(socket, "MSG_NOSIGNAL", 0)
        )
        while at < len(pieces) and sent >= pieces[at].nbytes:
            sent, at = sent - pieces[at].nbytes, at + 1
        if sent:
            pieces[at] = pieces[at][sent:]


def receive(connection: socket.socket) -> list[memoryview]:
    """Raises `EOFError` once the other end has gone."""
    nbytes, count = _HEAD.unpack(_read(connection, _HEAD.size))
    body, parts, at = _read(connection, nbytes), [], round_up(8 * count, _ALIGNMENT)
    for length in struct.unpack_from(f"<{count}Q", body):
        parts.append(body[at : at + length])
        at += round_up(length, _ALIGNMENT)
    return parts


def _read(connection: socket.socket, nbytes: int) -> memoryview:
    memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
    rest = buffer = memory[-memory.ctypes.data % _ALIGNMENT :][:nbytes].data
    while rest:
        done = 0
        with contextlib.suppress(ConnectionError):
            done = connection.recv_into(rest, 0, socket.MSG_WAITALL)
        if not done:
            raise EOFError
        rest = rest[done:]
    return buffer
