"""One pass over held-out data, with every metric weighted by the real number of samples."""

import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from forebay.train.tensors import split_batch


@torch.no_grad()
def evaluate(
    model: nn.Module,
    loader: Iterable[Any],
    loss: Callable[[Tensor, Tensor], Tensor],
    renumber: Tensor | None,
) -> dict[str, float]:
    model.eval()
    device = next(model.parameters()).device
    started = time.perf_counter()
    samples = batches = correct = 0
    summed = 0.0
    per_class: Tensor | None = None
    for batch in loader:
        x, y = split_batch(batch, device)
        y = y if renumber is None else renumber.to(device)[y].where(y >= 0, y)
        scores = model(x)
        samples, batches = samples + len(y), batches + 1
        summed += loss(scores, y).item() * len(y)
        if scores.ndim == 2 and y.ndim == 1 and not y.is_floating_point():
            correct += int((scores.argmax(1) == y).sum())
            counts = torch.bincount(y[y >= 0], minlength=scores.shape[1])
            per_class = counts if per_class is None else per_class + counts
    seconds = time.perf_counter() - started
    metrics = {
        "samples": samples,
        "batches": batches,
        "seconds": seconds,
        "samples_per_s": samples / seconds,
        "loss": summed / samples,
    }
    if per_class is not None:
        metrics |= {"accuracy": correct / samples, "baseline": int(per_class.max()) / samples}
    return metrics
