"""What reaches the model, in which mode, and which axis of its scores holds the classes."""

import copy
from collections import UserDict

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import forebay as fb
from forebay.errors import UsageError

pytestmark = pytest.mark.filterwarnings("ignore:.*no better than")

GENERATOR = torch.Generator().manual_seed(0)
TOKENS, NEXT = torch.randint(4, (2, 4, 4), generator=GENERATOR)
IMAGES = torch.randn(4, 4, 4, 4, generator=GENERATOR)
MASKS = torch.randint(4, (4, 4, 4), generator=GENERATOR)
X, LABELS = IMAGES[0, 0], NEXT[0]


@pytest.fixture(autouse=True)
def no_page(monkeypatch):
    monkeypatch.setattr("forebay.Report.save", lambda *_: None)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def language_model(*after):
    return nn.Sequential(nn.Embedding(4, 4), *after)


def fixed_length():
    return Apply(lambda x: x + torch.eye(4))


@pytest.mark.parametrize(
    ("model", "x", "y", "axis"),
    [
        (language_model(), TOKENS, NEXT, -1),
        (language_model(Apply(lambda x: x.mT)), TOKENS, NEXT, 1),
        (language_model(fixed_length(), nn.Linear(4, 4)), TOKENS, NEXT, -1),
        (language_model(fixed_length(), nn.Linear(4, 4), Apply(lambda x: x.mT)), TOKENS, NEXT, 1),
        (language_model(), TOKENS, IMAGES[0].softmax(-1), -1),
        (language_model(), TOKENS, torch.eye(4).expand(4, 4, 4), -1),
        (nn.Conv2d(4, 4, 1), IMAGES, MASKS, 1),
        (nn.Linear(4, 4), IMAGES, MASKS, -1),
        (nn.Linear(4, 5), IMAGES, MASKS, -1),
    ],
)
def test_the_classes_axis_is_found_when_all_sizes_are_equal(model, x, y, axis, tmp_path):
    def loss(model):
        return F.cross_entropy(
            model(x).movedim(axis, 1), y.movedim(axis, 1) if y.is_floating_point() else y
        )

    loss(start := copy.deepcopy(model)).backward()
    optimizer = torch.optim.SGD(model.parameters(), 1)
    result = fb.fit(model, [(x, y)], [(x, y)], output=tmp_path, epochs=1, optimizer=optimizer)
    for found, before in zip(model.parameters(), start.parameters(), strict=True):
        torch.testing.assert_close(found, before - before.grad)
    assert result.metrics["loss"] == pytest.approx(loss(model).item(), 1e-5)
    assert fb.evaluate(tmp_path, [(x, y)], model=model)["loss"] == result.metrics["loss"]
    labels = [each["label"] for each in fb.predict(tmp_path, [(x, y)], model=model)]
    assert labels == model(x).argmax(axis).tolist()


def test_an_axis_that_nothing_tells_is_refused(tmp_path):
    model = nn.Sequential(nn.Linear(4, 16), nn.Unflatten(1, (4, 4)))
    with pytest.raises(UsageError, match="Pass loss="):
        fb.fit(model, [(X, NEXT)], output=tmp_path)


def test_floats_that_are_no_probabilities_are_not_given_cross_entropy(tmp_path):
    with pytest.raises(UsageError, match="MSELoss"):
        fb.fit(nn.Linear(4, 4), [(X, X)], output=tmp_path)


class Named(nn.Linear):
    def forward(self, features, attention_mask=None):
        self.mask = attention_mask
        return super().forward(features)


class Open(nn.Linear):
    def forward(self, x, **others):
        self.others = set(others)
        return super().forward(x)


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


class NamingWrapper(Wrapper):
    def forward(self, features, **kwargs):
        return self.inner(features, **kwargs)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        Wrapper,
        lambda model: Wrapper(Wrapper(model)),
        NamingWrapper,
        lambda model: torch.compile(model, backend="eager"),
    ],
)
def test_fields_reach_the_model_through_wrappers(wrap, tmp_path):
    model, mask = Named(4, 4), torch.ones(4, 4, dtype=torch.uint8)
    batch = UserDict(features=X, attention_mask=mask, label=LABELS, name=list("abcd"))
    fb.fit(wrap(model), [batch], output=tmp_path, epochs=1)
    assert torch.equal(model.mask, mask)


