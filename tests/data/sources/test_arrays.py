import numpy as np
import pytest
import torch
from making import epoch_indices, flip_byte, picture, read_files
from PIL import Image

import forebay as fb
from forebay import transforms as T
from forebay.data.packing.unpacker import unpack
from forebay.data.packing.verifier import verify
from forebay.data.stores.paths import open_pack
from forebay.data.stores.storage import StoreReader
from forebay.errors import DataError, ForebayWarning, UsageError

X = np.random.default_rng(0).random((50_000, 125), np.float32)
Y = np.arange(50_000, dtype=np.int32) // 5000


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    fb.pack((X, Y), path := tmp_path_factory.mktemp("rows") / "pack")
    return path


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"shuffle": "blocks", "memory": "18MB"},
        {"shuffle": True, "memory": "12MB", "epoch_size": 5000},
    ],
    ids=str,
)
def test_batches_of_rows_equal_fancy_indexing(rows, options):
    seen = []
    for x, y, index in fb.Loader(rows, 2048, with_index=True, workers=2, **options):
        assert np.array_equal(x, X[index])
        assert (y.dtype, y.tolist()) == (torch.int64, Y[index].tolist())
        assert len(y.unique()) == 10
        seen += index.tolist()
    assert len(set(seen)) == len(seen) == options.get("epoch_size", 50_000)


@pytest.mark.parametrize(
    "options", [{"shuffle": True}, {"shuffle": "blocks", "memory": "20MB"}], ids=str
)
def test_rows_are_not_read_one_by_one(rows, options, monkeypatch):
    reads, read = [], StoreReader.read
    monkeypatch.setattr(StoreReader, "read", lambda *a: (reads.append(a), read(*a))[1])
    epoch_indices(rows, 2048, workers=0, **options)
    assert len(reads) < 500


def test_files_maps_and_tensors_pack_alike_and_unpack_to_npy(rows, tmp_path):
    unpack(open_pack(rows), out := tmp_path / "out")
    assert np.array_equal(np.load(out / "x.npy"), X)
    sources = [
        (out / "x.npy", str(out / "y.npy")),
        (np.load(out / "x.npy", "r"), torch.tensor(Y).long()),
    ]
    for number, source in enumerate(sources):
        data = fb.pack(source, tmp_path / str(number))
        assert np.array_equal(data.labels, Y)
        assert (data.classes[-1], data.key(7), data[-1][1]) == ("9", "7", 9)
        assert (
            read_files(tmp_path / str(number))["shard-00001.tar"]
            == (rows / "shard-00001.tar").read_bytes()
        )


def test_targets_that_are_not_classes_keep_their_dtype(tmp_path):
    data = fb.pack((X[:5, 0], X[:5, :2].astype(">f8"), Y[:5] > 0), tmp_path / "pack")
    (batch,) = fb.Loader(data, 5, output="numpy")
    assert [(part.dtype.name, part.shape) for part in batch] == [
        ("float32", (5,)),
        ("float64", (5, 2)),
        ("bool", (5,)),
    ]
    assert (data.classes, data[3][0]) == ([], X[3, 0])
    assert np.array_equal(batch[1], X[:5, :2])


def test_arrays_of_images_take_transforms(tmp_path):
    images = np.stack([picture(8, 9, seed) for seed in range(4)])
    data = fb.pack((images, [0, 1, 0, 1]), tmp_path / "pack")
    ((x, y),) = fb.Loader(data, 4, transform=T.RandomHorizontalFlip(1), output="numpy")
    assert np.array_equal(x, images[:, :, ::-1].transpose(0, 3, 1, 2))
    assert y.tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("memory", [None, 900_000])
def test_a_damaged_row_is_named_or_skipped(memory, tmp_path):
    fb.pack((X[:400], Y[:400]), pack := tmp_path / "pack")
    flip_byte(pack / "shard-00000.tar", 30_000)
    (fault,) = verify(pack)[1]
    with pytest.raises(DataError, match=f"Sample {fault.key} in .* is damaged"):
        epoch_indices(pack, memory=memory, workers=1)
    with pytest.warns(ForebayWarning):
        loaded = np.concatenate(epoch_indices(pack, memory=memory, workers=1, on_error="skip"))
    assert set(range(400)) - set(loaded) == {int(fault.key)}


def test_changed_arrays_are_noticed_and_wrong_ones_refused(tmp_path):
    fb.pack((X[:9], Y[:9]), tmp_path / "pack")
    with pytest.raises(UsageError, match="changed since"):
        fb.pack((X[1:10], Y[:9]), tmp_path / "pack")
    with pytest.raises(UsageError, match=r"equally long, and have \[8, 9\]"):
        fb.pack((X[:9], Y[:8]), tmp_path / "other")


def test_bytes_of_any_length_come_back(tmp_path):
    samples = [(np.random.default_rng(n).bytes(n), n % 2) for n in (3, 2, 0, 9_000_000)]
    data = fb.pack(samples, tmp_path / "pack")
    assert list(data) == samples
    ((x, y),) = fb.Loader(data, 4)
    assert list(zip(x, y.tolist(), strict=True)) == samples


def test_a_sequence_may_hold_arrays_of_any_shape_numbers_and_text(tmp_path):
    data = fb.pack([(np.ones((n, 2), "i2"), n / 2, "é" * n) for n in range(3)], tmp_path / "pack")
    ((x, y, text),) = fb.Loader(data, 3)
    assert [(part.shape, part.dtype) for part in x] == [((n, 2), torch.int16) for n in range(3)]
    assert (y.tolist(), text) == ([0, 0.5, 1], ["", "é", "éé"])


def test_a_sequence_of_small_equal_samples_is_stored_as_rows(tmp_path):
    data = fb.pack(
        torch.utils.data.TensorDataset(torch.tensor(X[:300]), torch.tensor(Y[:300])),
        tmp_path / "pack",
    )
    assert data.nbytes < 1.1 * X[:300].nbytes
    assert np.array_equal(next(iter(fb.Loader(data, 300)))[0], X[:300])


def test_a_tuple_of_lists_is_fields_and_a_list_of_numbers_one_value(tmp_path):
    data = fb.pack(([[1, 2, 3], [4], [5, 6]], [0, 1, 0]), tmp_path / "pairs")
    assert [(x.tolist(), y) for x, y in data] == [([1, 2, 3], 0), ([4], 1), ([5, 6], 0)]
    assert [x.tolist() for x in fb.pack([[1, 2, 3], [4]], tmp_path / "tokens")] == [[1, 2, 3], [4]]
    assert list(fb.pack(["hello", "world"], tmp_path / "text")) == ["hello", "world"]


def test_deep_pillow_images_keep_their_values(tmp_path):
    values = np.array([[300, 60000]], np.uint16)
    assert np.array_equal(fb.pack([(Image.fromarray(values), 0)], tmp_path / "pack")[0][0], values)


def test_an_array_with_many_channels_is_mirrored_and_not_reordered():
    x = X[:32, :32, None] * np.arange(8, dtype=np.float32)
    ((found, _),) = fb.Loader([(x, 0)], transform=T.RandomHorizontalFlip(1))
    assert np.array_equal(found[0].permute(1, 2, 0), x[:, ::-1])


def test_a_sample_unlike_the_others_is_named(tmp_path):
    with pytest.raises(DataError, match=r"Sample 1 holds \(text, array\), where the first"):
        fb.pack([(b"a", 0), ("b", 1)], tmp_path / "pack")
