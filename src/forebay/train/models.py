"""From the name in `--model` to a network."""

import importlib
import inspect
import os
import sys

from torch import nn

from forebay.errors import UsageError
from forebay.train import networks

_BUILT_IN = {
    "cnn": networks.cnn,
    "alexnet": networks.alexnet,
    "resnet18": networks.resnet18,
    "resnet50": networks.resnet50,
}


def build_model(name: str, classes: int, channels: int) -> nn.Module:
    """A built-in network, or what `package.module:factory` returns.

    A factory gets `num_classes=` if it has that parameter or takes any keyword, or else the number
    of classes as its one required argument. It gets `in_channels=` if it has that parameter.
    """
    if name.lower() in _BUILT_IN:
        return _BUILT_IN[name.lower()](classes, channels)
    module, _, attribute = name.partition(":")
    if not (module and attribute) or module.startswith("."):
        raise UsageError(
            f"There is no model {name!r}. Use {', '.join(_BUILT_IN)}, or package.module:factory."
        )
    if os.getcwd() not in sys.path:  # As under `python -m`, so that a module beside the data works.
        sys.path.append(os.getcwd())
    try:
        factory = getattr(importlib.import_module(module), attribute)
        parameters = inspect.signature(factory).parameters
    except (ImportError, AttributeError, TypeError) as error:
        raise UsageError(f"Could not load the model {name!r}: {error}.") from None
    keywords = {"in_channels": channels} if "in_channels" in parameters else {}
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
