"""A new library needs only an adapter, and the modules of `transforms` import in no cycle."""

import numpy as np
import pytest
from making import picture

import forebay as fb
from forebay import transforms as T
from forebay.transforms._pasted import catalogue
from forebay.transforms._pasted.adapter import Adapter

IMAGE = picture(12, 16)
MASK = IMAGE[..., 0] // 64


class Transpose:
    """Takes and returns H×W×C arrays by keyword, as albumentations does."""

    __module__ = "keywords.geometry"

    def __call__(self, *, image, mask):
        return {"image": image.swapaxes(0, 1), "mask": mask.T}


class Mirror:
    __module__ = "keywords.geometry"

    def __call__(self, **fields):
        raise AssertionError("Its translation runs in its place.")


class Compose:
    __module__ = "keywords.core"

    def __init__(self, *parts):
        self.parts = parts


class Keywords(Adapter):
    module, takes_samples = "keywords.", True

    def contents(self, step):
        return list(getattr(step, "parts", ()))

    def translate(self, step):
        return T.RandomHorizontalFlip(1) if isinstance(step, Mirror) else super().translate(step)

    def call(self, step, sample):
        return step(image=sample["image"].permute(1, 2, 0).numpy(), mask=sample["mask"].numpy())


def test_a_new_library_takes_one_adapter(monkeypatch):
    monkeypatch.setattr(catalogue, "ADAPTERS", (*catalogue.ADAPTERS, Keywords()))
    monkeypatch.setattr(catalogue, "PACKAGES", (__name__.partition(".")[0],))  # Where methods are.
    samples = [{"image": fb.Image(IMAGE), "mask": fb.Mask(MASK)}]
    transform = Compose(Mirror(), Transpose())
    with fb.Loader(samples, transform=transform, output="numpy", workers=0) as loader:
        batch = next(iter(loader))
    assert np.array_equal(batch["image"][0], IMAGE[:, ::-1].transpose(2, 1, 0))
    assert np.array_equal(batch["mask"][0], MASK[:, ::-1].T)


def test_no_module_of_transforms_imports_itself_through_others():
    graph = pytest.importorskip("grimp").build_graph("forebay", cache_dir=None)
    modules = graph.find_descendants("forebay.transforms")
    imports = [(a, b) for a in modules for b in graph.find_modules_directly_imported_by(a)]
    assert imports
    assert [(a, b) for a, b in imports if graph.chain_exists(b, a)] == []
