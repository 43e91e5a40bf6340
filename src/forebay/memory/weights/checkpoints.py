"""Match a model's tensors with those of its checkpoint, and make what a checkpoint leaves out."""

import json
import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from forebay._system.terminal import some, warn
from forebay.errors import DataError, UsageError
from forebay.memory.weights.files import StoredTensor, TensorFile

_INDEX = ".safetensors.index.json"


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        # Copies from macOS bring a "._" file for each.
        indexes, files = (sorted(path.glob(f"[!.]*{end}")) for end in (_INDEX, ".safetensors"))
        if len(indexes) > 1 or not files:
            held = some([index.name for index in indexes]) if files else "no .safetensors file"
            raise UsageError(
                f"{path} has {held}.\nGive checkpoint= one such file, or the index of its shards."
            )
        return _files(indexes[0]) if indexes else files
    if not path.name.endswith(_INDEX):
        return [path]
    try:
        names = set(json.loads(path.read_bytes())["weight_map"].values())
        return [path.parent / Path(name).name for name in sorted(names)]
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(f"{path} is no index of shards: {error!r}.") from None


def read_checkpoint(path: Path) -> dict[str, StoredTensor]:
    found: dict[str, StoredTensor] = {}
    for file in _files(path):
        for name, tensor in TensorFile(file).tensors().items():
            if (other := found.setdefault(name, tensor)) is not tensor:
                raise UsageError(
                    f"Both {other.file.path} and {file.name} have {name}.\nGive one of them."
                )
    return found


def _renamings(model: nn.Module) -> list[Any]:
    """Since its fifth version, transformers has other names in some models than in their files."""
    if "transformers" not in sys.modules or not hasattr(model, "base_model_prefix"):
        return []
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming
    except ImportError:
        return []
    return [own for own in get_model_conversion_mapping(model) if isinstance(own, WeightRenaming)]


def _renamed(
    stored: dict[str, StoredTensor], names: Collection[str], model: nn.Module
) -> dict[str, StoredTensor]:
    """transformers saves a model with its head, or just the base, and loads either into either."""
    if all(name in names for name in stored):
        return stored
    prefix, renamed = f"{getattr(model, 'base_model_prefix', '')}.", {}
    renamings = _renamings(model)
    for old, tensor in stored.items():
        new = old
        for renaming in renamings:
            new = renaming.rename_source_key(new)[0]
        choices = new, prefix + new, new.removeprefix(prefix)
        renamed[next((name for name in choices if name in names), old)] = tensor
    return renamed


def match(model: nn.Module, path: Path) -> dict[Tensor, StoredTensor]:
    """For the model's parameters and buffers. Tied ones need only one of their names."""
    state = model.state_dict(keep_vars=True)
    own = {name: tensor for name, tensor in state.items() if isinstance(tensor, Tensor)}
    stored = _renamed(read_checkpoint(path), own, model)
    found: dict[Tensor, StoredTensor] = {}
    for name in (name for name in own if name in stored):
        if stored[name].shape != own[name].shape:
            raise UsageError(
                f"{name} has the shape {list(own[name].shape)} in the model, and "
                f"{list(stored[name].shape)} in {path}.\nBuild the model as it was saved."
            )
        found.setdefault(own[name], stored[name])
    stale = [
        pattern
        for module in model.modules()
        for pattern in getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
    ]
    known = {*own, *(name for name, _ in model.named_buffers())}
    unused = [n for n in stored if n not in known and not any(re.search(p, n) for p in stale)]
    missing = [name for name, tensor in own.items() if tensor not in found]
    others = f" It has {some(unused)}, which the model lacks." if unused else ""
    if empty := [name for name in missing if own[name].is_meta or not found]:
        raise UsageError(
            f"{path} lacks {some(empty)}.{others}\nBuild the model as it was saved. A new layer "
            'needs values of its own, so make it outside the "meta" device.'
        )
    if missing:
        warn(f"{path} lacks {some(missing)}, so those keep the values that they have.{others}")
    elif unused:
        warn(f"{path} is not used whole.{others}")
    return found


def make_buffers(model: nn.Module, stored: Collection[Tensor]) -> None:
    """Give values to the meta buffers that are computed and never saved, such as rotary angles.

    transformers' models know how. A buffer that does not come out the same from two different
    fillings was not set.
    """
    for path, module in model.named_modules():
        empty = {
            n: b for n, b in module.named_buffers(recurse=False) if b.is_meta and b not in stored
        }
        if not empty:
            continue
        parts = path.split(".") if path else []
        owners = (model.get_submodule(".".join(parts[:n])) for n in range(len(parts), -1, -1))
        owner = next((each for each in owners if hasattr(each, "_init_weights")), None)
        made: list[list[Tensor]] = []
        if owner is not None and all(weight.is_meta for weight in module.parameters(False)):
            for filling in (0, 1):
                for name, buffer in empty.items():
                    setattr(module, name, torch.full_like(buffer, filling, device="cpu"))
                with torch.no_grad():
                    owner._init_weights(module)  # type: ignore[operator]
                made.append([getattr(module, name) for name in empty])
        if not made or not all(map(torch.equal, *made)):
            for name, buffer in empty.items():
                setattr(module, name, buffer)
            names = some([f"{path}.{name}".lstrip(".") for name in empty])
            raise UsageError(
                f'{names} is on the "meta" device, and in no checkpoint.\nGive it its values '
                "first. accelerate's init_empty_weights() builds a model with real buffers."
            )
