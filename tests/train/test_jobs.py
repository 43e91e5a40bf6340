"""Which calls of `fb.fit` and `forebay train` are the same job, and may share a run folder."""

import copy
import functools
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from making import weights
from PIL import Image
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import forebay as fb
from forebay.errors import UsageError
from forebay.train import data_fingerprints
from forebay.train.run_folder import new_folder

pytestmark = pytest.mark.filterwarnings("ignore:.*no better than")

X, Y = torch.linspace(-1, 1, 160).reshape(40, 4), torch.arange(40) % 2
BATCHES = list(zip(X.split(10), Y.split(10), strict=True))


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("forebay.Report.save", lambda *_: None)


def network(seed=None):
    if seed is not None:
        torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def fit(model, loader=BATCHES, **options):
    return fb.fit(model, loader, **{"output": "run", "max_steps": 4} | options)


def stop(model, loader=BATCHES, **options):
    """Leave a run of four steps with a checkpoint after its second."""
    calls = iter([1, 1, 0])
    hook = model.register_forward_pre_hook(lambda *_: [1 / next(calls)].clear())
    with pytest.raises(ZeroDivisionError):
        fit(model, loader, checkpoint_interval_steps=2, **options)
    hook.remove()


def is_saved(model, run="run"):
    saved = weights(Path(run))
    return all(np.array_equal(saved[name], value) for name, value in model.state_dict().items())


class Rows(torch.utils.data.Dataset):
    def __init__(self, y, noise=lambda _: 0):
        self.y, self.noise, self.random = y, noise, np.random.default_rng()

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return X[index] + float(self.noise(self)), self.y[index]


class Stream:
    def __init__(self, y):
        self.y = y

    def __len__(self):
        return 4

    def __iter__(self):
        return zip(X.split(10), self.y.split(10), strict=True)


def test_without_output_each_call_trains_its_own_model_in_a_new_folder():
    alone = network(2)
    fit(alone, output="alone")
    models = network(1), network(2)
    assert [fit(model, output=None).output for model in models] == [Path("run"), Path("run-2")]
    assert is_saved(models[0], "run")
    assert is_saved(models[1], "alone")


def test_callers_that_start_at_once_get_folders_of_their_own():
    with ThreadPoolExecutor(8) as pool:
        made = {pool.submit(new_folder) for _ in range(24)}
    assert {each.result().name for each in made} == {"run", *(f"run-{n}" for n in range(2, 25))}


def test_a_stopped_run_resumes_with_newly_drawn_weights():
    fit(network(1), output="whole")
    stop(network(1))
    fit(model := network(2))
    assert is_saved(model, "whole")


def test_a_finished_run_is_returned_only_to_its_own_model():
    fit(trained := network(1))
    for own in (trained, network(1)):
        assert fit(own).steps == 4
        assert is_saved(own)
    loaded = network(1)
    nn.init.zeros_(loaded[0].weight)
    for other, steps in [(loaded, 6), (loaded, 4), (network(2), 4), (network(2), 6)]:
        torch.manual_seed(1 if other is loaded else 2)
        network()
        before = copy.deepcopy(other)
        with pytest.raises(UsageError, match=r"(?s)finished run.*new output="):
            fit(other, max_steps=steps)
        assert torch.equal(other[0].weight, before[0].weight)
    assert fit(trained, max_steps=6).steps == 6


def test_which_weights_train_and_the_values_of_the_others_belong_to_the_job():
    def frozen(seed):
        (model := network(seed))[0].requires_grad_(False)
        return model

    stop(frozen(1))
    with pytest.raises(UsageError, match="parameters that train"):
        fit(network(1))
    with pytest.raises(UsageError, match="frozen weights have other values"):
        fit(frozen(2))
    (model := frozen(1))[2].reset_parameters()
    assert fit(model).steps == 4


def test_a_random_teacher_that_follows_its_student_does_not_prevent_resuming():
    def with_teacher(seed):
        (model := network(seed))[0].requires_grad_(False)
        model[0].register_forward_pre_hook(lambda layer, _: [layer.bias.mul_(0.9)].clear())
        return model

    stop(with_teacher(1))
    assert fit(with_teacher(2)).steps == 4


