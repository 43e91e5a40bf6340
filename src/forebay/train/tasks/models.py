import importlib
import inspect
import os
import sys
from typing import Any

from torch import nn

from forebay.data.tables.schema import FILES, TableSpec, spec_from
from forebay.errors import UsageError
from forebay.train.tasks import networks, pretrained
from forebay.train.tasks.table_network import TableNetwork

TABULAR = "tabular"

_BUILT_IN = {name: getattr(networks, name) for name in ("cnn", "alexnet", "resnet18", "resnet50")}


def table_spec(card: dict[str, Any]) -> TableSpec:
    return spec_from(card["table"], [f"{name} in the run's model.json" for name in FILES])


def is_factory(name: str) -> bool:
    """Whether building this model would import and call code that the name chooses."""
    return not (name.lower() in (*_BUILT_IN, "mlp", TABULAR) or pretrained.library_of(name))


def build_model(card: dict[str, Any], *, download: bool = False) -> nn.Module:
    """The network that a run's `model.json` describes, with new weights or pretrained ones."""
    name, is_table = card["model"], card["task"] == "table"
    outputs = card.get("targets") or len(card["classes"]) or 1
    for_images = name.lower() in _BUILT_IN or pretrained.library_of(name)
    if for_images if is_table else name.lower() in ("mlp", TABULAR):
        raise UsageError(f"The model {name} is not one for {card['task'].rstrip('s')}s.")
    if name == TABULAR:
        network: nn.Module = TableNetwork(table_spec(card), outputs, card["hidden_layers"])
    elif name.lower() == "mlp":
        network = networks.mlp(outputs, card["inputs"], card["hidden_layers"])
    elif pretrained.library_of(name):
        network = pretrained.build(card, outputs, download=download)
    elif name.lower() in _BUILT_IN:
        network = _BUILT_IN[name.lower()](outputs, card["inputs"])
    else:
        network = _from_factory(
            name, outputs, "in_features" if is_table else "in_channels", card["inputs"]
        )
    scale = card.get("target_scale")
    return nn.Sequential(network, networks.Rescale(*scale)) if scale else network


def _from_factory(name: str, classes: int, inputs_name: str, inputs: int) -> nn.Module:
    """What `package.module:factory` returns.

    A factory gets `num_classes=` if it has that parameter or takes any keyword, or else the number
    of classes as its one required argument. It gets `inputs_name` if it has that parameter.
    """
    module, _, attribute = name.partition(":")
    if not (module and attribute) or module.startswith("."):
        raise UsageError(
            f"There is no model {name!r}. Use {', '.join(_BUILT_IN)}, mlp, {TABULAR}, "
            "timm:NAME, torchvision:NAME or package.module:factory."
        )
    if os.getcwd() not in sys.path:  # As under `python -m`, so that a module beside the data works.
        sys.path.append(os.getcwd())
    try:
        factory = getattr(importlib.import_module(module), attribute)
        parameters = inspect.signature(factory).parameters
    except (ImportError, AttributeError, TypeError) as error:
        raise UsageError(f"Could not load the model {name!r}: {error}.") from None
    keywords = {inputs_name: inputs} if inputs_name in parameters else {}
    required = [
        parameter.name
        for parameter in parameters.values()
        if parameter.default is parameter.empty
        and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        and parameter.name not in keywords
    ]
    if len(required) > 1:
        raise UsageError(f"{name} needs {', '.join(required)}; it can be given only the classes.")
    if required:
        keywords[required[0]] = classes
    elif "num_classes" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        keywords["num_classes"] = classes
    model = factory(**keywords)
    if not isinstance(model, nn.Module):
        raise UsageError(f"{name} returned a {type(model).__name__}, not a torch.nn.Module.")
    return model
