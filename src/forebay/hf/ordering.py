"""Gives `Trainer`'s predictions a row for each sample, in the dataset's order.

A loader that groups samples by size has an order of its own, and `pack_to=` puts several in a row.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from forebay._system.arrays import Array
from forebay.errors import UsageError
from forebay.train.tensors import IGNORED
from forebay.train.token_batches import Place


def unpacked(values: Tensor, places: list[Place], shape: tuple[int, ...]) -> Tensor:
    """Give each sample of a packed batch a row, padded as `Trainer` pads its predictions."""
    if values.shape[:2] != shape:
        raise UsageError(
            f"The packed batch has shape {shape}, and a prediction has shape "
            f"{tuple(values.shape)}, which cannot be divided among the samples.\nKeep a value for "
            "each token, or give the loader max_tokens= in place of pack_to=."
        )
    rows = [values[place] for place in places]
    return pad_sequence(rows, batch_first=True, padding_value=IGNORED)


def reordered(values: Any, order: Array) -> Any:
    """Reorder the rows of every array in `values` that has one for each sample."""
    if values is None:
        return None
    if isinstance(values, Mapping):
        return {name: reordered(part, order) for name, part in values.items()}
    if isinstance(values, tuple | list):
        return type(values)(reordered(part, order) for part in values)
    if not (isinstance(values, np.ndarray) and values.shape[:1] == order.shape):
        raise UsageError(
            "The loader groups samples by size, and the predictions are not arrays with a row for "
            "each sample, so they cannot be put in the dataset's order.\nLeave out "
            "eval_do_concat_batches=False, keep only such outputs with "
            "preprocess_logits_for_metrics or ignore_keys, or use a loader with plain batches."
        )
    return values[order]
