"""Match a model's tensors with those of its checkpoint, and make what a checkpoint leaves out."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from forebay._system.terminal import some, tell
from forebay.errors import DataError, UsageError
from forebay.memory.weights.files import StoredTensor, TensorFile
from forebay.memory.weights.matching import check_match
from forebay.memory.weights.pretrained import converted, never_saved
from forebay.memory.weights.sources import Source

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


def match(model: nn.Module, path: Path) -> dict[Tensor, Source]:
    """For the model's parameters and buffers. Tied ones need only one of their names."""
    state = model.state_dict(keep_vars=True)
    tensors = {name: tensor for name, tensor in state.items() if isinstance(tensor, Tensor)}
    stored = converted(model, read_checkpoint(path), path)
    _refuse_quantized(tensors, stored, path)
    shapes = {name: tuple(tensors[name].shape) for name in never_saved(model) if name in tensors}
    fresh = check_match(model, shapes | {name: each.shape for name, each in stored.items()}, path)
    if empty := [name for name in fresh if tensors[name].is_meta]:
        raise UsageError(
            f"{path} has no values for {some(empty)}.\nA new classifier head needs values of its "
            'own, so make it outside the "meta" device. For a model of transformers, '
            "hf.from_pretrained does that."
        )
    if fresh:
        tell(f"The classifier head is new: {some(fresh)} did not come from {path}.")
    usable = {name: stored[name] for name in tensors if name in stored and name not in fresh}
    found: dict[Tensor, Source] = {}
    for name, source in usable.items():
        first = found.setdefault(tensors[name], source)
        if first is not source and not (
            first.shape == source.shape and first.has_same_values(source)
        ):
            found[_untie(model, name, path)] = source
    return found


def _refuse_quantized(tensors: dict[str, Tensor], stored: Mapping[str, Source], path: Path) -> None:
    """Converting quantized numbers without their scales would give weights that are far off."""
    with_extras = {name.rpartition(".")[0] for name in stored if name not in tensors}
    for name, source in stored.items():
        tensor = tensors.get(name)
        if not isinstance(tensor, nn.Parameter) or tensor.dtype == source.dtype:
            continue
        is_scaled = source.dtype.itemsize == 1 and name.rpartition(".")[0] in with_extras
        if tensor.is_floating_point() and (is_scaled or not source.dtype.is_floating_point):
            raise UsageError(
                f"{path} is quantized: it has {name} as {source.dtype}, and the model as "
                f"{tensor.dtype}.\nGive checkpoint= the weights from before quantization."
            )


def _untie(model: nn.Module, name: str, path: Path) -> Tensor:
    """Give one name of a tied weight its own parameter, as transformers does when it loads."""
    module_name, _, attribute = name.rpartition(".")
    module = model.get_submodule(module_name)
    tied = getattr(module, attribute)
    uses = sum(each is module for _, each in model.named_modules(remove_duplicate=False))
    if uses > 1 or not isinstance(tied, nn.Parameter):
        raise UsageError(
            f"The model shares {name} between several places, and {path} has different values for "
            "them.\nBuild the model as it was saved."
        )
    setattr(module, attribute, untied := nn.Parameter(torch.empty_like(tied), tied.requires_grad))
    tell(f"{name} is not tied any more, because {path} has values of its own for it.")
    return untied


def compute_unsaved(model: nn.Module, stored: Collection[Tensor]) -> None:
    """Give values to the meta tensors that are computed and never saved, such as rotary angles.

    transformers' models know how. A tensor that does not come out the same from two different
    fillings was not set.
    """
    for path, module in model.named_modules():
        own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        empty = {name: each for name, each in own if each.is_meta and each not in stored}
        if not empty:
            continue
        parts = path.split(".") if path else []
        owners = (model.get_submodule(".".join(parts[:n])) for n in range(len(parts), -1, -1))
        owner = next((each for each in owners if hasattr(each, "_init_weights")), None)
        made: list[list[Tensor]] = []
        if owner is not None and all(weight.is_meta for weight in module.parameters(False)):
            for filling in (0, 1):
                for name, tensor in empty.items():
                    values = torch.full_like(tensor, filling, device="cpu")
                    if isinstance(tensor, nn.Parameter):
                        values = nn.Parameter(values, tensor.requires_grad)
                    setattr(module, name, values)
                with torch.no_grad():
                    owner._init_weights(module)  # type: ignore[operator]
                made.append([getattr(module, name) for name in empty])
        if not made or not all(map(torch.equal, *made)):
            for name, tensor in empty.items():
                setattr(module, name, tensor)
            names = some([f"{path}.{name}".lstrip(".") for name in empty])
            raise UsageError(
                f'{names} is on the "meta" device, and in no checkpoint.\nGive it its values '
                "first. accelerate's init_empty_weights() builds a model with real buffers."
            )