@pytest.mark.parametrize("name", ["x", "image"])
def test_a_forward_that_takes_any_name_gets_every_field(name, tmp_path):
    model = Open(4, 4)
    fb.fit(model, [{name: X, "group": LABELS, "y": LABELS}], output=tmp_path, epochs=1)
    assert model.others == {"group", "y"}


def test_a_wrapper_of_a_model_with_one_input_gets_that_input(tmp_path):
    batches = [{"image": X, "index": LABELS, "label": LABELS}]
    model = Wrapper(nn.Linear(4, 4))
    found = fb.fit(model, batches, batches, output=tmp_path, epochs=1).metrics["loss"]
    assert found == pytest.approx(F.cross_entropy(model(X), LABELS).item())


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"features": X, "mask": X, "labels": LABELS}, "Rename the field to 'attention_mask'"),
        ({"features": X, "sample_weight": X[0], "labels": LABELS}, "take sample_weight="),
        ((X, NEXT, LABELS), "has 3 parts"),
        ((X, LABELS, X[0]), "has 3 parts"),
    ],
)
def test_a_field_that_matters_and_cannot_arrive_is_refused(batch, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        fb.fit(Named(4, 4), [batch], output=tmp_path)


def test_parts_with_weights_to_train_are_in_training_mode_and_frozen_ones_are_not(tmp_path):
    frozen_norm = nn.BatchNorm1d(4).requires_grad_(False)
    backbone = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.BatchNorm1d(4), frozen_norm).eval()
    fixed = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).requires_grad_(False).eval()
    model, modes = nn.Sequential(fixed, backbone, nn.Linear(4, 4)), []
    model.register_forward_hook(
        lambda *_: modes.append([each.training for each in (*fixed, *backbone)])
    )
    fb.fit(model, [(X, LABELS)], output=tmp_path, epochs=2)
    assert modes == [[False, False, True, True, True, False]] * 2
    assert not any(each.training for each in backbone.modules())


class Difference(nn.Linear):
    def forward(self, first, second):
        return super().forward(first - second)


class MayBeMasked(nn.Linear):
    def forward(self, values, mask=None):
        return super().forward(values if mask is None else values * mask)


def test_a_pair_of_inputs_fills_the_two_arguments_that_forward_requires(tmp_path):
    model, (first, second), y = Difference(3, 2), torch.randn(2, 4, 3), torch.arange(4) % 2
    batches = [((first, second), y)]
    loss = fb.fit(model, batches, batches, output=tmp_path, epochs=1).metrics["loss"]
    expected = nn.functional.cross_entropy(model(first, second), y)
    assert loss == pytest.approx(expected.item(), 1e-5)


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_tensor_that_may_be_an_optional_input_is_not_dropped_or_taken_for_a_view(
    is_nested, tmp_path
):
    x, y = torch.ones(4, 3), torch.arange(4) % 2
    batch = ((x, x), y) if is_nested else (x, y, y)
    with pytest.raises(UsageError, match="dicts with the names"):
        fb.fit(MayBeMasked(3, 2), [batch], output=tmp_path, epochs=1)


def test_the_dict_of_a_torchvision_segmentation_model_holds_its_scores(tmp_path):
    model = nn.Sequential(nn.Conv2d(4, 5, 1), Apply(lambda x: {"out": x}))
    batches = [{"image": IMAGES, "mask": MASKS.byte()}]
    loss = fb.fit(model, batches, batches, output=tmp_path, epochs=1).metrics["loss"]
    assert loss == pytest.approx(F.cross_entropy(model(IMAGES)["out"], MASKS).item(), 1e-5)


@pytest.mark.parametrize("outputs", [lambda x: {"out": x, "aux": x}, lambda x: (x, x)])
def test_the_default_loss_does_not_choose_among_several_outputs(outputs, tmp_path):
    model = nn.Sequential(nn.Conv2d(4, 5, 1), Apply(outputs))
    with pytest.raises(UsageError, match="needs one tensor of scores"):
        fb.fit(model, [(IMAGES, MASKS)], output=tmp_path, epochs=1)
