"""Attention in tiles, where torch has no fused kernel and would make all scores whole.

On a CPU that is so with dropout, and with a mask that is trained, such as T5's position bias. The
steps and their dtypes are those of torch's unfused attention.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from forebay.memory.tiles.dropout import drop
from forebay.memory.tiles.formula import Formula
from forebay.memory.tiles.products import contract, is_dense, product_dtype, product_formula
from forebay.memory.tiles.reader import wide_dtype
from forebay.memory.tiles.tensor import ordinary
from forebay.memory.tiles.tiler import CannotTile, Tiler


def attention(
    tiler: Tiler,
    func: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    tensors, mask = [query, key, value], attn_mask
    if not all(is_dense(tiler, each) and each.ndim == query.ndim > 2 for each in tensors):
        raise CannotTile
    shape, dtype = (*query.shape[:-1], key.shape[-2]), product_dtype(*tensors)
    if math.prod(shape) * wide_dtype(dtype).itemsize <= tiler.largest_whole:
        raise CannotTile
    query, key, value = (ordinary(each, "attention").to(dtype) for each in tensors)
    if mask is not None:
        mask = ordinary(mask, "attention")
        mask = (
            mask.to(dtype)
            if torch.is_autocast_enabled(mask.device.type) and mask.is_floating_point()
            else mask
        )
    arguments = query, key, value, mask, dropout_p, is_causal
    options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
    is_fused = torch._fused_sdp_choice(*arguments, **options) != SDPBackend.MATH.value
    repeats = query.shape[-3] // key.shape[-3] if enable_gqa else 1
    heads = (*key.shape[:-3], key.shape[-3] * repeats)
    is_usual = heads == shape[:-2] and key.shape[:-1] == value.shape[:-1] and 0 <= dropout_p < 1
    if mask is not None:
        is_usual &= not is_causal and torch.broadcast_shapes(mask.shape, shape) == shape
    if is_fused or not is_usual or key.shape[-1] != query.shape[-1]:
        result: Tensor = func(*arguments, **options)
        return result
    wide = wide_dtype(dtype)
    key, value = (
        each.repeat_interleave(repeats, -3) if repeats > 1 else each for each in (key, value)
    )
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    root = math.sqrt(abs(scale))
    rows = Formula.reading(query.to(wide) * math.copysign(root, scale), query.shape)
    scores = product_formula(rows, (key.to(wide) * root).flatten(0, -3), None, wide)
    weights = _masked(scores, shape, mask, is_causal, query.device).apply(
        lambda tile: torch._safe_softmax(tile, -1), needs_whole_rows=True
    )
    if dropout_p:
        weights = drop(tiler, weights, shape, wide, dropout_p)
    mixed = contract(tiler, weights, value.to(wide).flatten(0, -3).mT, None, wide)
    return mixed.view(*shape[:-1], -1).to(dtype)


def _masked(
    scores: Formula, shape: tuple[int, ...], mask: Tensor | None, is_causal: bool, device: Any
) -> Formula:
    if is_causal:
        row, column = (torch.arange(count, device=device) for count in shape[-2:])
        positions = Formula.reading(row.unsqueeze(1), shape), Formula.reading(column, shape)
        return scores.apply(lambda tile, i, j: tile.masked_fill(j > i, -math.inf), *positions)
    if mask is None:
        return scores
    if mask.dtype == torch.bool:
        return scores.apply(
            lambda tile, seen: tile.where(seen, -math.inf), Formula.reading(mask, shape)
        )
    return scores.apply(torch.add, Formula.reading(mask, shape))
