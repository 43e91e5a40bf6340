"""Tables in zip files, which are read by the same reader as zips of images."""

import io
import zipfile

import fsspec
import pyarrow as pa
import pyarrow.parquet
import pytest

from forebay.data.tables.table import Table
from forebay.errors import DataError

NUMBERS = [number * 7919 % 100_003 for number in range(150_000)]


def zipped(method):
    parquet, content = io.BytesIO(), io.BytesIO()
    pa.parquet.write_table(pa.table({"x": [5, 6], "y": [1, 1]}), parquet)
    with zipfile.ZipFile(content, "w", method) as archive:
        archive.writestr("a.csv", "x,y\n" + "".join(f"{number},1\n" for number in NUMBERS))
        archive.writestr("b.parquet", parquet.getvalue())
    return content.getvalue()


def column(source):
    chunks = Table(source, 0).chunks(["x", "y"], ["x"])
    return [number for chunk in chunks for number in chunk.numbers("x").tolist()]


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_zip_gives_all_rows_from_a_disk_or_a_url(method, tmp_path):
    (tmp_path / "t.zip").write_bytes(content := zipped(method))
    url, remote = f"memory://{tmp_path.name}/t.zip", fsspec.filesystem("memory")
    remote.pipe(url, content)
    try:
        assert column(tmp_path / "t.zip") == column(url) == [*NUMBERS, 5, 6]
    finally:
        remote.rm(url)


def test_a_changed_byte_in_a_zipped_table_is_found(tmp_path):
    content = zipped(zipfile.ZIP_STORED).replace(b"\n7919,", b"\n7918,", 1)
    (tmp_path / "t.zip").write_bytes(content)
    with pytest.raises(DataError, match="does not match its CRC"):
        column(tmp_path / "t.zip")
