"""timm's and torchvision's models under `forebay train`, and timm's schedulers under `fb.fit`."""

import json

import pytest
import torch
from making import events
from PIL import Image

import forebay as fb
from forebay.errors import UsageError
from forebay.train.tasks.pretrained import build, take_weights

timm = pytest.importorskip("timm")
schedulers = pytest.importorskip("timm.scheduler")
torchvision = pytest.importorskip("torchvision")
pytestmark = pytest.mark.usefixtures("blank_charts")


@pytest.mark.parametrize("name", ["timm:test_vit", "torchvision:shufflenet_v2_x0_5"])
def test_a_librarys_model_brings_its_preprocessing_and_gets_a_new_head(
    name, folder, command, tmp_path
):
    library, own = name.split(":")
    make = timm.create_model if library == "timm" else torchvision.models.get_model
    torch.save({"state_dict": (published := make(own)).state_dict()}, file := tmp_path / "w.pt")
    flags = ["--model", name, "--weights", file, "--max-steps", 1, "--batch-size", 4]
    run = tmp_path / "run"
    printed = command(
        "train", "--data-train", folder, *flags, "--learning-rate", 0, "--output", run
    )
    assert "start afresh" in printed.err
    file.unlink()

    model = make(own, num_classes=5).eval()
    model.load_state_dict(
        pytest.importorskip("safetensors.torch").load_file(run / "model/model.safetensors")
    )
    assert torch.equal(next(model.parameters()), next(published.parameters()))
    if library == "timm":
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    else:
        transform = torchvision.models.get_model_weights(own).DEFAULT.transforms()
    found = next(fb.predict(run, folder))
    x = transform(Image.open(folder / found["key"]).convert("RGB"))
    assert found["scores"] == pytest.approx(model(x[None]).softmax(1)[0].tolist(), abs=2e-3)
    card = json.loads((run / "model/model.json").read_text())
    assert card["preprocessing"]["image_size"] == x.shape[-1]


def test_a_deeper_networks_weights_are_refused():
    shallow, deep = torchvision.models.resnet18(), torchvision.models.resnet34()
    with pytest.raises(UsageError, match=r"has layer1\.2"):
        take_weights(shallow, deep.state_dict(), "the file")


@pytest.mark.parametrize(
    "name", ["timm:hf-hub:someone/model", "timm:resnet18.a/b:c", "torchvision:resnet18.x"]
)
def test_a_name_in_a_run_folder_can_only_be_one_of_the_librarys_models(name):
    with pytest.raises(UsageError, match="has no model"):
        build({"model": name, "inputs": 3, "preprocessing": {"image_size": 8}}, 2, download=False)


@pytest.mark.parametrize("in_epochs", [True, False])
def test_timms_scheduler_gives_the_rates_of_timms_loop_across_a_resume(in_epochs, tmp_path):
    def parts():
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        options = {"warmup_t": 2, "warmup_lr_init": 0.01, "t_in_epochs": in_epochs}
        return model, schedulers.CosineLRScheduler(optimizer, 4 if in_epochs else 12, **options)

    expected, (_, scheduler) = [], parts()
    for step in range(1, 13):
        expected.append(scheduler.optimizer.param_groups[0]["lr"])
        scheduler.step_update(step)
        if step % 3 == 0:
            scheduler.step(step // 3)
    data = [(torch.ones(1, 2), torch.tensor([1]))] * 3
    for steps in (5, 12):
        model, scheduler = parts()
        fb.fit(
            model, data, scheduler=scheduler, output=tmp_path, max_steps=steps, log_interval_steps=1
        )
    assert [line["learning_rate"] for line in events(tmp_path, "train")] == expected
