"""Work under the GIL is done for many samples at once, and that changes no result."""

import time

import numpy as np
import pytest
from making import encoded, picture

import forebay as fb
from forebay import transforms as T
from forebay._system.reading import File
from forebay.loader.producers.records import RecordProducer
from forebay.loader.threads import CpuClock

SAMPLES = 200


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    image, corners = encoded(picture(32, 40)), np.random.default_rng(0).uniform(0, 15, (SAMPLES, 2))
    samples = [{"x": fb.Image(image), "boxes": fb.Boxes([[*at, *at + 12]])} for at in corners]
    return fb.pack(samples, tmp_path_factory.mktemp("boxes") / "pack")


def boxes(data, batch_size, workers):
    options = {"shuffle": True, "output": "numpy", "workers": workers}
    with fb.Loader(data, batch_size, transform=T.RandomIoUCrop(), **options) as loader:
        return [rows.tolist() for batch in loader for rows in batch["boxes"]]


def test_draws_from_boxes_are_the_same_however_many_reads_they_span(data, monkeypatch):
    expected, prepare, parts = boxes(data, 1, 0), RecordProducer.prepare, []

    def counted(producer, indices, keys, records):
        parts.append(len(records))
        return prepare(producer, indices, keys, records)

    monkeypatch.setattr(RecordProducer, "prepare", counted)
    with fb.Loader(data, 7, shuffle=True, transform=T.RandomIoUCrop(), workers=0) as loader:
        pipeline = loader._engine.pipeline_at(0, 0)
        pipeline._tasks.top_up()
        while pipeline._tasks.reads:
            pipeline._fetch(*pipeline._tasks.reads.popleft(), pipeline._caller)
        loader._engine.waiting_at = 0, 0
        assert [rows.tolist() for batch in loader for rows in batch["boxes"]] == expected
    assert max(parts) > 1
    assert boxes(data, 7, 2) == expected


def test_cached_records_are_not_read_one_by_one_in_python(data, monkeypatch):
    read, calls = File.read, []
    monkeypatch.setattr(File, "read", lambda *given: calls.append(1) or read(*given))
    assert len(boxes(data, 4, 0)) == SAMPLES
    assert len(calls) < SAMPLES / 10


def test_a_cpu_clock_is_read_rarely_and_misses_little(monkeypatch):
    now = 0.0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    monkeypatch.setattr(time, "thread_time", lambda: now / 2)
    clock, readings = CpuClock(), []
    for step in range(1, 2001):
        now = step / 100
        readings.append(clock.newly_used())
        assert 0.94 * now / 2 <= sum(readings) <= now / 2 + 1e-9
    assert np.count_nonzero(readings) < 150
