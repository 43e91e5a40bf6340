import math
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from forebay._system.arrays import Array
from forebay._system.terminal import count
from forebay.train.average_precision import AveragePrecision
from forebay.train.batches import Batch
from forebay.train.loss_sums import LossSums
from forebay.train.reduction import BatchLoss

_EXACT_SCORES = 1 << 16
_TOP = 5
_SHOWN = ["loss", "accuracy", "top5", "baseline", "auc", "map", "f1", "macro_f1", "rmse"]
_SHOWN += ["baseline_rmse"]
THRESHOLD = 0.5
"""The probability above which one of several labels counts as present."""


class MetricSums:
    """Accumulates the sums from which every metric follows, whatever the batch sizes.

    `kind` is "classes", "soft classes", "logit" (one score for two classes), "labels" or "chances"
    (a logit or a probability for each label), "numbers", or "" for the loss alone. With
    `has_columns`, each target has its own sums.
    """

    def __init__(self, has_columns: bool = False) -> None:
        self._has_columns = has_columns
        self.sums: dict[str, Any] = Counter()
        self.loss = LossSums()
        self._labels: Counter[int] = Counter()
        # Columns of a score, and how many negatives and positives have it.
        self._ranked: list[Array] = []
        self._pending = 0
        self._precision = AveragePrecision()

    def add(self, kind: str, scores: Tensor, batch: Batch, loss: BatchLoss) -> None:
        y = batch.y
        self.sums["samples"] += batch.samples
        self.loss.add(loss, batch.samples)
        if kind == "chances":
            kind, scores = "labels", scores.double().logit()
        if kind == "soft classes":
            y = y.argmax(1)
        if kind in ("numbers", "labels"):
            shape = (len(y), -1) if self._has_columns else (-1, 1)
            outputs, truth = (side.cpu().double().reshape(shape) for side in (scores, y))
            if kind == "labels":
                logits, present = (side.reshape(len(y), -1).numpy() for side in (outputs, truth))
                self._precision.add(logits, present > THRESHOLD)
                outputs = outputs.sigmoid()
                self._add_labels(outputs.numpy(), truth.numpy())
            self._add_numbers(outputs.numpy(), truth.numpy())
        elif kind:
            if kind == "logit":
                scores = torch.stack([torch.zeros_like(flat := scores.reshape(-1)), flat], 1)
            y = y.reshape(-1).long()
            counted = y >= 0 if loss.ignored is None else (y >= 0) & (y != loss.ignored)
            self._add_classes(scores[counted].float(), y[counted])

    def _add_numbers(self, outputs: Array, truth: Array) -> None:
        self.sums["values"] += len(truth)
        self.sums["errors"] += np.square(outputs - truth).sum(0)
        self.sums["y"] += truth.sum(0)
        self.sums["y_squared"] += np.square(truth).sum(0)

    def _add_labels(self, chances: Array, truth: Array) -> None:
        predicted, present = chances > THRESHOLD, truth > THRESHOLD
        self.sums["hits"] += (predicted & present).sum(0)
        self.sums["predicted_and_present"] += predicted.sum(0) + present.sum(0)
        self.sums["soft"] += int(((truth > 0) & (truth < 1)).sum())

    def _add_classes(self, scores: Tensor, y: Tensor) -> None:
        self.sums["accuracy"] += int((scores.argmax(1) == y).sum())
        if scores.shape[1] > _TOP:
            self.sums["top5"] += int((scores.topk(_TOP).indices == y[:, None]).sum())
        labels, counts = y.unique(return_counts=True)
        self._labels.update(dict(zip(labels.tolist(), counts.tolist(), strict=True)))
        if scores.shape[1] == 2:
            columns = scores[:, 1] - scores[:, 0], y == 0, y == 1
            self._ranked.append(np.stack([column.cpu().numpy() for column in columns], dtype=float))
            self._pending += len(y)
            if self._pending > _EXACT_SCORES:
                self._merge_scores(coarse=True)

    def _merge_scores(self, *, coarse: bool) -> Array:
        """Past `_EXACT_SCORES`, scores keep eleven bits, so that memory does not grow with them."""
        scores, negatives, positives = np.concatenate(self._ranked, axis=1)
        if coarse:
            fraction, exponent = np.frexp(scores)
            scores = np.ldexp(np.round(fraction * 2048) / 2048, exponent)
        distinct, ranks = np.unique(scores, return_inverse=True)
        merged = np.stack([distinct, np.bincount(ranks, negatives), np.bincount(ranks, positives)])
        self._ranked, self._pending = [merged], 0
        return merged

    def agrees_with(self, other: "MetricSums") -> bool:
        """Whether both seem to be of the same samples."""
        counts = (self.sums["samples"], self._labels) == (other.sums["samples"], other._labels)
        return counts and math.isclose(self.loss.by_samples, other.loss.by_samples, rel_tol=1e-5)

    def join(self, other: "MetricSums") -> None:
        for name, value in other.sums.items():
            self.sums[name] += value
        self.loss.join(other.loss)
        self._labels += other._labels
        self._ranked += other._ranked
        self._precision.join(other._precision)

    def metrics(self) -> dict[str, float]:
        sums = self.sums
        metrics = {"loss": self.loss.value(sums["samples"])}
        if np.any(either := sums.get("predicted_and_present", 0)):
            metrics["f1"] = float(2 * sums["hits"].sum() / either.sum())
            if self._has_columns:
                metrics["macro_f1"] = float(
                    np.mean(2 * sums["hits"][either > 0] / either[either > 0])
                )
        if (precision := self._precision.mean()) is not None:
            metrics["map"] = precision
        # Labels that are all 0 or 1 have no use for an error in their own units.
        if (values := sums.get("values")) and sums.get("soft", 1):
            variance = np.mean(sums["y_squared"] / values - (sums["y"] / values) ** 2)
            metrics["rmse"] = math.sqrt(sums["errors"].mean() / values)
            metrics["baseline_rmse"] = math.sqrt(max(variance, 0))
        if labelled := self._labels.total():
            metrics |= {
                name: sums[name] / labelled for name in ("accuracy", "top5") if name in sums
            }
            metrics["baseline"] = max(self._labels.values()) / labelled
        if self._ranked and len(self._labels) == 2:
            _, negatives, positives = self._merge_scores(coarse=False)
            below = np.cumsum(negatives) - negatives / 2
            metrics["auc"] = float((below * positives).sum() / (negatives.sum() * positives.sum()))
        return metrics


def score(metrics: dict[str, float]) -> float:
    """Return the number that ranks evaluations. Higher is better."""
    return metrics.get("accuracy", -metrics["loss"])


def no_better_than_guessing(metrics: dict[str, float]) -> str | None:
    if metrics.get("accuracy", 1) <= metrics.get("baseline", 0) < 1:
        return (
            f"The model does no better than the majority class: its accuracy is "
            f"{metrics['accuracy']:.4f}, and that class has {metrics['baseline']:.4f} of the "
            "samples."
        )
    if metrics.get("rmse", -1) >= metrics.get("baseline_rmse", 0) > 0:
        return (
            f"The model does no better than the mean, whose RMSE is {metrics['baseline_rmse']:.4g}."
        )
    return None


def summary(metrics: dict[str, float]) -> str:
    shown = "  ".join(f"{name} {metrics[name]:.4g}" for name in _SHOWN if name in metrics)
    batches = count(int(metrics["batches"]), "batch", "batches")
    return (
        f"{shown}  ({metrics['samples']:,} samples, {batches}, {metrics['seconds']:.2f} s, "
        f"{metrics['samples_per_s']:,.0f} samples/s)"
    )
