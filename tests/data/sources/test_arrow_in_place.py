import functools
import io
import itertools
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import forebay as fb
from forebay import transforms as T
from forebay._system.reading import File
from forebay.data.files import room
from forebay.data.sources.arrow import in_place
from forebay.data.sources.arrow.places import ChunkSearch
from forebay.data.stores import row_groups
from forebay.errors import BudgetError, DataError, StorageError, UsageError
from forebay.loader.sampling import row_groups as sampling

datasets = pytest.importorskip("datasets")
datasets.disable_progress_bars()


@functools.cache
def picture(seed, side=160, kind="JPEG"):
    pixels = np.random.default_rng(seed).integers(0, 256, (side, side, 3), np.uint8)
    Image.fromarray(pixels).save(buffer := io.BytesIO(), kind, quality=90)
    return buffer.getvalue()


def dataset(files, **image):
    cells = {"image": [file and {"bytes": file, "path": None} for file in files]}
    cells["label"] = [n % 3 for n in range(len(files))]
    features = {"image": datasets.Image(**image), "label": datasets.ClassLabel(names=list("cab"))}
    return datasets.Dataset.from_dict(cells, datasets.Features(features))


def photos():
    return dataset([picture(n % 11) for n in range(14)])


def bitmaps(count):
    """Files that every codec shrinks, and whose first pixel is their number."""
    for number in range(count):
        Image.new("RGB", (24, 24), (number, 0, 0)).save(buffer := io.BytesIO(), "BMP")
        yield buffer.getvalue()


def write(path, data, compression, rows=5, **options):
    path.parent.mkdir(exist_ok=True)
    pq.write_table(data.data.table, path, rows, compression=compression, **options)
    return path


def assert_same(data, original):
    assert len(data) == len(original)
    for (x, y), row in zip(data, original, strict=True):
        assert np.array_equal(x, np.asarray(row["image"].convert("RGB")))
        assert y == row["label"]


def shard_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.tar"))


def batches(data, **options):
    with fb.Loader(data, 4, transform=T.RandomResizedCrop(16), workers=2, **options) as loader:
        return [(x.numpy().tobytes(), y.tolist()) for x, y in loader]


@pytest.mark.parametrize(
    ("compression", "has_dictionary"),
    [("none", False), ("snappy", True), ("lz4", False), ("zstd", True), ("gzip", True)],
)
def test_parquet_in_place_gives_the_batches_of_a_copy(tmp_path, compression, has_dictionary):
    path = write(tmp_path / "a.parquet", photos(), compression, 12, use_dictionary=has_dictionary)
    data = fb.pack(path, tmp_path / "d.fb", copy=False)
    copy = fb.pack(path, tmp_path / "copy.fb")
    assert_same(data, photos())
    assert data.classes == list("cab")
    assert batches(data, shuffle=True) == batches(copy, shuffle=True)
    assert shard_bytes(tmp_path / "d.fb") < 0.1 * shard_bytes(tmp_path / "copy.fb")
    if compression in ("none", "snappy", "lz4"):
        assert not data._store.columns["row_group.bytes"].any()


@pytest.mark.parametrize("form", ["folder", "chosen", "joined", "url", "parquet url"])
def test_hugging_face_files_stay_in_place(tmp_path, form):
    original, saved = photos(), str(tmp_path / "saved")
    source = saved = f"memory:/{saved}" if "url" in form else saved
    if form == "parquet url":
        with fsspec.open(source := f"{saved}/a.parquet", "wb") as file:
            pq.write_table(original.data.table, file, 5, compression="gzip")
    else:
        original.save_to_disk(saved, num_shards=2)
    if form == "chosen":
        chosen = datasets.load_from_disk(saved).shuffle(seed=1).select(range(12))
        source = original = chosen.filter(lambda label: label != 1, input_columns="label")
    elif form == "joined":
        halves = [datasets.load_from_disk(saved).select(r) for r in (range(9, 14), range(2, 9))]
        source = original = datasets.concatenate_datasets(halves)
    assert_same(fb.pack(source, tmp_path / "d.fb", copy=False), original)
    assert shard_bytes(tmp_path / "d.fb") < 2500 * len(original)


