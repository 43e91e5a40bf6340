"""Assemble the drawn operations into a program for one image, mask, flow or raster."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from forebay._system.addresses import address_of, expect
from forebay._system.arrays import Array
from forebay.data.spec import Role
from forebay.errors import UsageError
from forebay.media import geometry, points, program, taps, transposing, warp, warp_opencv, warp_rgb
from forebay.media.program import Kernel, Program
from forebay.media.work import Inputs
from forebay.transforms._draw import OperationList
from forebay.transforms._floats import Normalize, ToTensor
from forebay.transforms._recorded import Fill, Operation, Pixels, Resample, Transpose, Warp
from forebay.transforms._step import name_of


@dataclass(frozen=True)
class PixelSource:
    """The pixels that a program starts from."""

    role: Role
    channels: int
    value_bytes: int
    interleaved: bool = False
    frames: tuple[int, ...] = (1,)
    """The number of frames in each view."""
    is_main: bool = True
    """Whether pixel kernels and fill colours apply here: to an image, or else to flow."""
    is_scaled: bool = False
    """Whether they are floats from 0 to 1 that were made of uint8."""
    largest: int = 1
    """For floats that still stand for a raster's 16-bit numbers, the largest of their dtype."""


class _KernelCall(NamedTuple):
    """A kernel, its parameters, and the channels and value size of its result."""

    kernel: Kernel
    parameters: Array
    channels: int
    value_bytes: int
    stride: int = 0


def _fill_values(fill: Fill, source: PixelSource) -> Sequence[float]:
    if source.role is Role.MASK:
        return [int(fill.mask) % 256 if source.value_bytes == 1 else fill.mask]
    colour = fill.image if source.is_main else (0,)
    if any(colour) and len(colour) not in (1, source.channels):
        raise UsageError(f"The fill {tuple(colour)} does not fit {source.channels} channels.")
    return [min(max(int(value), 0), 255) for value in colour] if source.value_bytes == 1 else colour


def _resample(operation: Resample, source: PixelSource) -> tuple[Kernel, Array]:
    fill = _fill_values(operation.padding.fill, source)
    table = np.empty((len(operation.samples), geometry.FILL + len(fill)))
    table[:, : geometry.PADDING] = operation.geometry.reshape(len(table), -1)
    table[:, geometry.PADDING] = taps.PADDING_MODES.index(operation.padding.mode)
    table[:, geometry.FILL :] = fill
    if source.role is Role.MASK:
        table[:, taps.FILTER : geometry.PADDING : taps.COLUMNS] = operation.mask_filters
        return geometry.take_nearest, table
    if source.role is Role.FLOW:
        return geometry.resample_flow, table
    if source.interleaved:
        clips = np.isin(operation.geometry[..., taps.FILTER], taps.CLIPPED_FILTERS).any()
        return geometry.resample_any_interleaved if clips else geometry.resample_interleaved, table
    if (operation.geometry[..., taps.BOX_SIZE] == operation.geometry[..., taps.RESIZED]).all():
        return geometry.take_nearest, table
    is_rgb = (source.channels, source.value_bytes) == (3, 1)
    return geometry.resample_colours if is_rgb else geometry.resample_values, table


def _warp_as_opencv(operation: Warp, source: PixelSource) -> tuple[Kernel, Array]:
    padding = taps.PADDING_MODES.index(operation.padding_mode)
    fill = np.array(_fill_values(operation.fill, source))
    table = warp_opencv.parameters_of(operation.matrices, padding, fill)
    if source.role is Role.MASK or operation.filter == taps.OPENCV_NEAREST:
        return warp_opencv.warp_nearest, table
    is_rgb = (source.channels, source.value_bytes) == (3, 1)
    return warp_opencv.warp_colours if is_rgb else warp_opencv.warp_values, table


def _only_reorders(matrices: Array) -> bool:
    """Whether these warps take each pixel from the centre of one, as quarter turns do."""
    whole = np.rint(matrices)
    is_turn = (np.abs(whole[:, :, :2]).sum(axis=2) == (1, 1, 0)).all() and (
        whole[:, 2, 2] == 1
    ).all()
    return bool(is_turn and np.allclose(matrices, whole, 0, 1e-9))


def blends(operation: Operation) -> bool:
    """Whether an operation makes some pixel of a raster from several."""
    nearest = [number for number, name in enumerate(taps.FILTERS) if "nearest" in name]
    if isinstance(operation, Resample):
        axes = operation.geometry
        is_nearest = np.isin(axes[..., taps.FILTER] % taps.MIRRORED, nearest)
        return bool(((axes[..., taps.BOX_SIZE] != axes[..., taps.RESIZED]) & ~is_nearest).any())
    if not isinstance(operation, Warp) or operation.filter in nearest:
        return False
    return not _only_reorders(operation.matrices)


