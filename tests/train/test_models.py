import pytest
import torch

from forebay.errors import UsageError
from forebay.train.tasks import models


def build_model(name, classes, inputs):
    card = {"task": "images", "model": name, "classes": range(classes), "inputs": inputs}
    return models.build_model(card)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("alexnet", 61_100_840), ("resnet18", 11_689_512), ("resnet50", 25_557_032)],
)
def test_the_standard_networks_have_their_published_sizes(name, parameters):
    with torch.device("meta"):
        model = build_model(name, 1000, 3)
        assert model(torch.empty(2, 3, 224, 224)).shape == (2, 1000)
    assert sum(weights.numel() for weights in model.parameters()) == parameters


@pytest.mark.parametrize(
    "factory",
    [
        "def make(n): return L(3, n)",
        "def make(*, in_channels=1, num_classes=9): return L(in_channels, num_classes)",
    ],
)
def test_a_factory_is_given_the_number_of_classes(factory, tmp_path, monkeypatch):
    module = f"model_{len(factory)}"
    (tmp_path / f"{module}.py").write_text(f"from torch.nn import Linear as L\n{factory}")
    monkeypatch.chdir(tmp_path)
    assert build_model(f"{module}:make", 5, 3).weight.shape == (5, 3)


@pytest.mark.parametrize("name", ["vgg", "no_such_module:make", "math:nothing", "os:getcwd"])
def test_a_wrong_name_is_refused(name):
    with pytest.raises(UsageError, match=name):
        build_model(name, 5, 3)
