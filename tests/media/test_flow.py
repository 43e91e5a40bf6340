import lzma
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from making import flow_field, write_files

import forebay as fb
from forebay.media.flow import codec
from forebay.media.flow.flo import read_flo
from forebay.media.flow.wheel import colour_flow
from forebay.media.images import BadMediaError

TWO_BY_THREE = bytes.fromhex("50494548 03000000 02000000") + struct.pack("<12f", *range(12))


def test_a_flo_file_is_interleaved_u_and_v_by_rows():
    assert read_flo(TWO_BY_THREE).tolist() == [[[0, 1], [2, 3], [4, 5]], [[6, 7], [8, 9], [10, 11]]]


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "is empty"),
        (b"HEIP" + TWO_BY_THREE[4:], "big-endian"),
        (b"\x89PNG" + TWO_BY_THREE[4:], "not a .flo file"),
        (TWO_BY_THREE[:-1], "is cut short"),
        (TWO_BY_THREE + b"\0", "is too long"),
        (b"PIEH" + struct.pack("<ii", -3, -2) + TWO_BY_THREE[12:], "gives the size -3×-2"),
    ],
)
def test_a_bad_flo_file_is_refused(data, problem):
    with pytest.raises(BadMediaError, match=problem):
        read_flo(data)


def round_trip(frame, max_error=0):
    data, size = np.array(bytearray(codec.encode(frame, max_error))), frame.shape[:2]
    return codec.decode(data, size, [0, 0, *size], frame.shape[2], frame.dtype)


shapes = st.tuples(st.integers(1, 9), st.integers(1, 40), st.integers(1, 3))


@settings(max_examples=300)
@given(
    shapes.flatmap(
        lambda shape: arrays(
            np.float32, shape, elements=st.floats(width=32) | st.floats(-99, 99, width=32)
        )
    ),
    st.sampled_from([1 / 16, 0.1, 1e-4, 3.0]) | st.floats(1e-40, 1e38),
)
def test_the_bound_holds_for_any_float32_and_odd_values_stay_as_they_are(frame, bound):
    found, ordinary = round_trip(frame, bound), np.abs(frame) <= 1e9
    assert (np.abs(found[ordinary].astype(float) - frame[ordinary]) <= bound).all()
    assert found[~ordinary].tobytes() == frame[~ordinary].tobytes()


@given(shapes, st.sampled_from("?bBhHiIqQefdFD"), st.integers(0, 99))
def test_any_bits_of_any_dtype_come_back(shape, code, seed):
    bits = np.random.default_rng(seed).bytes(int(np.prod(shape)) * np.dtype(code).itemsize)
    assert round_trip(np.frombuffer(bits, code).reshape(shape)).tobytes() == bits


@given(st.integers(0, 29), st.integers(0, 69), st.booleans(), st.sampled_from([0, 0.1]), st.data())
def test_a_box_is_that_part_of_the_whole_frame(top, left, mirror, bound, data):
    flow = flow_field(30, 70)
    flow[5:9, 10:40] = 1e10
    rows, columns = data.draw(st.integers(1, 30 - top)), data.draw(st.integers(1, 70 - left))
    out = np.empty((2, rows, columns), np.float32)
    codec.decode_box(
        np.array(bytearray(codec.encode(flow, bound))), (30, 70), top, left, mirror, out
    )
    expected = round_trip(flow, bound)[top : top + rows, left : left + columns]
    assert np.array_equal(out.transpose(1, 2, 0), expected[:, ::-1] if mirror else expected)


@pytest.mark.parametrize(("name", "unknown"), [("middlebury", True), ("sintel", False)])
def test_real_flow_loads_exactly_or_within_its_bound(name, unknown, public_data, tmp_path):
    data = lzma.decompress((public_data / f"flow/{name}.flo.xz").read_bytes())
    width, height = struct.unpack_from("<ii", data, 4)
    flow = np.frombuffer(data[12:], "<f4").reshape(1, height, width, 2)
    assert (flow > 1e9).any() == unknown
    source = write_files(tmp_path / "source", {"video/1.flo": data})
    assert fb.pack(source, tmp_path / "exact")[0][0].tobytes() == flow.tobytes()
    bounded = fb.pack(source, tmp_path / "bounded", max_error=1 / 16)
    assert np.abs(bounded[0][0] - flow).max() <= 1 / 16
    assert bounded.nbytes < len(data) / 10


def test_the_colour_wheel_is_middleburys():
    right, left, still, unknown = colour_flow(np.array([[[2, -2, 0, 1e10]], [[0, 0, 0, 0]]]))[
        0
    ].tolist()
    assert (right, still, unknown) == ([255, 0, 0], [255, 255, 255], [0, 0, 0])
    assert left == pytest.approx([0, 209, 255], abs=14)
