import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

import forebay as fb
from forebay.errors import DataError, ForebayWarning, UsageError


def jpeg(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (64, 80, 3), np.uint8)
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=95)
    return buffer.getvalue()


SAMPLES = {
    "rows": [(np.full(3, n, np.float32), n % 3) for n in range(50)],
    "text": [{"text": "a" * n, "score": n / 2} for n in range(50)],
    "marks": [
        {"image": fb.Image(jpeg(n)), "boxes": fb.Boxes([[0, 0, n, 9]]), "label": n % 2}
        for n in range(20)
    ],
}


@pytest.mark.parametrize("kind", SAMPLES)
def test_a_generator_gives_the_pack_that_its_list_does(tmp_path, kind):
    fb.pack(SAMPLES[kind], tmp_path / "list.fb")
    fb.pack(iter(SAMPLES[kind]), tmp_path / "once.fb")
    with ThreadPoolExecutor(2) as executor:
        fb.pack(iter(SAMPLES[kind]), tmp_path / "tasks.fb", executor=executor)
    for path in (tmp_path / "list.fb").iterdir():
        for name in ("once.fb", "tasks.fb"):
            assert (tmp_path / name / path.name).read_bytes() == path.read_bytes()
    assert len(fb.pack(iter(SAMPLES[kind]), tmp_path / "once.fb")) == len(SAMPLES[kind])
    with pytest.raises(UsageError, match="another source"):
        fb.pack(iter(SAMPLES[kind][1:]), tmp_path / "once.fb")


def test_a_reused_buffer_or_file_is_copied_in_time(tmp_path):
    def samples():
        values, path = torch.zeros(2), tmp_path / "frame.jpg"
        for n in range(30):
            path.write_bytes(jpeg(n))
            yield {"image": fb.Image(path), "values": values.fill_(n)}

    for n, sample in enumerate(fb.pack(samples(), tmp_path / "d.fb")):
        assert sample["values"].tolist() == [n, n]
        assert np.array_equal(sample["image"], Image.open(io.BytesIO(jpeg(n))))


def test_an_iterable_data_set_of_opened_photos_keeps_their_bytes(tmp_path):
    class Photos(torch.utils.data.IterableDataset):
        def __len__(self):
            return 99

        def __iter__(self):
            return ((Image.open(io.BytesIO(jpeg(n))), n) for n in range(3))

    data = fb.pack(Photos(), tmp_path / "d.fb", classes=["a", "b", "c"])
    assert data.labels.tolist() == [0, 1, 2]
    assert jpeg(1) in (tmp_path / "d.fb" / "shard-00000.tar").read_bytes()
    assert fb.pack(Photos(), tmp_path / "small.fb", resize=32)[0][0].shape == (32, 40, 3)


def test_a_bad_sample_stops_the_reading_at_once_or_is_skipped(tmp_path):
    read = []

    def samples():
        for n in range(200):
            read.append(n)
            yield fb.Image(b"<html>" if n == 2 else jpeg(0)), 0

    with pytest.raises(DataError, match="Sample 2 has the image x, which"):
        fb.pack(samples(), tmp_path / "d.fb", workers=1)
    assert len(read) < 20
    with pytest.warns(ForebayWarning, match="1 bad sample"):
        assert len(fb.pack(samples(), tmp_path / "d.fb", on_error="skip")) == 199


def test_the_generators_own_error_is_never_skipped_and_says_what_is_kept(tmp_path):
    with pytest.raises(ZeroDivisionError, match=r"read 3 samples. None of them is kept"):
        fb.pack((1 / n for n in (3, 2, 1, 0)), tmp_path / "d.fb", on_error="skip")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (iter(()), "read only once"),
        ({1, 2}, "no stable order"),
        (torch.utils.data.DataLoader([1, 2]), "gives batches"),
        (iter([__file__]), "names of files"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, source, message):
    with pytest.raises(UsageError, match=message):
        fb.pack(source, tmp_path / "d.fb")


def test_a_pillow_mask_keeps_its_class_numbers(tmp_path):
    photo, mask = Image.new("RGB", (8, 8)), Image.new("P", (8, 8), 3)
    mask.putpalette(range(12))
    data = fb.pack(iter([{"image": photo, "mask": mask}]), tmp_path / "d.fb")
    assert data[0]["mask"].tolist() == [[3] * 8] * 8
    assert fb.pack(iter([(photo, mask)]), tmp_path / "e.fb")[0][1].tolist() == [[3] * 8] * 8
