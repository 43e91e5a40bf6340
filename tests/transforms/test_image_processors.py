"""transformers' image processors as transforms, with the Pillow backend."""

import functools

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from processor_checks import (
    SETTINGS,
    allowed_levels,
    check_translation,
    images,
    levels_apart,
    load,
    make,
    own,
)
from tokenizers import Tokenizer, models
from transformers.image_processing_backends import PilBackend

import forebay as fb
from forebay import transforms as T

SMALL = {"size": {"shortest_edge": 32}, "crop_size": 32}
IMAGES = list(images(4))
PAIRS = [(image, at % 2) for at, image in enumerate(IMAGES)]


def assert_own_values(processor, data=PAIRS, why="is not translated"):
    results, text = load(data, processor)
    assert why in text
    for (image, _), result in zip(data, results, strict=True):
        assert torch.equal(result, own(processor, image))


@pytest.mark.parametrize(("kind", "options"), SETTINGS)
def test_a_translation_gives_the_processors_pixels(kind, options):
    check_translation(make(kind, **options))


@pytest.mark.parametrize("resample", [3, 1])
def test_packs_and_folders(folder, packed, resample):
    processor = make("CLIP", resample=resample, **SMALL)
    for data in (fb.open(folder), packed):
        results, _ = load(data, [T.RandomHorizontalFlip(1.0), processor])
        for at, result in enumerate(results):
            image = Image.fromarray(data[at][0][:, ::-1])
            off = levels_apart(processor, result, own(processor, image))
            assert off <= allowed_levels(processor)


def test_grey_and_transparent_images_go_to_the_processor():
    clear, keyed = IMAGES[0].copy(), IMAGES[1].copy()
    clear.putalpha(IMAGES[0].getchannel(1))
    keyed.info["transparency"] = 0, 0, 0
    others = [IMAGES[0].convert("L"), IMAGES[0].convert("P"), clear, keyed]
    assert_own_values(make("CLIP", **SMALL), [(image, 0) for image in others], "fast")


def test_a_processor_itself_takes_grey_pixels_and_floats():
    processor = make("CLIP", do_rescale=False, **SMALL)
    for first in (T.ToTensor(), T.Grayscale()):
        results, text = load(PAIRS, [first, processor])
        assert "other pixels than uint8 RGB" in text
        for given, result in zip(load(PAIRS, first)[0], results, strict=True):
            assert torch.equal(result, own(processor, given))


def test_a_changed_method_is_not_translated(monkeypatch):
    class Dark(transformers.CLIPImageProcessorPil):
        def rescale(self, image, scale, **options):
            return super().rescale(image, scale / 2, **options)

    assert_own_values(Dark(**SMALL))
    assert_own_values(make("MobileViT", **SMALL), why="of its own")  # It makes BGR.
    patched = make("CLIP", **SMALL)
    patched.normalize = lambda image, *_: -image
    assert_own_values(patched, why="normalize of its own")
    wrapper = functools.wraps(PilBackend.rescale)(lambda self, image, scale: image / 2)
    monkeypatch.setattr(PilBackend, "rescale", wrapper)
    assert_own_values(make("CLIP", **SMALL), why="rescale was replaced")


def test_tiles_and_further_values_come_in_a_dict(packed):
    options = {"size": {"shortest_edge": 16}, "crop_size": 16, "image_grid_pinpoints": [[32, 32]]}
    processor = make("LlavaNext", **options)
    decoded = [Image.fromarray(packed[at][0]) for at in range(4)]
    for data, given in ((PAIRS, IMAGES), (packed, decoded)):
        with fb.Loader(data, 4, transform=processor) as loader:
            x, _ = next(iter(loader))
        expected = processor(given, return_tensors="pt")
        assert x.keys() == expected.keys() == {"pixel_values", "image_sizes"}
        assert all(torch.equal(x[name], expected[name]) for name in x)


def test_a_whole_processor_is_translated_if_it_only_passes_images_on():
    words = Tokenizer(models.WordLevel({"a": 0}, "a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    whole = transformers.CLIPProcessor(make("CLIP", **SMALL), tokenizer)
    results, text = load(PAIRS, whole)
    assert "CLIPProcessor: fast, translated" in text
    assert levels_apart(whole.image_processor, results[1], own(whole, IMAGES[1])) == 0
    tokenizer.init_kwargs["do_normalize"] = False
    assert_own_values(whole, why="do_normalize")


def test_a_dict_sample_keeps_its_keys_and_a_mask_follows():
    processor, mask = make("CLIP", **SMALL), np.tile(np.arange(64, dtype=np.uint8), (32, 1))
    data = [{"image": IMAGES[1], "mask": fb.Mask(mask), "label": 3}]
    (batch,) = fb.Loader(data, 1, transform=processor)
    assert levels_apart(processor, batch["image"][0], own(processor, IMAGES[1])) == 0
    assert np.array_equal(batch["mask"][0], mask[:, 16:48])


def test_a_change_between_loops_applies():
    processor = make("CLIP", **SMALL)
    with fb.Loader(PAIRS, 4, transform=processor) as loader:
        assert [x.shape[-1] for x, _ in loader] == [32]
        processor.crop_size = {"height": 20, "width": 20}
        assert [x.shape[-1] for x, _ in loader] == [20]


@pytest.mark.parametrize("resample", [3, 1])
def test_a_run_recognises_its_processor(tmp_path, resample):
    def loader(**options):
        return fb.Loader(PAIRS, 2, transform=make("CLIP", resample=resample, **SMALL, **options))

    def fit(**options):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 32 * 32, 2))
        fb.fit(model, loader(**options), epochs=1, output=tmp_path / "run")

    fit()
    fit()
    with pytest.raises(fb.errors.UsageError, match="transform"):
        fit(image_mean=[0.1, 0.2, 0.3])
