"""What a batch of tokens holds: its samples, their places, and the labels that a model predicts."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from forebay.errors import UsageError
from forebay.loader.view import LoaderView
from forebay.train.host_copies import on_host
from forebay.train.signatures import unwrapped
from forebay.train.tensors import IGNORED

Place = tuple[int, slice]
"""A sample's row and columns."""


def has_tokens(batch: Any) -> bool:
    return isinstance(batch, Mapping) and getattr(batch.get("input_ids"), "ndim", 0) == 2


def is_packed(batch: Any, *, is_ours: bool) -> bool:
    """Whether samples share a row, with nothing but `position_ids` to tell them apart.

    In another loader's batch, any further field may be what tells them apart.
    """
    if not has_tokens(batch) or "position_ids" not in batch or "attention_mask" in batch:
        return False
    if not is_ours and batch.keys() - {"input_ids", "labels", "position_ids"}:
        return False
    positions = batch["position_ids"]
    return positions.shape == batch["input_ids"].shape and bool((positions[:, 1:] == 0).any())


def with_one_row(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Make up a row for an empty batch, since transformers' models cannot run on none."""
    fields = dict(batch)
    for name, value in batch.items():
        if hasattr(value, "ndim") and value.shape[:1] == (0,):
            value = torch.as_tensor(value)
            row = value.new_ones((1, 2) if value.ndim == 2 else (1, *value.shape[1:]))
            fields[name] = row.cumsum(1) - 1 if name == "position_ids" else row
    return fields


def copies_tokens(ids: Any, labels: Any) -> bool:
    """Whether each label is the token in its own column, which only the one before can predict."""
    if not (isinstance(ids, Tensor) and isinstance(labels, Tensor)) or ids.shape != labels.shape:
        return False
    ids, labels = on_host(ids), on_host(labels)
    return bool(((labels == ids) | (labels == IGNORED)).all())


def predicted_labels(model: nn.Module, ids: Any, labels: Tensor) -> Tensor:
    """Leave out the first column of labels if the model predicts each token from earlier ones."""
    if labels.ndim != 2 or labels.is_floating_point():
        return labels
    model = unwrapped(model)
    is_causal = getattr(model, "generation_config", None) and not getattr(
        getattr(model, "config", None), "is_encoder_decoder", True
    )
    is_transformers = hasattr(type(model), "from_pretrained")
    shifts = is_causal or (not is_transformers and copies_tokens(ids, labels))
    return labels[:, 1:] if shifts else labels


def samples_in_last(view: LoaderView | None) -> int | None:
    """Count the samples in a token loader's last batch. A split one counts at its first piece."""
    if view is None or not view.rule.token_limit:
        return None
    layout, count = view.last_layout, len(view.last_indices)
    return count if layout is None else max(count - int((layout.firsts > 0).sum()), 0)


def places_in_last(view: LoaderView, batch: Mapping[str, Any]) -> list[Place]:
    """Find the tokens of each sample in the last batch of a token loader."""
    if not view.rule.pack_to:
        mask = torch.as_tensor(batch["attention_mask"])
        ends = mask.shape[1] - mask.flip(1).argmax(1)
        return [(row, slice(end)) for row, end in enumerate(ends.tolist())]
    layout = view.last_layout
    if layout is None or len(layout.rows) != len(view.last_indices):
        raise UsageError(
            "A bad sample was skipped in a packed row, so the predictions cannot be matched with "
            "their samples.\nGive the loader max_tokens= in place of pack_to=."
        )
    parts = (each.tolist() for each in (layout.rows, layout.columns, layout.counts))
    return [(row, slice(at, at + count)) for row, at, count in zip(*parts, strict=True)]


def check_whole_samples(view: LoaderView, data: Any) -> None:
    """Refuse to predict from a loader that has cut samples into pieces."""
    if view.rule.overflow == "split" and data.sizes.max() > view.rule.token_limit:
        raise UsageError(
            'The loader has overflow="split", and a sample that is cut into pieces has no one '
            'prediction.\nGive it a limit that the longest sample fits, or overflow="truncate".'
        )
