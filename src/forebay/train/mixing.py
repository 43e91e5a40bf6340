"""Detects the calls to torch that make one sample's values depend on other samples.

A loss function can be tried on pieces of the batch, so a suspicion is enough for it. A model's own
loss cannot be tried, and is refused only where the shapes leave no doubt.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

_BETWEEN_SAMPLES = frozenset(("matmul", "mm", "cdist", "einsum", "linear", "outer", "tensordot"))
_OVER_THE_BATCH = frozenset(("unique", "bincount", "histc", "pdist", "cov", "corrcoef"))
_ALWAYS_SUSPECT = _OVER_THE_BATCH | frozenset((
    "topk", "sort", "argsort", "kthvalue", "roll", "flip", "median", "quantile", "batch_norm",
    "diag", "diagonal", "index_add", "scatter_add", "cumsum", "cumprod", "logcumsumexp", "diff",
))  # fmt: skip
_AXIS_POSITIONS = dict.fromkeys((
    "softmax", "log_softmax", "logsumexp", "max", "min", "amax", "amin", "aminmax", "argmax",
    "argmin", "std", "var", "std_mean", "var_mean", "prod", "sort", "argsort", "median", "cumsum",
    "cumprod", "logcumsumexp", "cummax", "cummin",
), 1) | dict.fromkeys((
    "norm", "linalg_norm", "linalg_vector_norm", "normalize", "topk", "kthvalue", "quantile",
    "diff",
), 2)  # fmt: skip
"""The calls that work along an axis, each with the position of that axis among its arguments."""
_LAST_BY_DEFAULT = ("topk", "kthvalue", "sort", "argsort", "diff")


def _is_along_first_axis(name: str, source: Tensor, args: Any, options: dict[str, Any]) -> bool:
    if (position := _AXIS_POSITIONS.get(name)) is None:
        return False
    axes = args[position] if len(args) > position else -1 if name in _LAST_BY_DEFAULT else None
    axes = options.get("dim", options.get("axis", axes))
    return any(
        type(axis) is int and axis in (0, -source.ndim)
        for axis in (axes if isinstance(axes, list | tuple) else [axes])
    )


def may_mix(name: str, inputs: Sequence[Tensor], args: Any, options: dict[str, Any]) -> bool:
    """`inputs` are the call's tensors that have values for each sample."""
    return (
        name in _ALWAYS_SUSPECT
        or (name in _BETWEEN_SAMPLES and len(inputs) > 1)
        or _is_along_first_axis(name, inputs[0], args, options)
    )


def surely_mixes(
    name: str, inputs: Sequence[Tensor], args: Any, options: dict[str, Any], result: Any, size: int
) -> bool:
    """Whether the call works along the `size` samples of the batch, or on all pairs of them."""
    source = inputs[0]
    if size < 2 or not source.ndim:
        return False
    if name in _OVER_THE_BATCH or _is_along_first_axis(name, source, args, options):
        return len(source) % size == 0
    if len(inputs) != 2 or not isinstance(result, Tensor) or result.shape[:2] != (size, size):
        return False
    leading = {((1,) * (result.ndim - one.ndim) + one.shape)[:2] for one in inputs}
    return leading == {(size, 1), (1, size)}
