"""Cells that could be read in several ways give the right features, or an error that names them."""

import gzip
import tracemalloc

import numpy as np
import pytest

from forebay.data.tables.encoder import RowEncoder
from forebay.data.tables.inference import infer
from forebay.data.tables.schema import Given
from forebay.data.tables.table import Table
from forebay.errors import DataError, ForebayWarning

AMOUNTS = [(n * 37 % 101 - 50) * 1.25 for n in range(60)]


@pytest.fixture
def table(tmp_path):
    def make(**columns):
        rows = [columns, *zip(*columns.values(), strict=True)]
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.tsv"
        path.write_text("".join("\t".join(map(str, row)) + "\n" for row in rows), "utf-8")
        return Table(path, 0)

    return make


@pytest.fixture
def spec_of(table):
    def make(cells, given=None):
        saved = table(x=cells, z=[n % 3 for n in range(len(cells))], y=("ab" * 99)[: len(cells)])
        return infer(saved, given or Given(), "y", {})

    return make


def features(table, spec):
    return np.concatenate([part.x for part in RowEncoder(spec, {}).encode(table, labelled=False)])


@pytest.mark.parametrize("negative", ["{:.2f}-", "\u2013{:.2f}"])
def test_other_ways_to_write_a_minus(negative, spec_of):
    assert spec_of([negative.format(-x) if x < 0 else x for x in AMOUNTS]) == spec_of(AMOUNTS)


@pytest.mark.parametrize("rows", [12, 60])
@pytest.mark.parametrize(
    "form", ["{} kg", "USD {}", "{}°C", "{:.0f}km", "{:.0f} sq ft", "<{}", "R$ {}", "{}B", "{} CR"]
)
def test_amounts_with_units_are_refused_unless_they_are_declared(form, rows, spec_of):
    cells = [form.format(x) for x in AMOUNTS[:rows]]
    with pytest.raises(DataError, match=r"line 2, column x: .* is an amount"):
        spec_of(cells)
    schema = {"x": "discrete", "z": "numeric", "y": "discrete"}
    assert spec_of(cells, Given(schema)).schema == schema


@pytest.mark.parametrize("word", ["unknown", "inf", "#DIV/0!"])
def test_a_common_word_among_amounts_is_refused(word, spec_of):
    with pytest.raises(DataError, match=f"line 42, column x: '{word}' is not a number"):
        spec_of(AMOUNTS[:40] + [word] * 40)


@pytest.mark.parametrize(
    "form",
    ["{}.jpg", "{} Elm St", "A{}", "{}C", "{}XY", "10.0.0.{}", "+1 555 01{}", "{}th", "{}@a.org"],
)
def test_codes_are_not_amounts(form, spec_of):
    assert spec_of([form.format(n) for n in range(100, 160)]).schema["x"] == "discrete"


@pytest.mark.parametrize("names", [["36 months", "60 months"], ["1", "2", "many"]])
def test_a_few_numbers_that_repeat_are_categories(names, spec_of):
    assert spec_of(names * 20).metadata["x"]["entries"] == names


def test_padded_decimals_are_codes_unless_they_are_amounts_of_one_width(table, spec_of):
    codes = ["008.45", "038.9", "250.0", "250.00"]
    spec = spec_of(codes * 5)
    assert spec.metadata["x"]["entries"] == codes
    assert features(table(x=codes, z=[1] * 4), spec)[:, 0].tolist() == [0, 1, 2, 3]
    assert spec_of([f"{abs(x):07.2f}" for x in AMOUNTS]) == spec_of(list(map(abs, AMOUNTS)))


@pytest.mark.parametrize(
    ("label_map", "classes", "y"),
    [({"NA": "NA"}, ["EU", "NA", "SA"], [0, 1, 2] * 4), ({"NA": ""}, ["EU", "SA"], [0, 1] * 4)],
)
@pytest.mark.filterwarnings("ignore:Left out 4 rows")
def test_a_label_map_says_whether_na_is_a_class(label_map, classes, y, table):
    saved = table(x=AMOUNTS[:12], y=["EU", "NA", "SA"] * 4)
    with pytest.raises(DataError, match="line 3, column y: 'NA' may be a class"):
        infer(saved, Given(), "y", {})
    spec = infer(saved, Given(), "y", label_map)
    (encoded,) = RowEncoder(spec, label_map).encode(saved, labelled=True)
    assert (spec.classes, encoded.y.tolist()) == (classes, y)


@pytest.mark.parametrize(
    ("trained", "respelled"),
    [
        (["family_plan", "plus"], ["Family plan", "plus."]),
        (["01234", "56789"], ["1234", "56789.0"]),
        (["False", "True"], ["0", "yes"]),
    ],
)
def test_prediction_recognises_other_spellings(trained, respelled, table, spec_of):
    found = features(table(x=[*respelled, "new"], z=[1] * 3), spec_of(trained * 9))
    assert found[:, 0].tolist() == [0, 1, 2]


def test_new_categories_predict_and_numbers_in_their_place_do_not(table, spec_of):
    spec = spec_of(["basic", "plus"] * 9)
    with pytest.warns(ForebayWarning, match="count as unknown"):
        assert features(table(x=["gold"], z=[1]), spec)[0, 0] == 2
    with pytest.raises(DataError, match="line 2, column x: '0' is a number"):
        features(table(x=[0, 1], z=[1, 2]), spec)


def test_prediction_refuses_columns_that_changed_places(table):
    spec = infer(table(p="uv" * 6, q="rst" * 4, y=AMOUNTS[:12]), Given(), "y", {})
    with pytest.raises(DataError, match="belongs to another column"):
        features(table(p="rs", q="uv"), spec)


def test_prediction_refuses_day_numbers_and_totals(table, spec_of):
    spec = spec_of([f"2021-01-{day:02}" for day in range(1, 29)])
    with pytest.raises(DataError, match="line 2, column x: '44201' is not a date"):
        features(table(x=[44201, 44202], z=[1, 2]), spec)
    with pytest.raises(DataError, match="line 5 holds the totals"):
        features(
            table(note=[*"abc", "Total"], x=[1.5, 2, 4, 7.5], z=[1, 1, 2, 4]), spec_of(AMOUNTS)
        )


def test_the_metadata_settles_the_order_of_day_and_month(spec_of):
    given = Given(metadata={"x": {"order": "day-first"}})
    found = spec_of([f"{day}/1/2021" for day in range(1, 13)], given)
    assert found.features == spec_of([f"2021-01-{day}" for day in range(1, 13)]).features


def test_too_many_columns_are_refused(tmp_path):
    (tmp_path / "t.csv").write_text("Title\n" + ("1," * 100_000 + "1\n") * 2)
    with pytest.raises(DataError, match="limit of 100,000 columns"):
        infer(Table(tmp_path / "t.csv", 0), Given(), "2", {})


@pytest.mark.long
@pytest.mark.parametrize("rows", [2, 50_000])
def test_an_open_quote_before_many_lines_takes_little_memory(rows, tmp_path):
    text = b"x,y\n" + b"1,a\n2,b\n" * rows + b'3,"' + b"\n" * 40_000_000
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(text, 1))
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match="quotation mark is not closed"):
            infer(Table(tmp_path / "t.csv.gz", 0), Given(), "y", {})
        assert tracemalloc.get_traced_memory()[1] < 600e6
    finally:
        tracemalloc.stop()
