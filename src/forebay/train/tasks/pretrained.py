"""Models of timm and torchvision, the preprocessing that they bring, and weights from a file."""

import difflib
import hashlib
import importlib
import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from forebay._system.terminal import some
from forebay.errors import DataError, UsageError
from forebay.memory.weights.files import TensorFile
from forebay.memory.weights.matching import check_match

_WRAPPERS = ("state_dict", "model", "model_state_dict")
_PREFIXES = ("module.", "_orig_mod.")
# torchvision's published files of DenseNet and ViT have names from its earlier versions.
_RENAMED = (
    (r"(denselayer\d+\.(?:norm|conv))\.([12]\.)", r"\1\2"),
    (r"\.mlp\.linear_1\.", ".mlp.0."),
    (r"\.mlp\.linear_2\.", ".mlp.3."),
)
# timm takes a longer name for an address, and fetches a configuration from it.
_NAMES = {"timm": r"\w+(\.[\w-]+)?", "torchvision": r"\w+"}
_SCALE_THEIR_INPUT = ("googlenet", "inception_v3")


def library_of(name: str) -> str | None:
    library, colon, _ = name.partition(":")
    return library if colon and library in _NAMES else None


def _library(name: str) -> tuple[Any, str]:
    """The module that has the model, and its name there."""
    library, _, variant = name.partition(":")
    try:
        module = importlib.import_module(library)
    except ImportError:
        raise UsageError(f"The model {name} needs {library}: pip install {library}") from None
    module = module if library == "timm" else module.models
    known = module.list_models() if library == "timm" else module.list_models(module)
    if variant.partition(".")[0] not in known or not re.fullmatch(_NAMES[library], variant):
        near = difflib.get_close_matches(variant, known)
        hint = f" Did you mean {some(near)}?" if near else ""
        raise UsageError(f"{library} has no model {variant!r}.{hint}")
    return module, variant


def _timm_settings(timm: Any, variant: str) -> Any:
    try:
        return timm.models.get_pretrained_cfg(variant)
    except RuntimeError as error:
        raise UsageError(f"timm:{variant}: {error}") from None


def preprocessing(name: str) -> dict[str, Any]:
    """Return the `Preset` fields that the model's published weights were trained with."""
    module, variant = _library(name)
    if library_of(name) == "timm":
        config = _timm_settings(module, variant)
        size, share = config.input_size[-1], config.crop_pct
    else:
        config = module.get_model_weights(variant).DEFAULT.transforms()
        size, share = config.crop_size[0], config.crop_size[0] / config.resize_size[0]
    kind = "bicubic" if "bicubic" in str(config.interpolation).lower() else "bilinear"
    colours = {"mean": list(config.mean), "std": list(config.std)}
    return {"image_size": size, "crop_share": share, "interpolation": kind, **colours}


def build(card: Mapping[str, Any], outputs: int, *, download: bool) -> nn.Module:
    module, variant = _library(name := card["model"])
    size, options = card["preprocessing"]["image_size"], {"num_classes": outputs}
    try:
        if library_of(name) == "timm":
            if _timm_settings(module, variant).fixed_input_size:
                options["img_size"] = size
            options |= {"pretrained": download, "in_chans": card["inputs"]}
            return module.create_model(variant, **options)  # type: ignore[no-any-return]
        if card["inputs"] != 3:
            raise UsageError(f"{name} takes only RGB images. timm's models take any channels.")
        options |= {"image_size": size} if variant.startswith("vit_") else {}
        if variant in _SCALE_THEIR_INPUT:
            options |= {"transform_input": bool(card.get("pretrained")), "init_weights": True}
        model: nn.Module = module.get_model(variant, **options)
        if download:
            weights = module.get_model_weights(variant).DEFAULT.get_state_dict(weights_only=True)
            take_weights(model, weights, f"The weights of {name}")
        return model
    except (OSError, RuntimeError) as error:
        if not download:
            raise
        raise DataError(
            f"Could not fetch the weights of {name}: {str(error).partition(chr(10))[0]}\n"
            "Download them elsewhere, and give the file as --weights in place of --pretrained."
        ) from None


def read_weights(path: Path) -> dict[str, Tensor]:
    """Read a safetensors file, or one from `torch.save` without running any code in it."""
    if not path.is_file():
        raise DataError(f"There is no file {path}. Give --weights a file of a state_dict.")
    if path.suffix.lower() == ".safetensors":
        return {name: stored.load() for name, stored in TensorFile(path).tensors().items()}
    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, LookupError):
        state = None
    for key in _WRAPPERS:
        state = state[key] if isinstance(state, Mapping) and key in state else state
    if not isinstance(state, Mapping):
        raise DataError(
            f"{path} is not a state_dict of plain tensors.\n"
            "Save model.state_dict() with torch.save, or as a .safetensors file."
        )
    return {str(name): value for name, value in state.items() if isinstance(value, Tensor)}


def take_weights(model: nn.Module, weights: Mapping[str, Tensor], source: str) -> list[str]:
    """Load weights that match the model. Returns the names of a new head's weights."""
    state = model.state_dict()
    for prefix in _PREFIXES:
        weights = {n if n in state else n.removeprefix(prefix): w for n, w in weights.items()}
    for old, new in _RENAMED:
        weights = {n if n in state else re.sub(old, new, n): w for n, w in weights.items()}
    fresh = check_match(model, {name: weight.shape for name, weight in weights.items()}, source)
    fitting = {n: w for n, w in weights.items() if n in state and w.shape == state[n].shape}
    # A whole state_dict keeps the versions of the modules, which some of them insist on.
    for name in state.keys() - fitting.keys():
        del state[name]
    state.update(fitting)
    model.load_state_dict(state, strict=False)
    return fresh


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
    except OSError as error:
        raise DataError(f"Could not read {path}: {error.strerror}.") from None
