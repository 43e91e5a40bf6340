"""What `output=` and `device=` do to a finished batch."""

import contextlib
from collections.abc import Callable
from typing import Any

from forebay._system.options import choice
from forebay.errors import UsageError
from forebay.loader.collate import each_array


def converter(output: str, device: Any) -> Callable[[Any], Any]:
    if choice("output", output, ["torch", "numpy"]) == "numpy":
        if device is not None and str(device) != "cpu":
            raise UsageError('device= needs output="torch": numpy arrays stay in RAM.')
        return lambda batch: each_array(batch, lambda array: array)
    import torch

    from forebay.memory.streams import find_device

    target = None if device is None else find_device(device)

    def convert(batch: Any) -> Any:
        if target is None and type(batch) is tuple:
            with contextlib.suppress(TypeError):  # Most batches are just arrays of numbers.
                return tuple(map(torch.from_numpy, batch))
        return each_array(batch, lambda array: torch.as_tensor(array, device=target))

    return convert
