import pytest
from hypothesis import given
from hypothesis import strategies as st

from forebay._system.sizes import format_size, parse_size
from forebay.errors import UsageError


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        ("512MB", 512_000_000),
        ("8GiB", 8 << 30),
        (" 1.5 gb ", 1_500_000_000),
        ("2k", 2000),
        ("7", 7),
        (0, 0),
    ],
)
def test_sizes_are_read_as_people_write_them(text, nbytes):
    assert parse_size("memory", text) == nbytes


@pytest.mark.parametrize("size", ["", "GB", "1,5GB", "-1MB", "8 gigs", -1, 0.5, True, None])
def test_anything_else_is_refused_by_name(size):
    with pytest.raises(UsageError, match="memory"):
        parse_size("memory", size)


@given(st.integers(0, 10**17))
def test_a_size_that_is_rounded_up_parses_to_just_enough(nbytes):
    assert nbytes <= parse_size("size", format_size(nbytes, upwards=True)) <= nbytes * 1.01
