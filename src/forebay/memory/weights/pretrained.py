"""What `checkpoint=` asks of transformers, for a model that the caller has built.

transformers' own loading code renames, joins and splits the file's tensors. It is given `Unread`
tensors, so it reads nothing.
"""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from forebay._system.terminal import some
from forebay.errors import DataError, UsageError
from forebay.memory.weights.sources import Cast, Computed, Source
from forebay.memory.weights.unread import Unread, take_unread


def is_pretrained(model: nn.Module) -> bool:
    """Return whether this is one of transformers' models, without importing transformers."""
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(model, library.PreTrainedModel)


def converted(model: Any, stored: Mapping[str, Source], checkpoint: Path) -> Mapping[str, Source]:
    """Return a checkpoint's tensors under the names and shapes that the model has for them.

    Those that do not fit the model have only a name and a shape. Obsolete ones are left out.
    """
    if not is_pretrained(model):
        return stored
    # Some conversions keep a tensor's name. A bare state_dict must not go through those.
    if stored.keys() <= model.state_dict().keys() and not _beside(checkpoint, "config.json"):
        return stored
    from transformers.core_model_loading import convert_and_load_state_dict_in_model
    from transformers.modeling_utils import LoadStateDictConfig

    config = LoadStateDictConfig(weight_mapping=_conversions(model))
    # Loading replaces the model's tensors, which the caller or an optimizer may hold.
    tables = [table for each in model.modules() for table in (each._parameters, each._buffers)]
    originals = [dict(table) for table in tables]
    try:
        with torch.inference_mode(False):
            unread = {name: Unread(source) for name, source in stored.items()}
            report, _ = convert_and_load_state_dict_in_model(model, unread, config)
        sources, state = take_unread(model), model.state_dict(keep_vars=True)
    finally:
        for table, original in zip(tables, originals, strict=True):
            table.update(original)
    if report.conversion_errors:
        raise DataError(
            f"transformers could not make {some(sorted(report.conversion_errors))} from the "
            "checkpoint.\nBuild the model as it was saved, or load it with hf.from_pretrained."
        )
    model._adjust_missing_and_unexpected_keys(report)
    found = {name: _uncast(sources[tensor]) for name, tensor in state.items() if tensor in sources}
    found |= {name: _unfit(name, ()) for name in sorted(report.unexpected_keys)}
    return found | {name: _unfit(name, shape) for name, shape, _ in report.mismatched_keys}


def _conversions(model: Any) -> list[Any]:
    """A model that was loaded with `key_mapping=` saves under those names too."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    usual = get_model_conversion_mapping(model)
    patterns = [rule.source_patterns for rule in usual]
    used = getattr(model, "_weight_conversions", None) or ()
    return [*(rule for rule in used if rule.source_patterns not in patterns), *usual]


def _beside(checkpoint: Path, name: str) -> Path | None:
    file = (checkpoint if checkpoint.is_dir() else checkpoint.parent) / name
    return file if file.is_file() else None


def _uncast(source: Source) -> Source:
    """The file's dtype shows whether it is quantized."""
    return source.base if isinstance(source, Cast) else source


def _unfit(name: str, shape: tuple[int, ...]) -> Source:
    def refuse() -> torch.Tensor:
        raise UsageError(f"The checkpoint's {name} does not fit.\nBuild the model as it was saved.")

    return Computed(refuse, torch.empty(shape, device="meta"))


def never_saved(model: nn.Module) -> set[str]:
    """Return the names of weights that transformers computes, such as sinusoidal positions."""
    return {
        f"{path}.{name}".lstrip(".")
        for path, module in model.named_modules()
        if is_pretrained(module)
        for name in getattr(module, "_keys_to_ignore_on_save", None) or ()
    }


def take_generation_config(model: Any, checkpoint: Path) -> None:
    """Take the generation settings that lie beside the weights, but keep the caller's changes."""
    file = _beside(checkpoint, "generation_config.json")
    if not (file and is_pretrained(model) and model.can_generate()):
        return
    kind = type(current := model.generation_config)
    saved, built = kind.from_pretrained(file.parent), vars(kind.from_model_config(model.config))
    for name, value in vars(current).items():
        if not name.startswith("_") and value != built.get(name):
            setattr(saved, name, value)
    model.generation_config = saved
