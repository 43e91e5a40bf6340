import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from making import encoded, picture, pillow, write_files
from PIL import Image

import forebay as fb
from forebay import transforms as T
from forebay.errors import DataError, UsageError

MASK = np.random.default_rng(0).integers(1, 256, (37, 50), np.uint8)


def palette_png(values):
    image = Image.fromarray(values)
    image.putpalette(list(range(255, -1, -1)) * 3)
    return encoded(image, "PNG")


def one_batch(data, size, **options):
    with fb.Loader(data, size, epoch_size=size, workers=0, **options) as loader:
        return next(iter(loader))


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    files = {"a.jpg": encoded(picture(37, 50)), "a.png": palette_png(MASK)}
    root = write_files(tmp_path_factory.mktemp("dicts"), files)
    marked = {"photo": fb.Image(root / "a.jpg"), "parts": fb.Mask(files["a.png"])}
    return [{**marked, "boxes": np.ones((n, 4)), "name": f"n{n}", "label": n % 2} for n in range(5)]


def test_dict_samples_keep_their_fields_packed_or_not(samples, tmp_path):
    data = fb.pack(samples, tmp_path / "pack")
    assert data.labels.tolist() == [0, 1, 0, 1, 0]
    assert np.array_equal(data[3]["photo"], pillow(samples[0]["photo"].source))
    assert np.array_equal(data[3]["parts"], MASK)
    transform = [
        T.RandomResizedCrop(16),
        T.Normalize(0.5, 0.5),
        lambda s: s | {"top": s["parts"].max()},
    ]
    batch, other = (one_batch(source, 5, transform=transform) for source in (data, samples))
    assert (batch["photo"].shape, batch["photo"].dtype) == ((5, 3, 16, 16), torch.float32)
    assert (batch["parts"].shape, batch["parts"].dtype) == ((5, 16, 16), torch.uint8)
    assert [len(boxes) for boxes in batch["boxes"]] == [0, 1, 2, 3, 4]
    assert batch["name"] == ["n0", "n1", "n2", "n3", "n4"]
    assert all(torch.equal(batch[name], other[name]) for name in ("photo", "parts", "top", "label"))


def test_dicts_of_fixed_size_are_rows_and_marked_pairs_take_the_fast_path(samples, tmp_path):
    rows = fb.pack([{"label": n % 3, "x": np.full(2, n)} for n in range(9)], tmp_path / "rows")
    batches = list(fb.Loader(rows, 4))
    assert torch.cat([batch["x"][:, 0] for batch in batches]).tolist() == list(range(9))
    assert batches[2]["label"].tolist() == [rows[8]["label"]] == [2]
    pairs = fb.pack([(samples[0]["photo"], 1)], tmp_path / "pairs")
    assert "of 3×8×8 uint8" in repr(fb.Loader(pairs, transform=T.CenterCrop(8)))


sides = st.tuples(st.integers(1, 70), st.integers(1, 70))
modes = st.sampled_from(["constant", "edge", "reflect", "symmetric"])
steps = st.one_of(
    st.builds(T.Resize, sides, st.just("nearest")),
    st.builds(T.RandomResizedCrop, sides, interpolation=st.just("nearest")),
    st.builds(T.CenterCrop, sides),
    st.builds(
        T.RandomCrop, sides, st.integers(0, 3), st.just(True), st.sampled_from([0, 9]), modes
    ),
    st.just(T.RandomHorizontalFlip()),
)


@settings(max_examples=200)
@given(st.lists(steps, min_size=1, max_size=4), st.integers(0, 99))
def test_a_mask_stays_aligned_with_its_image(transform, seed):
    data = [(fb.Image(np.dstack([MASK] * 3)), fb.Mask(MASK))]
    image, mask = one_batch(data, 3, transform=transform, seed=seed)
    assert torch.equal(image[:, 1], mask)


@given(sides, st.sampled_from(["bilinear", "bicubic"]))
def test_a_mask_is_resized_as_by_pillows_nearest(size, interpolation):
    batch = one_batch([{"m": fb.Mask(MASK)}], 1, transform=T.Resize(size, interpolation))
    expected = Image.fromarray(MASK).resize(size[::-1], Image.Resampling.NEAREST)
    assert np.array_equal(batch["m"][0], np.array(expected))


def test_what_cannot_move_together_is_refused(samples, tmp_path):
    uneven = [samples[0] | {"parts": fb.Mask(MASK[::2])}]
    with pytest.raises(DataError, match="one crop cannot fit"):
        one_batch(uneven, 1, transform=T.RandomCrop(8))
    assert one_batch(uneven, 1, transform=[T.Resize((9, 9)), T.RandomCrop(8)])["parts"].shape == (
        1,
        8,
        8,
    )
    with pytest.raises(UsageError, match=r"no fb\.Image"):
        one_batch([{"x": MASK}], 1, transform=T.RandomCrop(8))
    with pytest.raises(DataError, match=r"gone\.jpg"):
        fb.pack([samples[0], samples[0] | {"photo": fb.Image("gone.jpg")}], tmp_path / "pack")


def test_collate_gets_the_transformed_samples(packed):
    def pad(samples):
        return torch.nn.utils.rnn.pad_sequence(samples, batch_first=True)

    assert one_batch([torch.ones(n) for n in (1, 3)], 2, collate=pad).tolist() == [
        [1, 0, 0],
        [1, 1, 1],
    ]
    x, y = one_batch(packed, 4, transform=T.CenterCrop(8))
    found = one_batch(
        packed, 4, transform=T.CenterCrop(8), collate=torch.utils.data.default_collate
    )
    assert torch.equal(found[0], x)
    assert torch.equal(found[1], y)
