"""The kernel that splices whole records gives the bytes that were packed, or leaves the record."""

import numpy as np
import pytest

from forebay._system.arrays import allocate
from forebay._system.reading import PAGE, File
from forebay.data.codecs import references
from forebay.data.codecs.record import Record
from forebay.data.codecs.references import KEPT
from forebay.data.files.origin import Coding, Origin, sourced
from forebay.data.stores import spliced
from forebay.data.stores.sharded import ShardFiles
from forebay.data.stores.source_files import SourceRoot
from forebay.data.stores.spliced import Layout, SplicedFile

RECORDS, ALL_HOT = 12, 1 << 40


class Packed:
    """Records whose members are kept, are whole files, or lie in one of three shared files."""

    def __init__(self, folder):
        random, self.shard, self.records = np.random.default_rng(0), bytearray(), []
        self.folder, rows = folder, []
        for number in range(RECORDS):
            (record := Record(number, folder)).add("cls", b"1")
            for member in range(number % 4):
                record.add("bin", self._member(random, f"{number}-{member}"))
            self.records.append(content := b"".join(record.pieces))
            kept = b"".join(record.kept())
            rows.append((0, len(self.shard), len(kept), len(content), number))
            self.shard += kept
        (folder / "shard-00000.tar").write_bytes(self.shard)
        names, dtypes = ("shard", "offset", KEPT, "length", "stored"), "BIHIB"
        self.columns = dict(zip(names, map(np.array, zip(*rows, strict=True), dtypes), strict=True))
        lengths = self.columns["length"].astype(np.int64)
        self.starts = np.append(0, (-(-lengths // PAGE) * PAGE).cumsum())
        starts, zeros = self.starts[:-1], np.zeros_like(lengths)
        self.spans = np.stack([zeros, starts, lengths, starts, self.starts[1:], zeros], axis=1)

    def _member(self, random, name):
        value = random.bytes(random.choice([100, 5000, 300_000]))
        if random.random() < 0.4:
            (path := self.folder / name).write_bytes(value)
            return sourced(value, Origin(path, 0, len(value), Coding.WHOLE))
        with open(path := self.folder / f"shared{random.integers(3)}", "ab") as file:
            file.write(b"gap")
            origin = Origin(path, file.tell(), len(value))
            file.write(value)
        return sourced(value, origin)

    def reader(self):
        """The kernel, after plain reads have opened the shard and the shared files."""
        shards = ShardFiles(self.folder, [len(self.shard)], None)
        file = SplicedFile(Layout(shards, SourceRoot(self.folder, None), self.columns, self.starts))
        read = file.many_reader()
        file.read(0, allocate(file.size).data)
        return read

    def spliced(self, read, hot_bytes=ALL_HOT):
        """The records that the kernel has read, by number."""
        memory, done = allocate(int(self.starts[-1]) + PAGE), np.zeros(RECORDS, bool)
        cached, uncached, _ = read(0, hot_bytes, self.spans, memory, done)
        is_hot = self.spans[:, 1] + self.spans[:, 2] <= hot_bytes
        assert [cached, uncached] == [self.spans[done & at, 2].sum() for at in (is_hot, ~is_hot)]
        found = [memory[start:][:length].tobytes() for start, length in self.spans[:, 1:3]]
        assert np.count_nonzero(memory) == sum(len(data) - data.count(0) for data in found)
        return {number: found[number] for number in np.flatnonzero(done).tolist()}


def has_direct_reads(path):
    try:
        File(path).direct_descriptor()
    except OSError:
        return False
    return True


@pytest.mark.parametrize("most_open", [1, 8])
@pytest.mark.parametrize("hot_bytes", [0, 1_000_000, ALL_HOT])
def test_every_record_is_read_in_one_call(hot_bytes, most_open, tmp_path, monkeypatch):
    monkeypatch.setattr(spliced, "most_open", lambda: most_open)
    packed = Packed(tmp_path)
    if hot_bytes != ALL_HOT and not has_direct_reads(tmp_path / "shard-00000.tar"):
        pytest.skip("This file system has no direct reads.")
    assert packed.spliced(packed.reader(), hot_bytes) == dict(enumerate(packed.records))


def test_a_file_that_has_grown_or_gone_leaves_only_its_record(tmp_path):
    read = (packed := Packed(tmp_path)).reader()
    whole = sorted(tmp_path.glob("[0-9]*-*"))
    whole[0].write_bytes(whole[0].read_bytes() + b"more")
    whole[-1].unlink()
    spoiled = {int(path.name.split("-")[0]) for path in (whole[0], whole[-1])}
    assert set(packed.spliced(read)) == set(range(RECORDS)) - spoiled


def test_a_name_that_climbs_is_never_opened(tmp_path, monkeypatch):
    monkeypatch.setattr(references, "name_under", lambda root, file: f"../{root.name}/{file.name}")
    monkeypatch.setattr(spliced, "most_open", lambda: 1)
    packed = Packed(tmp_path)
    assert list(packed.spliced(packed.reader())) == [0, 4, 8]  # These have no references.


def test_a_damaged_table_spoils_no_other_record(tmp_path):
    read, random = (packed := Packed(tmp_path)).reader(), np.random.default_rng(1)
    for _ in range(60):
        victim, damaged = int(random.integers(RECORDS)), packed.shard.copy()
        at = random.integers(min(packed.columns[KEPT][victim], 150))
        damaged[int(packed.columns["offset"][victim] + at)] ^= 1 << int(random.integers(8))
        with open(tmp_path / "shard-00000.tar", "r+b") as file:
            file.write(damaged)
        found = packed.spliced(read) | {victim: packed.records[victim]}
        assert found == dict(enumerate(packed.records))
