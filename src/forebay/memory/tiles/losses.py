"""Rules for the losses of tiled logits. Tiles give sums for each row, and autograd does the rest.

Ignored targets, class weights, label smoothing and the reduction are applied to those sums by
ordinary operators, so the gradient is right for any way in which the loss is used afterwards.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from forebay.memory.tiles.elementwise import elementwise, trial_operand
from forebay.memory.tiles.evaluation import Assembly, evaluate
from forebay.memory.tiles.formula import Formula
from forebay.memory.tiles.reader import wide_dtype
from forebay.memory.tiles.reductions import (
    columns_last,
    index_formula,
    join_sums,
    reduce,
    shifted_sums,
    softmax,
    values_at,
)
from forebay.memory.tiles.tensor import formula_of, ordinary
from forebay.memory.tiles.tiler import CannotTile, Tiler


def class_loss(
    tiler: Tiler,
    func: Any,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`cross_entropy` and `nll_loss`."""
    logits, has_softmax = columns_last(input, 1), func is functional.cross_entropy
    classes = logits.shape[-1]
    if size_average is not None or reduce is not None or not 0 <= label_smoothing <= 1:
        raise CannotTile
    if weight is not None and (weight.shape != (classes,) or weight.requires_grad):
        raise CannotTile
    is_soft = has_softmax and target.shape == input.shape and ignore_index < 0
    if not is_soft and (target.shape != logits.shape[:-1] or target.dtype != torch.long):
        raise CannotTile
    trial = trial_operand(input, classes)
    first = trial_operand(target, classes) if is_soft else target.new_zeros(1)
    dtype = func(trial, first, weight, reduction=reduction).dtype
    if is_soft:
        losses = _soft_losses(tiler, logits, target.movedim(1, -1), weight, label_smoothing)
        return _reduced(losses, reduction, losses.numel()).to(dtype)
    target = ordinary(target).flatten()
    is_counted = target != ignore_index
    target = target * is_counted
    wide = wide_dtype(dtype)
    others = [index_formula(target.unsqueeze(1), logits.shape)]
    if label_smoothing and weight is not None:
        others.append(Formula.reading(weight, logits.shape))
    sums = functools.partial(_row_sums, has_softmax, bool(label_smoothing))
    formula = formula_of(logits).apply(sums, *others, takes_columns=True, temporaries=3)
    blocks = evaluate(tiler, formula, Assembly.STACK).to(wide)
    losses = -blocks[..., 0].sum(1)
    if has_softmax:
        largest, log_sum = (term.squeeze(1) for term in join_sums(blocks[..., 1:3]))
        losses = losses + largest + log_sum
    scale = is_counted.to(wide) if weight is None else weight.to(wide)[target] * is_counted
    losses = losses * scale
    if label_smoothing:
        total = classes if weight is None else weight.sum(dtype=wide)
        uniform = (largest + log_sum) * total - blocks[..., 3].sum(1)
        losses = (1 - label_smoothing) * losses + label_smoothing / classes * uniform
    losses = losses.where(is_counted, 0).view(logits.shape[:-1])
    return _reduced(losses, reduction, scale.sum()).to(dtype)


def _row_sums(
    has_softmax: bool, smooths: bool, columns: slice, tile: Tensor, target: Tensor, *weight: Tensor
) -> Tensor:
    """Return the target's logit, then the `shifted_sums`, then the weighted sum of all logits."""
    tile = tile.to(wide_dtype(tile.dtype))
    sums = [values_at(columns, tile, target), *(shifted_sums(tile) if has_softmax else ())]
    if smooths:
        sums.append((tile * weight[0] if weight else tile).sum(1, keepdim=True))
    return torch.cat(sums, 1)


def _soft_losses(
    tiler: Tiler, logits: Tensor, target: Tensor, weight: Tensor | None, smoothing: float
) -> Tensor:
    classes = logits.shape[-1]

    def terms(logarithms: Tensor, shares: Tensor, *weight: Tensor) -> Tensor:
        values = logarithms * (shares * (1 - smoothing) + smoothing / classes)
        return values * weight[0] if weight else values

    logarithms = softmax(tiler, torch.log_softmax, logits, -1, wide_dtype(logits.dtype))
    weights = [] if weight is None else [weight]
    return -reduce(tiler, torch.sum, elementwise(tiler, terms, logarithms, target, *weights), -1)


def _reduced(losses: Tensor, reduction: str, count: Any) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() / count if reduction == "mean" else losses.sum()


def elementwise_loss(
    tiler: Tiler,
    func: Any,
    input: Tensor,
    target: Tensor,
    *,
    reduction: str = "mean",
    **options: Any,
) -> Tensor:
    """`kl_div`, `mse_loss` and the other losses that are a sum over elements."""
    is_legacy = options.get("size_average") is not None or options.get("reduce") is not None
    known = ("none", "sum", "mean", *(("batchmean",) if func is functional.kl_div else ()))
    if is_legacy or input.shape != target.shape or reduction not in known:
        raise CannotTile
    if any(isinstance(value, Tensor) for value in options.values()):
        raise CannotTile
    losses: Tensor = elementwise(tiler, func, input, target, reduction="none", **options)
    if reduction == "none":
        return losses
    total = reduce(tiler, torch.sum, losses, dtype=wide_dtype(losses.dtype))
    count = {"sum": 1, "mean": losses.numel(), "batchmean": len(losses)}[reduction]
    return (total / count).to(losses.dtype)
