"""torchvision's datasets and transforms: which run on threads, and changes between epochs."""

import threading

import pytest
import torch
from torch.utils.data import DataLoader, Subset

import forebay as fb

datasets = pytest.importorskip("torchvision.datasets")
transforms = pytest.importorskip("torchvision.transforms")
v2 = pytest.importorskip("torchvision.transforms.v2")


def test_an_image_folder_runs_on_threads_unless_its_transform_may_share_state(folder):
    fixed = transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()])
    drawn = transforms.Compose([transforms.RandomResizedCrop(8), transforms.ToTensor()])
    for transform in (None, fixed):
        assert "at a time" not in str(fb.Loader(datasets.ImageFolder(folder, transform)))
    for transform in (drawn, lambda image: fixed(image)):
        data, results = datasets.ImageFolder(folder, transform), []
        assert "one sample at a time" in str(fb.Loader(data))
        for kind in (fb.Loader, DataLoader):
            torch.manual_seed(0)
            results.append([tuple(batch) for batch in kind(data, 50)])
        torch.testing.assert_close(*results, rtol=0, atol=0)


def test_threads_decode_an_image_folder_whose_transform_draws(folder, monkeypatch):
    monkeypatch.setattr("forebay.loader.setup.cpu_share", lambda: 4)
    drawn = transforms.Compose([transforms.RandomResizedCrop(8), transforms.ToTensor()])
    data = Subset(Subset(datasets.ImageFolder(folder, drawn), range(99, 0, -1)), range(5, 25))

    def run(loader):
        torch.manual_seed(0)
        peeked = tuple(next(iter(loader)))
        return peeked, [(*batch, torch.rand(1)) for _ in range(2) for batch in loader]

    expected, threads = run(DataLoader(data, 8)), []
    decode = datasets.folder.pil_loader
    monkeypatch.setattr(
        datasets.folder,
        "pil_loader",
        lambda path: threads.append(threading.current_thread()) or decode(path),
    )
    torch.testing.assert_close(run(fb.Loader(data, 8)), expected, rtol=0, atol=0)
    assert len(set(threads) - {threading.current_thread()}) >= 4


@pytest.mark.parametrize("library", [transforms, v2])
def test_a_pasted_transform_may_change_between_epochs(packed, library):
    crop, flip = library.CenterCrop(8), library.RandomHorizontalFlip(0)
    compose = library.Compose([crop, library.RandomApply([flip], 1), library.PILToTensor()])
    loader = fb.Loader(packed, 50, transform=compose)

    def images():
        return torch.cat([x for x, _ in loader])

    first, pipeline = images(), loader._engine._pipeline
    assert images().equal(first)
    assert loader._engine._pipeline is pipeline
    assert loader._engine.schedule.crosses_epochs
    flip.p = 1
    assert images().equal(first.flip(-1))
    crop.size = 16, 16
    assert images()[..., 4:12, 4:12].equal(first.flip(-1))
    compose.transforms.append(library.Grayscale())
    assert images().shape == (103, 1, 16, 16)
