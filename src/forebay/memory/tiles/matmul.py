"""The matrix product of one tile, and its gradients."""

import functools
from typing import Any

import torch
from torch import Tensor

USUAL_ROWS = 128
"""Tiles have a multiple of this many rows where they can. oneDNN keeps a kernel for each shape."""


@functools.cache
def _has_faster_library() -> bool:
    """torch multiplies float32 with MKL, which leaves AVX-512 unused on AMD's CPUs.

    oneDNN is twice as fast there, which pays for computing tiles twice.
    """
    return bool(
        torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    )


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, is_usual: bool) -> Tensor:
    if is_usual and not torch.is_grad_enabled():
        result: Tensor = torch.ops.mkldnn._linear_pointwise(x, _dense(weight), bias, "none", [], "")
        return result
    return x @ weight.mT if weight.ndim > 2 else torch.nn.functional.linear(x, weight, bias)


def _dense(matrix: Tensor) -> Tensor:
    """oneDNN has only a slow kernel for a weight with gaps between its rows."""
    if matrix.stride(-1) == 1:
        return matrix.contiguous()
    return matrix.T.contiguous().T


class TileProduct(torch.autograd.Function):
    """`x` times the transpose of a weight or a stack of weights, plus a bias.

    Without `has_values` the result is uninitialised, for a caller that wants only the gradients.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, has_values: bool
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        is_float_matrix = x.is_cpu and x.dtype == torch.float32 and x.ndim == 2
        ctx.is_usual = is_float_matrix and not len(x) % USUAL_ROWS and _has_faster_library()
        if has_values:
            return _linear(x, weight, bias, ctx.is_usual)
        return x.new_empty(*x.shape[:-1], weight.shape[-2])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs, is_usual = ctx.saved_tensors, ctx.needs_input_grad, ctx.is_usual
        of_x = _linear(gradient, weight.mT, None, is_usual) if needs[0] else None
        if not needs[1]:
            of_weight = None
        elif weight.stride(-1) == 1:  # In the weight's layout, so that adding up reads in order.
            of_weight = _linear(gradient.mT, x.mT, None, is_usual)
        else:
            of_weight = _linear(x.mT, gradient.mT, None, is_usual).mT
        return of_x, of_weight, gradient.sum(0) if needs[2] else None, None
