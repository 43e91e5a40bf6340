import struct

import numpy as np
import pytest

import forebay as fb
from forebay.errors import DataError, UsageError


def write(prefix, dtype, code):
    np.arange(9, dtype=dtype).tofile(f"{prefix}.bin")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 2, 3)
    tables = struct.pack("<2i2q3q", 4, 5, 0, 4 * np.dtype(dtype).itemsize, 0, 1, 2)
    prefix.with_suffix(".idx").write_bytes(header + tables)


@pytest.mark.parametrize(("dtype", "code"), [("uint16", 8), ("int32", 4)])
@pytest.mark.parametrize("name", ["text.bin", "text.idx", "text.*"])
def test_the_index_gives_the_dtype(tmp_path, dtype, code, name):
    write(tmp_path / "text", dtype, code)
    data = fb.tokens(tmp_path / name, length=4)
    assert [y.tolist() for _, y in data] == [[1, 2, 3, 4], [5, 6, 7, 8]]
    assert data.sizes.tolist() == [4, 4]


def test_an_index_that_disagrees_raises(tmp_path):
    write(tmp_path / "text", "int32", 4)
    with pytest.raises(UsageError, match=r"text\.idx says that its tokens are int32"):
        fb.tokens(tmp_path / "text.bin", length=4, dtype="uint16")
    np.arange(8, dtype="int32").tofile(tmp_path / "text.bin")
    with pytest.raises(DataError, match="describes 36 bytes"):
        fb.tokens(tmp_path / "text.bin", length=4)