def _warp(operation: Warp, source: PixelSource) -> tuple[Kernel, Array]:
    if source.role is not Role.FLOW:
        if isinstance(operation, Transpose):
            return transposing.transpose, np.empty((len(operation.samples), 0))
        if operation.filter >= taps.OPENCV_BILINEAR:
            return _warp_as_opencv(operation, source)
    fill = _fill_values(operation.fill, source)
    kind = taps.NEAREST if source.role is Role.MASK else operation.filter
    if source.role is Role.RASTER and _only_reorders(operation.matrices):
        kind = taps.NEAREST  # A blend would spread NaN, even with a weight of zero.
    matrices = warp.for_nearest(operation.matrices) if kind == taps.NEAREST else operation.matrices
    table = np.zeros((len(matrices), warp.FILL + len(fill)))
    table[:, : warp.INVERSE] = matrices.reshape(len(table), -1)
    table[:, warp.FILTER] = kind
    table[:, warp.FILL :] = fill
    if source.role is Role.FLOW:
        table[:, warp.INVERSE : warp.FILTER] = points.inverted(operation.matrices).reshape(-1, 9)
        return warp.warp_flow, table
    if kind == taps.NEAREST:
        return warp.warp_nearest, table
    is_rgb = (source.channels, source.value_bytes) == (3, 1)
    return warp_rgb.warp_colours if is_rgb else warp.warp_values, table


def _change_pixels(operation: Pixels, source: PixelSource, frames: int) -> _KernelCall:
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
    channels = operation.channels or channels
    scale = source.largest if getattr(operation.step, "_scales_16_bits", False) else 1
    parameters = operation.parameters if scale == 1 else scale * operation.parameters
    return _KernelCall(kernel, parameters, channels, value_bytes, stride)


def changes(operation: Pixels, source: PixelSource) -> bool:
    """Whether a pixel kernel applies to this source."""
    if operation.on_masks:
        return source.role is Role.MASK
    is_for_rasters = getattr(operation.step, "_changes_rasters", False)
    return source.is_main and (source.role is not Role.RASTER or is_for_rasters)


def _call(operation: Operation, source: PixelSource, frames: int) -> _KernelCall | None:
    if isinstance(operation, Pixels):
        return _change_pixels(operation, source, frames) if changes(operation, source) else None
    if isinstance(operation, Warp):
        return _KernelCall(*_warp(operation, source), source.channels, source.value_bytes)
    assert isinstance(operation, Resample)
    return _KernelCall(*_resample(operation, source), source.channels, source.value_bytes)


def _after(source: PixelSource, operation: Operation, call: _KernelCall) -> PixelSource:
    if isinstance(operation, Pixels) and operation.floats:
        was_bytes = source.is_scaled or source.value_bytes == 1
        source = replace(
            source, is_scaled=isinstance(operation.step, ToTensor) and was_bytes, largest=1
        )
    return replace(source, channels=call.channels, value_bytes=call.value_bytes, interleaved=False)


def check_pixel_changes(operations: Sequence[Pixels], source: PixelSource) -> None:
    """Raise what `assemble` would, for pixel kernels that something else carries out."""
    for operation in operations:
        source = _after(source, operation, _change_pixels(operation, source, source.frames[0]))


def assemble(views: Sequence[OperationList], source: PixelSource) -> Program:
    """The calls that carry out each view's operations, in the order of the samples."""
    count = len(views[0].flags)
    boxes = np.empty((count, len(views), 4), np.int64)
    blocks, kernels, owners, parameters, used = [], [], [], [], 0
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
            arguments = program.arguments_of(call.kernel, state.value_bytes, call.value_bytes)
            expect(call.kernel, *arguments)
            kernels.append((call.kernel, *arguments))
            rows[:, : program.HEIGHT] = 0, state.value_bytes, call.value_bytes, call.channels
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
    # Addresses come last, so that all the kernels are known and can be compiled side by side.
    for rows, wanted in zip(blocks, kernels, strict=True):
        rows[:, program.ADDRESS] = address_of(*wanted)
    return _in_order(np.concatenate(blocks), np.concatenate(owners), parameters, boxes, source)


def _aligned(nbytes: Array) -> Array:
    aligned: Array = -(-nbytes // program.ALIGNMENT) * program.ALIGNMENT
    return aligned


def _in_order(
    calls: Array, owners: Array, parameters: list[Array], boxes: Array, source: PixelSource
) -> Program:
    count, views, _ = boxes.shape
    calls = calls[np.argsort(owners, kind="stable")]
    stops = np.cumsum(counts := np.bincount(owners))
    results = calls[:, program.VALUE_BYTES : program.WIDTH + 1]
    written = _aligned(np.maximum(results, 1).prod(axis=1))
    written[stops - 1] = 0
    # A call needs room for its own work, its result, and the result of the call before it.
    needs = _aligned(np.maximum(calls[:, program.WORK], 0)) + written
    needs[1:] += written[:-1]
    return Program(
        calls,
        np.stack([stops - counts, stops], axis=1).reshape(count, views, 2),
        np.concatenate(parameters),
        boxes,
        results[stops - 1].reshape(count, views, 4),
        np.maximum.reduceat(needs, (stops - counts)[::views]),
        source.interleaved,
    )