LOADERS = {
    "batches": lambda y: list(zip(X.split(10), y.split(10), strict=True)),
    "tensors": lambda y: DataLoader(TensorDataset(X, y), 10, shuffle=True),
    "dataset": lambda y: DataLoader(Rows(y), 10),
    "forebay": lambda y: fb.Loader(list(zip(X, y, strict=True)), 10),
    "iterable": Stream,
    "global noise": lambda y: DataLoader(Rows(y, lambda _: random.random() + torch.rand(())), 10),
    "own noise": lambda y: DataLoader(Rows(y, lambda rows: rows.random.random()), 10),
    "unseeded": lambda y: DataLoader(Rows(y, lambda _: np.random.default_rng().random()), 10),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_one_changed_label_makes_another_job(kind, monkeypatch):
    monkeypatch.setattr(data_fingerprints, "_SECONDS", np.inf)
    stop(network(), LOADERS[kind](Y))
    with pytest.raises(UsageError, match="change in the training data"):
        fit(network(), LOADERS[kind](Y.index_fill(0, torch.tensor(17), 0)))
    assert fit(network(), LOADERS[kind](Y.clone())).steps == 4


def test_a_fingerprint_whose_time_is_up_stops_and_agrees_with_a_whole_one(monkeypatch):
    reads = []
    rows = Rows(Y, lambda _: reads.append(1) or 0)
    stop(network(), DataLoader(rows, 10))
    monkeypatch.setattr(data_fingerprints, "_SECONDS", -1)
    reads.clear()
    data_fingerprints.of_data("", rows)
    assert len(reads) == 2 * 8
    assert fit(network(), DataLoader(rows, 10)).steps == 4


def test_looking_at_the_data_leaves_every_generator_as_it_was():
    rows = Rows(Y, lambda own: own.random.random() + random.random() + np.random.rand())

    def states():
        numpy = np.random.get_state()[1].tolist(), rows.random.bit_generator.state
        return numpy, random.getstate(), torch.get_rng_state().tolist()

    before = states()
    assert len(data_fingerprints.of_data("", rows)) == 2
    assert states() == before


class InTurn(torch.utils.data.Dataset):
    """It gives its next sample, whatever the index."""

    def __init__(self, places=None):
        self.places, self.calls, self.given = places, 0, []

    def __len__(self):
        return len(Y)

    def __getitem__(self, _):
        self.given.append(next(self.places) if self.places else self.calls)
        self.calls += 1
        return X[self.given[-1]], Y[self.given[-1]]


@pytest.mark.parametrize("has_iterator", [False, True])
def test_looking_at_the_data_uses_none_of_it_up(has_iterator):
    data = InTurn(iter(range(40)) if has_iterator else None)
    fit(network(), DataLoader(torch.utils.data.Subset(data, range(40)), 10))
    assert data.given == list(range(40))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_dataset_for_worker_processes_is_not_called_in_the_main_one():
    reads = []
    rows = Rows(Y, lambda _: reads.append(1) or 0)
    found = data_fingerprints.of_data(
        "", DataLoader(rows, num_workers=1, multiprocessing_context="fork")
    )
    assert not reads
    assert not data_fingerprints.of_data("", rows).keys() - found.keys()


def scaled(factor):
    return lambda scores, y: factor * functional.cross_entropy(scores, y)


def weighted(weight):
    return lambda scores, y: functional.cross_entropy(scores, y, weight)


def in_groups(model, decay):
    groups = [{"params": model[0].parameters(), "weight_decay": decay}]
    return torch.optim.SGD([*groups, {"params": model[2].parameters()}], 0.1)


CHANGES = {
    "closure": lambda _, on: {"loss": scaled(1.0 + on)},
    "whole number": lambda _, on: {"loss": scaled(1 + on)},
    "class weights": lambda _, on: {"loss": weighted(torch.tensor([1.0, 1 + on]))},
    "code": lambda _, on: {
        "loss": (lambda s, y: s.exp().mean()) if on else (lambda s, y: s.abs().mean())
    },
    "partial": lambda _, on: {
        "loss": functools.partial(functional.cross_entropy, label_smoothing=on / 10)
    },
    "groups": lambda model, on: {"optimizer": in_groups(model, on / 10)},
    "shuffle": lambda _, on: {"loader": DataLoader(Rows(Y), 10, shuffle=on)},
    "fold": lambda _, on: {
        "loader": DataLoader(Rows(Y), 5, sampler=SubsetRandomSampler(range(on, 40, 2)))
    },
    "weights": lambda _, on: {"loader": fb.Loader(Rows(Y), 10, weights=Y.numpy() * on + 1)},
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_settings_under_the_same_names_make_another_job(change):
    stop(model := network(), **CHANGES[change](model, False))
    with pytest.raises(UsageError, match="another job"):
        fit(model := network(), **CHANGES[change](model, True))
    model = network()
    assert fit(model, **CHANGES[change](model, False)).steps == 4


def test_the_command_knows_its_weights_and_its_files_by_their_content(command):
    for name in "ab":
        Path("images", name).mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(f"images/{name}/1.bmp")
    for name in ("first", "second"):
        torch.save(nn.Sequential(nn.Flatten(), nn.Linear(48, 2)).state_dict(), name)
    flags = ["train", "--data-train", "images", "--model", "making:tiny_model", "--image-size", 4]
    flags += ["--output", "run", "--max-steps", 1]
    command(*flags, "--weights", "first")
    shutil.move("first", "moved")
    for same in ("first", "moved"):
        assert "is complete" in command(*flags, "--weights", same).err
    shutil.copy("second", "moved")
    for other in (["--weights", "moved"], ["--weights", "second"], []):
        assert "another job" in command(*flags, *other, status=2).err
    Image.new("RGB", (4, 4), "red").save("images/a/1.bmp")
    assert "training data's files" in command(*flags, "--weights", "first", status=2).err


def test_a_url_is_refused_wherever_a_local_path_is_needed(command, packed):
    url = "memory://me:hunter2@bucket/run"
    for call in (
        lambda: fit(network(), output=url),
        lambda: fb.save_weights(network(), url),
        lambda: fb.predict(url, BATCHES),
    ):
        with pytest.raises(UsageError, match="is a URL") as refusal:
            call()
        assert "hunter2" not in str(refusal.value)
    train = ["train", "--data-train", packed._store.path, "--output"]
    for flags in (
        [*train, url],
        [*train, "run", "--weights", url],
        ["predict", "run", "data", "--output", url],
        ["demo", "--output", url],
    ):
        said = command(*flags, status=2).err
        assert "is a URL" in said
        assert "hunter2" not in said
    assert not list(Path().iterdir())


RANKS = """
import torch, torch._dynamo, forebay as fb, forebay.train.fitting
from torch.utils.data import DataLoader

fb.Report.save = lambda *_: None
data = [(torch.tensor([n / 9]), n % 2) for n in range(8)]

def train(rank):
    torch.distributed.init_process_group("gloo", f"file://{STORE}", rank=rank, world_size=2)
    said = []
    for own in (data[rank::2], data[rank::2], data):
        try:
            said.append(fb.fit(torch.nn.Linear(1, 2), DataLoader(own, 2), max_steps=1).output)
        except fb.ForebayError as error:
            said.append(error)
    with open(f"said-{rank}", "w") as file:
        print(*said, file=file)
    torch.distributed.destroy_process_group()

torch.multiprocessing.start_processes(train, (), 2, start_method="fork")
"""


def test_ranks_share_each_new_folder_and_may_not_repeat_each_others_data(tmp_path):
    script = f"STORE = {str(tmp_path / 'store')!r}{RANKS}"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=150)
    for rank in range(2):
        said = Path(f"said-{rank}").read_text()
        assert said.startswith("run run-2 The ranks' training loaders each give all of the same")
