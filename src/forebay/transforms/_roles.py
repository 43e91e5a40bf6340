"""Turn what was drawn into a program for one field. Each role has its own way to be moved."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from forebay._system.arrays import Array
from forebay.data.spec import Role
from forebay.errors import UsageError
from forebay.media import geometry, points, program, taps, warp
from forebay.media.program import Kernel, Program
from forebay.media.work import Inputs
from forebay.transforms._draw import Operation, OperationList, Pixels, Resample, Warp
from forebay.transforms._floats import Normalize, ToTensor
from forebay.transforms._step import name_of


@dataclass(frozen=True)
class Source:
    """The pixels that a program starts from."""

    role: Role
    channels: int
    value_bytes: int
    interleaved: bool = False
    frames: tuple[int, ...] = (1,)
    """How many each view has."""
    is_main: bool = True
    """Whether pixel steps and the colour of padding are for this field: an image, or else flow."""
    is_scaled: bool = False
    """Whether they are floats from 0 to 1 that were made of uint8."""


class _Call(NamedTuple):
    kernel: Kernel
    parameters: Array
    channels: int
    value_bytes: int
    stride: int = 0


def _resampling(operation: Resample, fill: Sequence[float]) -> Array:
    table = np.empty((len(operation.samples), geometry.FILL + len(fill)))
    table[:, : geometry.PADDING] = operation.geometry.reshape(len(table), -1)
    table[:, geometry.PADDING] = taps.PADDING_MODES.index(operation.padding.mode)
    table[:, geometry.FILL :] = fill
    return table


def _colour(fill: Sequence[float], source: Source) -> Sequence[float]:
    if any(fill) and len(fill) not in (1, source.channels):
        raise UsageError(f"The fill {tuple(fill)} does not fit {source.channels} channels.")
    return [min(max(int(value), 0), 255) for value in fill] if source.value_bytes == 1 else fill


def _move_image(operation: Resample, source: Source) -> tuple[Kernel, Array]:
    table = _resampling(operation, _colour(operation.padding.fill.image, source))
    if source.interleaved:
        return geometry.resample_interleaved, table
    if (operation.geometry[..., taps.BOX_SIZE] == operation.geometry[..., taps.RESIZED]).all():
        return geometry.take_nearest, table
    is_rgb = (source.channels, source.value_bytes) == (3, 1)
    return geometry.resample_colours if is_rgb else geometry.resample_values, table


def _label(fill: float, source: Source) -> Sequence[float]:
    return [int(fill) % 256 if source.value_bytes == 1 else fill]


def _move_mask(operation: Resample, source: Source) -> tuple[Kernel, Array]:
    table = _resampling(operation, _label(operation.padding.fill.mask, source))
    table[:, taps.FILTER : geometry.PADDING : taps.COLUMNS] = operation.mask_filters
    return geometry.take_nearest, table


def _move_flow(operation: Resample, source: Source) -> tuple[Kernel, Array]:
    fill = _colour(operation.padding.fill.image, source) if source.is_main else [0]
    return geometry.resample_flow, _resampling(operation, fill)


def _warping(operation: Warp, kind: int, fill: Sequence[float]) -> Array:
    matrices = warp.for_nearest(operation.matrices) if kind == taps.NEAREST else operation.matrices
    table = np.zeros((len(matrices), warp.FILL + len(fill)))
    table[:, : warp.INVERSE] = matrices.reshape(len(table), -1)
    table[:, warp.FILTER] = kind
    table[:, warp.FILL :] = fill
    return table


def _warp_image(operation: Warp, source: Source) -> tuple[Kernel, Array]:
    table = _warping(operation, operation.filter, _colour(operation.fill.image, source))
    if operation.filter == taps.NEAREST:
        return warp.warp_nearest, table
    is_rgb = (source.channels, source.value_bytes) == (3, 1)
    return warp.warp_colours if is_rgb else warp.warp_values, table


def _warp_mask(operation: Warp, source: Source) -> tuple[Kernel, Array]:
    return warp.warp_nearest, _warping(operation, taps.NEAREST, _label(operation.fill.mask, source))


def _warp_flow(operation: Warp, source: Source) -> tuple[Kernel, Array]:
    fill = _colour(operation.fill.image, source) if source.is_main else [0]
    table = _warping(operation, operation.filter, fill)
    table[:, warp.INVERSE : warp.FILTER] = points.inverted(operation.matrices).reshape(-1, 9)
    return warp.warp_flow, table


_MOVES = {Role.IMAGE: _move_image, Role.MASK: _move_mask, Role.FLOW: _move_flow}
_WARPS = {Role.IMAGE: _warp_image, Role.MASK: _warp_mask, Role.FLOW: _warp_flow}


def _change_pixels(operation: Pixels, source: Source, frames: int) -> _Call:
    name, channels, stride = name_of(operation.step), source.channels, 0
    if operation.takes and channels not in operation.takes:
        raise UsageError(f"{name} needs grey or RGB pixels, not {channels} channels.")
    if isinstance(operation.step, Normalize) and (source.value_bytes == 1 or source.is_scaled):
        operation.step._check_unit_range()
    if operation.per_channel not in (1, channels):
        if operation.per_channel != channels * frames:
            raise UsageError(
                f"{operation.step} does not fit pixels with {channels} channels. "
                "Give one number, or one for each channel."
            )
        stride = operation.parameters.shape[1] // frames
    kernel = (source.role is Role.FLOW and operation.flow_kernel) or operation.kernel
    value_bytes = 4 if operation.floats else source.value_bytes
    return _Call(kernel, operation.parameters, operation.channels or channels, value_bytes, stride)


def _call(operation: Operation, source: Source, frames: int) -> _Call | None:
    if isinstance(operation, Pixels):
        return _change_pixels(operation, source, frames) if source.is_main else None
    if isinstance(operation, Warp):
        return _Call(*_WARPS[source.role](operation, source), source.channels, source.value_bytes)
    assert isinstance(operation, Resample)
    return _Call(*_MOVES[source.role](operation, source), source.channels, source.value_bytes)


def _after(source: Source, operation: Operation, call: _Call) -> Source:
    is_scaled = source.is_scaled
    if isinstance(operation, Pixels) and operation.floats:
        is_scaled = isinstance(operation.step, ToTensor) and (is_scaled or source.value_bytes == 1)
    kept = source.frames, source.is_main
    return Source(source.role, call.channels, call.value_bytes, False, *kept, is_scaled)


def assemble(views: Sequence[OperationList], source: Source) -> Program:
    """The calls that carry out each view's operations, in the order of the samples."""
    count = len(views[0].flags)
    boxes = np.empty((count, len(views), 4), np.int64)
    blocks, owners, parameters, used = [], [], [], 0
    for view, drawn in enumerate(views):
        # All samples of an operation have come through the same changes of type.
        states, state_of = [source], np.zeros(count, np.intp)
        sizes = np.zeros((count, 2), np.int64)
        for operation in drawn.operations:
            samples = operation.samples
            state = states[state_of[samples[0]]]
            if (call := _call(operation, state, source.frames[view])) is None:
                continue
            if state is source:
                boxes[samples, view] = geometry.regions(call.parameters)
            rows = np.empty((len(samples), program.COLUMNS), np.int64)
            width = call.parameters.shape[1]
            address = program.compiled(call.kernel, state.value_bytes, call.value_bytes)
            rows[:, : program.HEIGHT] = address, state.value_bytes, call.value_bytes, call.channels
            rows[:, program.STRIDE :] = call.stride, program.NO_WORK
            if work_bytes := getattr(call.kernel, "work_bytes", None):
                inputs = Inputs(call.parameters, sizes[samples], state.channels, state.value_bytes)
                rows[:, program.WORK] = work_bytes(inputs)
            rows[:, program.HEIGHT : program.WIDTH + 1] = sizes[samples] = operation.sizes
            rows[:, program.START] = used + width * np.arange(len(samples))
            rows[:, program.STOP] = rows[:, program.START] + (call.stride or width)
            used += call.parameters.size
            blocks.append(rows)
            owners.append(samples * len(views) + view)
            parameters.append(call.parameters.ravel())
            state_of[samples] = len(states)
            states.append(_after(state, operation, call))
    return _in_order(np.concatenate(blocks), np.concatenate(owners), parameters, boxes, source)


def _aligned(nbytes: Array) -> Array:
    aligned: Array = -(-nbytes // program.ALIGNMENT) * program.ALIGNMENT
    return aligned


def _in_order(
    calls: Array, owners: Array, parameters: list[Array], boxes: Array, source: Source
) -> Program:
    count, views, _ = boxes.shape
    calls = calls[np.argsort(owners, kind="stable")]
    stops = np.cumsum(each := np.bincount(owners))
    results = calls[:, program.VALUE_BYTES : program.WIDTH + 1]
    written = _aligned(np.maximum(results, 1).prod(axis=1))
    written[stops - 1] = 0
    # A call needs room for its own work, its result, and the result of the call before it.
    needs = _aligned(np.maximum(calls[:, program.WORK], 0)) + written
    needs[1:] += written[:-1]
    return Program(
        calls,
        np.stack([stops - each, stops], axis=1).reshape(count, views, 2),
        np.concatenate(parameters),
        boxes,
        results[stops - 1].reshape(count, views, 4),
        np.maximum.reduceat(needs, (stops - each)[::views]),
        source.interleaved,
    )
