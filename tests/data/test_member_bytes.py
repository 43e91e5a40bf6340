import io
import tarfile

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from forebay.data.codecs.record import tar_header
from forebay.media.npy import write_npy


@given(st.integers(0, 10**10), st.text(max_size=120), st.integers(0, 2**34))
def test_a_members_header_is_tarfiles(number, suffix, size):
    member = tarfile.TarInfo(f"{number:09d}.{suffix}")
    member.size = size
    assert tar_header(number, suffix, size) == member.tobuf(tarfile.GNU_FORMAT, "utf-8")


@given(
    arrays.arrays(
        st.sampled_from(["?", "u1", ">i4", "f4", "c16"]),
        arrays.array_shapes(min_dims=0, min_side=0),
    ),
    st.booleans(),
)
def test_an_array_is_written_as_numpy_saves_it(array, turned):
    np.save(buffer := io.BytesIO(), array := array.T if turned else array)
    assert write_npy(array) == buffer.getvalue()
