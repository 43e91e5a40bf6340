import json

import pytest
import safetensors.torch
import torch

import forebay as fb
from forebay.errors import DataError, UsageError


def test_fit_learns_counts_truly_and_writes_the_run(tmp_path):
    torch.manual_seed(0)
    x = torch.randn(203, 4)
    data = torch.utils.data.TensorDataset(x, (x[:, 0] > 0.5).long())
    model = torch.nn.Linear(4, 2)
    optimizer = torch.optim.Adam(model.parameters(), 0.2)
    loaders = fb.Loader(data, 50, shuffle=True), fb.Loader(data, 100)
    result = fb.fit(model, *loaders, output=tmp_path, epochs=8, optimizer=optimizer)

    assert (result.steps, result.samples) == (40, 8 * 203)
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    last = {line["event"]: line for line in lines}
    assert {"step", "elapsed", "samples", "loss", "samples_per_s", "wait_fraction"} <= set(
        last["train"]
    )
    assert (last["eval"]["samples"], last["eval"]["batches"]) == (203, 3)
    assert last["eval"]["accuracy"] > 0.95
    assert last["eval"]["baseline"] == pytest.approx((x[:, 0] <= 0.5).float().mean())
    assert last["eval"]["loss"] == pytest.approx(
        torch.nn.functional.cross_entropy(model(x), data.tensors[1]).item()
    )
    assert torch.equal(
        safetensors.torch.load_file(tmp_path / "model/model.safetensors")["weight"], model.weight
    )


def test_a_sample_with_no_label_is_an_error_and_not_a_class(tmp_path):
    good, bad = ([(torch.ones(1, 1), torch.tensor([label]))] for label in (0, -1))
    with pytest.raises(DataError, match="no label"):
        fb.fit(torch.nn.Linear(1, 2), good, bad, output=tmp_path)


def test_a_folder_with_other_things_in_it_is_refused(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(UsageError, match=r"notes\.txt"):
        fb.fit(torch.nn.Linear(1, 2), [(torch.ones(1, 1), torch.tensor([0]))], output=tmp_path)
