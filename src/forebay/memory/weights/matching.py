"""Whether a file's tensors are those of a model. Only the classifier head may differ.

A tensor belongs to the head by any of these rules:

1. It is in a module with one of the usual names, such as `fc`, and not in a numbered block.
2. The model is from transformers, and the tensor is outside the base model or in its pooler.
3. It is in the model's last layer, unless that layer is one more of a series of like layers.
"""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from torch import Tensor, nn

from forebay._system.terminal import some
from forebay.errors import UsageError

_HEAD = re.compile(
    r"(?i)fc|logits|score|cls|last_linear|(aux_?)?(classifier|logits)|aux\d"
    r"|(lm_|cls_|class_|classification_)?heads?(_dist)?"
)


def check_match(
    model: nn.Module, shapes: Mapping[str, Sequence[int]], path: Path | str
) -> list[str]:
    """Return the names of the head's tensors that the file cannot fill, which keep their values.

    `shapes` are those of the file's tensors, under the model's names. Tied tensors need only one
    of their names. Any difference outside the head raises.
    """
    state = model.state_dict(keep_vars=True)
    tensors = {name: tensor for name, tensor in state.items() if isinstance(tensor, Tensor)}
    stored = {name: tuple(shape) for name, shape in shapes.items()}
    loaded = {tensor for name, tensor in tensors.items() if stored.get(name) == tensor.shape}
    # Files from before torch 0.4 lack this counter, and load_state_dict accepts them too.
    fresh = [
        name
        for name, tensor in tensors.items()
        if tensor not in loaded and not name.endswith("num_batches_tracked")
    ]
    last_layer = _last_layer(model)
    wrong = [
        name
        for name in fresh
        if not loaded
        or not (_is_head(model, name, tensors) or name.rpartition(".")[0] == last_layer)
    ]
    if resized := next((name for name in wrong if name in stored), None):
        raise UsageError(
            f"{resized} has the shape {list(tensors[resized].shape)} in the model, and "
            f"{list(stored[resized])} in {path}.\nBuild the model as it was saved."
        )
    known = {*state, *(name for name, _ in model.named_buffers())}
    unused = [name for name in stored if name not in known and not _is_head(model, name, stored)]
    if wrong or unused:
        lacks = [f"{path} lacks {some(wrong)}."] if wrong else []
        has = [f"{path} has {some(unused)}, which the model lacks."] if unused else []
        raise UsageError(
            f"{' '.join(lacks + has)}\nBuild the model as it was saved. Only its classifier head "
            "may differ from the file's, so add or remove other layers after loading."
        )
    return fresh


def _is_head(model: nn.Module, name: str, names: Iterable[str]) -> bool:
    """Apply rules 1 and 2 to one of `names`, which are the model's or the file's."""
    modules = list(itertools.takewhile(lambda part: not part.isdigit(), name.split(".")[:-1]))
    if any(map(_HEAD.fullmatch, modules)):
        return True
    if not (base := getattr(model, "base_model_prefix", "")):
        return False
    has_base = any(other.startswith(f"{base}.") for other in names)
    return "pooler" in modules or (has_base and not name.startswith(f"{base}."))


def _last_layer(model: nn.Module) -> str | None:
    """Return the name of the layer that rule 3 takes for the head."""
    layers = {
        name: (re.sub(r"\d+", "", name), [weight.shape for weight in weights])
        for name, module in model.named_modules()
        if (weights := list(module.parameters(recurse=False)))
    }
    name, kind = layers.popitem() if layers else ("", None)
    is_classifier = isinstance(model.get_submodule(name), nn.Linear | nn.modules.conv._ConvNd)
    return name if is_classifier and kind not in layers.values() else None
