"""transformers' image processors with the torchvision backend, and among torchvision's own."""

import pytest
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

v1 = pytest.importorskip("torchvision.transforms")
v2 = pytest.importorskip("torchvision.transforms.v2")


@pytest.mark.parametrize(("kind", "options"), SETTINGS)
def test_a_translation_gives_the_processors_pixels(kind, options):
    check_translation(make(kind, "", **options))


@pytest.mark.parametrize("library", [v1, v2])
@pytest.mark.parametrize("resample", [3, 1])
def test_a_processor_ends_a_compose(library, resample):
    processor, given = make("CLIP", resample=resample), list(images(3))
    first = library.RandomHorizontalFlip(1.0)
    results, _ = load([(image, 0) for image in given], library.Compose([first, processor]))
    for image, result in zip(given, results, strict=True):
        off = levels_apart(processor, result, own(processor, first(image)))
        assert off <= allowed_levels(processor)
