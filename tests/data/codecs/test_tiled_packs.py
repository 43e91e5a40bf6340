import io
import tracemalloc

import fsspec
import numpy as np
import pytest
from making import (
    ROOT,
    encoded,
    flip_byte,
    index_table,
    picture,
    pillow,
    read_files,
    write_files,
    write_tar,
)
from PIL import Image

import forebay as fb
from forebay import transforms as T
from forebay.data.codecs.record import Record
from forebay.data.codecs.tiles import TileCodec
from forebay.data.packing.unpacker import unpack
from forebay.data.packing.verifier import verify
from forebay.data.spec import Field
from forebay.data.stores.storage import StoreReader
from forebay.errors import DataError, UsageError

SIZE = 270, 300
PALETTE = bytes(range(30))


def saved(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def with_palette(numbers):
    (image := Image.fromarray(numbers)).putpalette(PALETTE)
    return saved(image)


def samples(kinds):
    for number, kind in enumerate(kinds):
        pixels = picture(*SIZE, number)
        image = encoded(pixels[..., 0], "PNG") if kind == "grey" else encoded(pixels, kind)
        yield {
            "image": fb.Image(image),
            "mask": fb.Mask(with_palette(pixels[..., 1] // 26)),
            "boxes": fb.Boxes([[20, 20, 250, 240]]),
            "name": kind,
        }


def batches(data, steps, **options):
    with fb.Loader(data, 2, transform=steps, output="numpy", seed=1, **options) as loader:
        return [(batch["image"].copy(), batch["mask"].copy()) for batch in loader]


def assert_load_alike(data, plain, steps, **options):
    pairs = zip(batches(data, steps, **options), batches(plain, steps, **options), strict=True)
    for ours, theirs in pairs:
        for got, expected in zip(ours, theirs, strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)


@pytest.fixture(scope="module", params=[("PNG", "grey", "BMP"), ("PNG", "JPEG", "grey")], ids=str)
def packs(request, tmp_path_factory):
    root, source = tmp_path_factory.mktemp("tiles"), list(samples(request.param))
    return fb.pack(source, root / "tiles.fb", tiles=True), fb.pack(source, root / "plain.fb")


@pytest.mark.parametrize(
    "steps",
    [
        None,
        [T.RandomCrop(100), T.RandomHorizontalFlip()],
        [T.RandomResizedCrop(32)],
        [T.RandomCrop(280, padding=30)],
        [T.RandomIoUCrop(), T.Resize((20, 20))],
        [T.RandomCrop(50), lambda sample: sample],
    ],
)
def test_tiles_load_as_their_files_do(packs, steps):
    assert_load_alike(*packs, steps, shuffle=True, epoch_size=8)


def test_tiles_that_were_not_read_ahead_are_read_when_needed(packs, monkeypatch):
    monkeypatch.setattr("forebay.loader.producers.tiles._MOST_READ_AHEAD", 0)
    assert_load_alike(*packs, T.RandomCrop(200))


def test_the_last_piece_takes_the_remaining_rows(packs, monkeypatch):
    monkeypatch.setattr("forebay.loader.producers.tiles._MOST_PIECES", 2)
    assert_load_alike(*packs, T.RandomCrop((265, 40)))


def test_packs_with_and_without_tiles_join(packs):
    tiles, plain = packs
    for parts in ([tiles, plain], [plain, tiles]):
        assert_load_alike(fb.concat(parts), fb.concat([plain, plain]), T.RandomCrop(64))


def test_unpacking_gives_back_pixels_palettes_and_jpegs(packs, tmp_path):
    for data, name in zip(packs, "ab", strict=True):
        unpack(data._store, tmp_path / name)
    ours, theirs = (
        {str(path).rsplit(".", 1)[0]: content for path, content in read_files(folder).items()}
        for folder in (tmp_path / "a", tmp_path / "b")
    )
    assert ours.keys() == theirs.keys()
    for name, content in theirs.items():
        if name.endswith("mask"):
            assert bytes(Image.open(io.BytesIO(ours[name])).getpalette()) == PALETTE
        if name.endswith(("image", "mask")) and not content.startswith(b"\xff\xd8"):
            assert np.array_equal(pillow(ours[name]), pillow(content))
        else:
            assert ours[name] == content


def test_every_kind_of_file_has_the_value_that_it_has_without_tiles(tmp_path):
    pixels, exif = picture(20, 30), Image.Exif()
    exif[0x112], grey = 6, pixels[..., 0]
    image = Image.fromarray(pixels)
    pairs = [
        (saved(image.quantize(9)), saved(Image.fromarray(grey > 99))),
        (saved(image.convert("RGBA")), saved(Image.fromarray(grey * np.uint16(257)))),
        (saved(image, "WEBP", lossless=True), saved(Image.fromarray(grey - np.int32(99)), "TIFF")),
        (saved(image, exif=exif), saved(image, exif=exif)),
        (saved(image, "WEBP"), encoded(grey)),
    ]
    source = [{"image": fb.Image(a), "mask": fb.Mask(b)} for a, b in pairs]
    data, plain = (fb.pack(source, tmp_path / str(tiles), tiles=tiles) for tiles in (True, False))
    for name in ("image", "mask"):
        assert index_table(tmp_path / "True")[f"{name}.tile_version"].to_pylist() == [1] * 4 + [0]
    unpack(data._store, tmp_path / "out")
    for number, (ours, theirs) in enumerate(zip(data, plain, strict=True)):
        for name in ours:
            np.testing.assert_array_equal(ours[name], theirs[name], strict=True)
        (mask,) = (tmp_path / "out").glob(f"*{number}.mask.*")
        assert np.array_equal(Image.open(mask), theirs["mask"])
        assert_load_alike(data.subset([number]), plain.subset([number]), T.RandomCrop(9))


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    pixels = np.random.default_rng(0).integers(256, size=(1024, 1024, 3), dtype=np.uint8)
    root = write_files(tmp_path_factory.mktemp("large") / "in", {"a/1.bmp": encoded(pixels, "BMP")})
    fb.pack(root, root.with_name("tiles.fb"), tiles=True)
    return root, pixels


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_crop_reads_only_its_tiles(large, is_remote, monkeypatch):
    (root, pixels), lengths, read = large, [], StoreReader.read
    path = root.with_name("tiles.fb")
    if is_remote:
        fsspec.filesystem("memory").put(str(path), path := "memory://large.fb", recursive=True)

    def counted(reader, number, offset, length, *rest):
        lengths.append(length)
        return read(reader, number, offset, length, *rest)

    monkeypatch.setattr(StoreReader, "read", counted)
    data = fb.open(path)
    with fb.Loader(data, transform=T.CenterCrop(100), output="numpy") as loader:
        monkeypatch.setattr(type(data._store), "fetch", None)
        ((x, _),) = loader
    assert np.array_equal(x[0].transpose(1, 2, 0), pixels[462:562, 462:562])
    assert 2 * 128 * 128 * 3 < max(lengths) < 2.1 * 128 * 128 * 3


def test_a_damaged_tile_is_named_and_spoils_only_its_own_crops(large, tmp_path, monkeypatch):
    data = fb.pack(large[0], pack := tmp_path / "pack", tiles=True)
    monkeypatch.setattr("forebay.data.stores.pack._PART_BYTES", 1 << 20)
    assert verify(pack) == (1, [])
    flip_byte(pack / "shard-00000.tar", 9000)
    assert len(list(fb.Loader(data, transform=T.CenterCrop(100), output="numpy"))) == 1
    with pytest.raises(DataError, match=r"a/1\.bmp .* a tile does not match its checksum"):
        list(fb.Loader(data, output="numpy"))
    assert [fault.key for fault in verify(pack)[1]] == ["a/1.bmp"]


def test_the_packer_recommends_tiles_only_where_they_help(large, folder, tmp_path, capsys):
    cases = [(large[0], {}), (large[0], {"tiles": True}), (large[0], {"copy": False}), (folder, {})]
    for number, (source, options) in enumerate(cases):
        fb.pack(source, tmp_path / str(number), **options)
        assert ("tiles=True" in capsys.readouterr().err) == (number == 0)


def test_tiles_that_cannot_take_effect_are_refused(large, tmp_path):
    with pytest.raises(UsageError, match="tiles= changes the bytes"):
        fb.pack(large[0], tmp_path / "a", tiles=True, copy=False)
    with pytest.raises(UsageError, match="these samples have none"):
        fb.pack(["text"], tmp_path / "b", tiles=True)
    with pytest.raises(UsageError, match="tiles=True, not False"):
        fb.pack(large[0], large[0].with_name("tiles.fb"), update=True)


def test_an_update_keeps_the_tiles_of_old_samples(tmp_path):
    files = {f"a/{n}.png": encoded(picture(130, 100 + 20 * n, n), "PNG") for n in range(4)}
    root = write_files(tmp_path / "in", dict(list(files.items())[1:]))
    fb.pack(root, tmp_path / "pack", tiles=True)
    write_files(root, {"a/0.png": files["a/0.png"]})
    data = fb.pack(root, tmp_path / "pack", tiles=True, update=True)
    for (x, _), file in zip(data, files.values(), strict=True):
        assert np.array_equal(x, pillow(file))


def test_a_tar_is_unpacked_under_its_own_names(tmp_path):
    members = {"0.png": encoded(picture(9, 9), "PNG"), "0.cls": b"1"}
    data = fb.pack(write_tar(tmp_path / "in.tar", members), tmp_path / "pack", tiles=True)
    unpack(data._store, out := tmp_path / "out")
    assert sorted(path.name for path in out.iterdir()) == sorted(members)
    assert np.array_equal(pillow(out / "0.png"), picture(9, 9))


def test_a_large_picture_is_packed_without_being_held(tmp_path, monkeypatch):
    monkeypatch.setattr("forebay.data.codecs.spilled._MOST_IN_MEMORY", 1 << 16)
    random, record = np.random.default_rng(0), Record(0, None, tmp_path)
    strips = (random.integers(256, size=(50, 1000), dtype=np.uint8) for _ in range(160))
    tracemalloc.start()
    try:
        TileCodec.add_tiles(record, Field("x", ""), (8000, 1000), np.uint8, strips)
        record.finish(True)
        record.checksum_of(*record.pieces)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3_000_000 < 8_000_000 < record.length


@pytest.mark.parametrize("others", [{}, {"image": fb.Image(picture(300, 70)), "name": "a"}])
def test_a_large_record_is_unpacked_in_parts(others, tmp_path, monkeypatch):
    bands = np.random.default_rng(0).integers(-999, 999, (300, 70, 5), np.int16)
    data = fb.pack([{"bands": fb.Raster(bands), **others}], tmp_path / "pack", tiles=True)
    monkeypatch.setattr("forebay.data.stores.pack._PART_BYTES", 10_000)
    out = tmp_path / "out"
    assert unpack(data._store, out) == 1 + len(others)
    np.testing.assert_array_equal(np.load(out / "0.bands.npy"), bands, strict=True)
    if others:
        assert np.array_equal(pillow(out / "0.image.png"), picture(300, 70))


def test_tiles_of_version_1_hold_their_samples():
    (sample,) = fb.open(ROOT / "tests/fixtures/tiles-v3.fb")
    assert np.array_equal(sample["image"], np.arange(3 * 130 * 3).reshape(3, 130, 3) % 251)
    assert np.array_equal(sample["mask"], np.arange(3 * 130).reshape(3, 130) * 100)
    assert np.array_equal(sample["depth"], np.arange(3 * 130 * 2).reshape(3, 130, 2) / -4)
