"""torchvision's datasets and transforms: which run on threads, and changes between epochs."""

import pytest
import torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms
from torchvision.transforms import v2

import forebay as fb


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
