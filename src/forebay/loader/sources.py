"""What a loader takes as its data."""

import os
from typing import Any

from forebay.data.dataset import open
from forebay.errors import UsageError


def map_style(data: Any) -> Any:
    if isinstance(data, str | os.PathLike):
        return open(data)
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise UsageError(
            f"Loader needs a path, or a data set with len() and indexing, "
            f"not a {type(data).__name__}."
        )
    if isinstance(data, tuple) and data and all(hasattr(item, "shape") for item in data):
        raise UsageError(
            "A tuple of arrays is not a data set. Pack it with fb.pack((x, y), dest), or wrap it "
            "in torch's TensorDataset."
        )
    if not len(data):
        raise UsageError("The data set is empty.")
    return data
