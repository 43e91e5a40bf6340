"""A run's model on new data: keys, preprocessing, and the code and weights that it loads."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from making import events
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

import forebay as fb
from forebay.errors import ForebayWarning, UsageError
from forebay.train.tasks import networks
from forebay.train.tasks.pretrained import take_weights

pytestmark = pytest.mark.filterwarnings("ignore:.*no better than")

NUMBERS = torch.arange(23.0)[:, None]
DATA = TensorDataset(NUMBERS, NUMBERS)
TINY = ["--model", "making:tiny_model", "--image-size", 4, "--max-steps", 1]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("forebay.Report.save", lambda *_: None)


def answers(loader):
    """The keys and values from a model that gives back each sample's number."""
    model = nn.Linear(1, 1)
    model.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.zeros(1)})
    optimizer = torch.optim.SGD(model.parameters(), 0)
    run = fb.fit(model, [DATA.tensors], optimizer=optimizer, max_steps=1).output
    return [(each["key"], each["value"]) for each in fb.predict(run, loader, model=model)]


def packed_numbers():
    return fb.pack((NUMBERS, NUMBERS), "numbers.fb")


LOADERS = {
    "shuffled": (23, lambda: fb.Loader(packed_numbers(), 5, shuffle=True)),
    "drop_last": (20, lambda: fb.Loader(DATA, 5, shuffle=True, drop_last=True)),
    "rank": (11, lambda: fb.Loader(DATA, 4, rank=1, world_size=2)),
    "subset": (3, lambda: fb.Loader(Subset(packed_numbers(), [9, 2, 20]), 2, shuffle=True)),
    "torch": (23, lambda: DataLoader(DATA, 5, shuffle=True)),
    "watched": (23, lambda: fb.watch(DataLoader(DATA, 5, shuffle=True))),
    "torch subset": (3, lambda: DataLoader(Subset(DATA, [9, 2, 20]), 2)),
    "torch rank": (12, lambda: DataLoader(DATA, 5, sampler=DistributedSampler(DATA, 2, 1))),
    "batches": (23, lambda: NUMBERS.split(5)),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_each_answer_has_its_own_samples_key(kind):
    count, make = LOADERS[kind]
    found = answers(make())
    assert len(found) == count
    assert [int(key) for key, _ in found] == [value for _, value in found]


def test_keys_pass_over_a_skipped_sample():
    class Damaged(TensorDataset):
        def __getitem__(self, index):
            if index == 3:
                raise OSError("It is damaged.")
            return super().__getitem__(index)

    with pytest.warns(ForebayWarning, match="Skipping"):
        found = answers(fb.Loader(Damaged(NUMBERS), 5, on_error="skip"))
    assert found == [(n, n) for n in range(23) if n != 3]


def test_a_collate_function_that_drops_samples_is_refused():
    with pytest.raises(UsageError, match="batch of 4 from 5 samples"):
        answers(DataLoader(NUMBERS, 5, collate_fn=lambda samples: torch.stack(samples[1:])))


def test_rows_are_refused_without_the_transform_that_training_had():
    data, model = packed_numbers(), nn.Linear(1, 1)
    fb.fit(model, fb.Loader(data, 5, transform=lambda x: x / 23), max_steps=1)
    with pytest.raises(UsageError, match="Pass a loader"):
        fb.predict("run", data, model=model)


def write_sideways_photos():
    random, exif = np.random.default_rng(0), Image.Exif()
    exif[0x0112] = 6
    for number in range(6):
        Path("photos", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(random.integers(0, 256, (12, 30, 3), np.uint8))
        image.save(f"photos/{'ab'[number % 2]}/{number}.jpg", exif=exif)


@pytest.mark.parametrize(
    "options", [{"exif_rotate": False}, {"resize": (8, 6)}, {"resize": 6, "exif_rotate": True}]
)
def test_a_folder_and_a_plain_pack_are_prepared_as_the_training_pack_was(options, command):
    write_sideways_photos()
    fb.pack("photos", "train.fb", **options)
    command("train", "--data-train", "train.fb", "--data-eval", "photos", *TINY, "--output", "run")
    expected = list(fb.predict("run", "train.fb", model=TINY[1]))
    loss = fb.evaluate("run", "train.fb", model=TINY[1])["loss"]
    assert events(Path("run"), "eval")[-1]["loss"] == pytest.approx(loss, abs=1e-6)
    for data in ("photos", fb.pack("photos", "plain.fb")):
        assert fb.evaluate("run", data, model=TINY[1])["loss"] == pytest.approx(loss, abs=1e-6)
        for found, wanted in zip(fb.predict("run", data, model=TINY[1]), expected, strict=True):
            assert found == wanted | {"scores": pytest.approx(wanted["scores"], abs=1e-6)}


def test_a_loader_over_a_folder_is_turned_as_the_pack_of_fit_was():
    write_sideways_photos()
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 2))

    def loader(data):
        return fb.Loader(data, 6, transform=fb.transforms.Resize((4, 4)))

    pack = fb.pack("photos", "train.fb", exif_rotate=True)
    loss = fb.fit(model, loader(pack), loader("photos"), max_steps=1).metrics["loss"]
    assert fb.evaluate("run", loader(pack), model=model)["loss"] == pytest.approx(loss, abs=1e-6)
    found, expected = (list(fb.predict("run", loader(d), model=model)) for d in ("photos", pack))
    assert found == expected
    with pytest.raises(UsageError, match="packed with exif_rotate=True"):
        fb.predict(
            "run", loader(fb.pack("photos", "small.fb", resize=6, exif_rotate=False)), model=model
        )