def test_paths_in_cells_stay_in_place(tmp_path):
    paths = [tmp_path / "photos" / f"{n % 2}" / f"{n}.jpg" for n in range(6)]
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(picture(number))
    original = datasets.Dataset.from_dict({"image": list(map(str, paths)), "label": [0, 1] * 3})
    original = original.cast_column("image", datasets.Image(mode="RGB"))
    assert_same(fb.pack(original, tmp_path / "d.fb", copy=False), original)
    assert shard_bytes(tmp_path / "d.fb") < 2500 * len(original)


def test_several_columns_and_gaps_in_one_row_group(tmp_path):
    files = list(bitmaps(6))
    notes = [None if n == 2 else b"" if n == 3 else b"note %d" % n * 40 for n in range(6)]
    table = pa.table({"image": files, "more": [{"note": note, "n": 1} for note in notes]})
    pq.write_table(table, path := tmp_path / "a.parquet", 4, compression="gzip")
    options = {"fields": {"note": "more.note", "image": "image"}, "on_error": "skip"}
    with pytest.warns(UserWarning, match="1 bad"), ThreadPoolExecutor(1) as executor:
        data = fb.pack(path, tmp_path / "d.fb", copy=False, executor=executor, **options)
    assert [(s["note"], s["image"][0, 0, 0]) for s in data] == [
        (notes[n], n) for n in (0, 1, 3, 4, 5)
    ]


@pytest.mark.parametrize("seed", range(6))
def test_every_stretch_that_is_found_holds_the_values_bytes(tmp_path, seed):
    random = np.random.default_rng(seed)
    header = random.bytes(600)
    values = [header + random.bytes(random.integers(20_000, 150_000)) for _ in range(10)]
    values = [
        [value, values[0], bytes(9000), value[:40]][random.integers(8) % 4] for value in values
    ]
    stored = pa.compress(b"....".join(values), ("snappy", "lz4")[seed % 2], asbytes=True)
    (path := tmp_path / "pages").write_bytes(stored)
    search = ChunkSearch(File(path), 0, len(stored))
    for value in values:
        done, stretches = 0, search.find(value)
        for start, offset, size in stretches:
            assert done <= start
            assert value[start : (done := start + size)] == stored[offset : offset + size]
        if len(value) > 20_000:
            assert sum(stretch.size for stretch in stretches) > len(value) - 1500


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    """150 samples in two files, in row groups of 7 that must be inflated."""
    folder, data = tmp_path_factory.mktemp("grouped"), dataset(list(bitmaps(150)))
    for part, rows in enumerate((range(80), range(80, 150))):
        write(folder / "data" / f"{part}.parquet", data.select(rows), "snappy", 7)
    return fb.pack(folder / "data", folder / "d.fb", copy=False)


@pytest.fixture
def inflations(monkeypatch):
    """Makes windows of four row groups, and lists each row group that is inflated."""
    done, inflate = [], row_groups._inflate
    monkeypatch.setattr(sampling, "_MOST_IN_WINDOW", 4)
    monkeypatch.setattr(row_groups, "_inflate", lambda *a: (done.append(a[1]), inflate(*a))[1])
    return done


def numbers(batches):
    return [int(n) for x, _ in batches for n in x[:, 0, 0, 0]]


