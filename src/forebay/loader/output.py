"""What `output=` and `device=` do to a finished batch."""

import contextlib
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from forebay._system.options import choice
from forebay.errors import UsageError
from forebay.loader.collate import each_array

if TYPE_CHECKING:
    import torch


def find_device(device: Any) -> "torch.device":
    """`device` as torch's object, after proving that this machine has it. `None` is the best."""
    import torch

    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda" and os.environ.get("LOCAL_RANK", "").isdigit():
        device = f"cuda:{os.environ['LOCAL_RANK']}"
    try:
        found = torch.device(device)
        return torch.empty(0, device=found).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise UsageError(f'The device {device!r} is not available: {reason}.\nUse "cpu".') from None


def converter(output: str, device: Any) -> Callable[[Any], Any]:
    if choice("output", output, ["torch", "numpy"]) == "numpy":
        if device is not None and str(device) != "cpu":
            raise UsageError('device= needs output="torch": numpy arrays stay in RAM.')
        return lambda batch: each_array(batch, lambda array: array)
    import torch

    target = None if device is None else find_device(device)

    def convert(batch: Any) -> Any:
        if target is None and type(batch) is tuple:
            with contextlib.suppress(TypeError):  # Most batches are just arrays of numbers.
                return tuple(map(torch.from_numpy, batch))
        return each_array(batch, lambda array: torch.as_tensor(array, device=target))

    return convert