def test_a_dataloader_over_a_folder_is_turned_too():
    write_sideways_photos()
    model = nn.Sequential(nn.Flatten(), nn.Linear(12 * 30 * 3, 2))
    pack = fb.pack("photos", "train.fb", exif_rotate=True)
    fb.fit(model, DataLoader(pack, 6), max_steps=1)
    found = fb.predict("run", DataLoader(fb.open("photos"), 6), model=model)
    assert list(found) == list(fb.predict("run", DataLoader(pack, 6), model=model))


def test_a_run_folder_imports_only_the_model_that_the_caller_names(command, monkeypatch):
    write_sideways_photos()
    train = ["train", "--data-train", "photos", *TINY, "--output", "run"]
    command(*train)
    monkeypatch.syspath_prepend(".")
    Path("sent_along.py").write_text("from making import tiny_model as make")
    card = Path("run/model/model.json")
    card.write_text(json.dumps(json.loads(card.read_text()) | {"model": "sent_along:make"}))
    for use in ("predict", "evaluate"):
        assert "pass --model sent_along:make" in command(use, "run", "photos", status=2).err
    assert "sent_along" not in sys.modules
    assert command("predict", "run", "photos", "--model", TINY[1]).out.count("\n") == 6
    assert "Resuming" in command(*train, "--max-steps", 2).err
    assert "sent_along" not in sys.modules


def test_weights_must_match_but_for_the_head():
    model, source = networks.cnn(2, 3), networks.cnn(7, 3).state_dict()
    first, *_, weight, bias = source
    assert take_weights(model, source, "the file") == [weight, bias]
    assert torch.equal(model.state_dict()[first], source[first])
    statistics = next(name for name in source if name.endswith("running_var"))
    for wrong in (
        {name: value for name, value in source.items() if name != first},
        {name: value for name, value in source.items() if name != statistics},
        source | {"99.weight": torch.ones(1)},
        networks.cnn(2, 1).state_dict(),
    ):
        with pytest.raises(UsageError, match="the file"):
            take_weights(model, wrong, "the file")


@pytest.mark.parametrize("kind", [DataLoader, fb.Loader])
@pytest.mark.parametrize("sorts", [False, True])
def test_a_collate_function_may_sort_its_samples_and_change_them_in_place(kind, sorts):
    def collate(samples):
        values = [sample.pop("x").mul_(2) for sample in samples]
        return torch.stack(sorted(values, reverse=True) if sorts else values)

    data = [{"x": torch.tensor([float(n)])} for n in range(7)]
    loader = kind(data, 3, **{"collate_fn" if kind is DataLoader else "collate": collate})
    assert answers(loader) == [(n, 2 * n) for n in range(7)]