def test_blocks_mix_windows_of_row_groups_and_inflate_each_once(grouped, inflations):
    with fb.Loader(grouped, 5, shuffle="blocks", workers=0) as loader:
        first = numbers(loader)
        assert len(inflations) == 22
        assert "windows of 4 row groups" in str(loader)
        second = numbers(loader)
    assert sorted(first) == sorted(second) == list(range(150))
    assert first != second
    groups = [n // 7 if n < 80 else 12 + (n - 80) // 7 for n in first]
    assert sum(a != b for a, b in itertools.pairwise(groups)) > 80


@pytest.mark.parametrize("shuffle", ["blocks", "rank_blocks"])
def test_resuming_by_row_groups_is_exact(grouped, inflations, shuffle):
    with fb.Loader(grouped, 5, shuffle=shuffle, workers=2) as loader:
        steps = iter(loader)
        before, state = numbers(itertools.islice(steps, 11)), loader.state_dict()
        rest = numbers(steps)
    with fb.Loader(grouped, 5, shuffle=shuffle, workers=1) as resumed:
        resumed.load_state_dict(state)
        assert numbers(resumed) == rest
    assert sorted(before + rest) == list(range(150))


def test_subsets_and_concatenations_go_by_row_groups(grouped, inflations, tmp_path):
    other = fb.pack(dataset(list(bitmaps(170))[150:]), tmp_path / "other.fb")
    data = fb.concat([grouped.subset(range(149, 0, -2)), other])
    expected = [*range(149, 0, -2), *range(150, 170)]
    with fb.Loader(data, 5, shuffle="blocks", workers=0) as loader:
        assert sorted(numbers(loader)) == sorted(expected)
    assert len(inflations) == 22
    with fb.Loader(data, 5, shuffle=False) as loader:
        assert numbers(loader) == expected


def test_orders_that_would_inflate_again_and_again_are_refused(grouped, inflations):
    with pytest.raises(UsageError, match=r'shuffle=True would inflate.*\nPass shuffle="blocks"'):
        fb.Loader(grouped, 5, shuffle=True)
    with pytest.raises(UsageError, match="Leave out weights="):
        fb.Loader(grouped, 5, weights="balanced")
    with pytest.raises(UsageError, match="Sort its indices"):
        fb.Loader(grouped.subset(np.random.default_rng(0).permutation(150)), 5, shuffle=False)


def test_the_budget_counts_row_groups(grouped):
    with pytest.raises(BudgetError, match="for row groups of Parquet"):
        fb.Loader(grouped, 5, shuffle="blocks", memory=300_000)


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_a_changed_file_is_named_and_an_update_takes_it_in(tmp_path, compression):
    files = list(bitmaps(12))
    path = write(tmp_path / "data" / "a.parquet", dataset(files), compression)
    fb.pack(path.parent, tmp_path / "d.fb", copy=False)
    write(path, changed := dataset(files[:3:-1]), compression, 3)
    for index in (0, 11):
        with pytest.raises(DataError, match=r"(?s)a\.parquet, which has changed.*update=True"):
            fb.open(tmp_path / "d.fb")[index]
    assert_same(fb.pack(path.parent, tmp_path / "d.fb", copy=False, update=True), changed)
    moved = path.parent.rename(tmp_path / "moved")
    assert_same(fb.open(tmp_path / "d.fb", root=moved), changed)


def test_what_cannot_stay_in_place_says_why(tmp_path, monkeypatch):
    dataset([picture(0)], mode="L").save_to_disk(tmp_path / "grey")
    path = write(tmp_path / "a.parquet", dataset(list(bitmaps(3))), "gzip")
    monkeypatch.setattr(in_place, "_ROW_GROUPS_A_BUDGET", 1 << 40)
    for source, options, reason in [
        (photos(), {}, "in memory"),
        (tmp_path / "grey", {}, "to the mode"),
        (photos().to_iterable_dataset(), {}, "streamed"),
        (photos().with_transform(dict), {}, "has a transform"),
        (path, {"fields": ["label"]}, "only numbers and text"),
        (path, {}, "smaller row_group_size"),
    ]:
        with pytest.raises(UsageError, match=reason):
            fb.pack(source, tmp_path / "d.fb", copy=False, **options)


def test_a_copy_that_cannot_fit_names_the_way_out(tmp_path, monkeypatch):
    path = write(tmp_path / "a.parquet", photos(), "snappy")
    monkeypatch.setattr(room, "free_bytes", lambda dest: 100_000)
    with pytest.raises(StorageError, match="copy=False"):
        fb.pack(path, tmp_path / "d.fb")
