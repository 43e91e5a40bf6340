"""Convert the cells of numeric columns to arrays and targets."""

from typing import Any

import numpy as np

from forebay.data.sources.arrow.columns import Kind, LeafColumn
from forebay.media.images import BadMediaError


def checked_class(column: LeafColumn, number: int) -> int:
    if not 0 <= number < len(column.classes):
        raise BadMediaError(f"has the {column.name} {number}, and no class has that number")
    return number


def as_array(column: LeafColumn, cell: Any, dtype: str) -> Any:
    try:
        if cell is None:
            raise BadMediaError(f"has no {column.name}")
        values = np.asarray(cell, dtype)
        # An empty list of lists does not show its second axis.
        values = values.reshape(values.shape + column.lengths[values.ndim :])
        if column.tensor is None:
            return values
        (shape, order), outer = column.tensor, values.ndim - 1
        axes = *range(outer), *(outer + axis for axis in order)
        return np.ascontiguousarray(values.reshape(values.shape[:-1] + shape).transpose(axes))
    except (TypeError, ValueError):
        raise BadMediaError(f"has lists of unequal lengths, or gaps, in {column.name}") from None


def as_target(columns: list[LeafColumn], cells: tuple[Any, ...]) -> Any:
    first = columns[0]
    if first.kind is Kind.CLASSES:
        y = np.zeros(len(first.classes), np.float32)
        for number in as_array(first, cells[0], "int64").tolist():
            y[checked_class(first, number)] = 1
        return y
    values = [as_array(*pair, "float32") for pair in zip(columns, cells, strict=True)]
    if unknown := [c.name for c, v in zip(columns, values, strict=True) if np.isnan(v).any()]:
        raise BadMediaError(f"has no {unknown[0]}")
    return np.stack(values) if len(values) > 1 else values[0]
