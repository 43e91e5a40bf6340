"""Tables as spreadsheets, pandas, R and Spark save them."""

import gzip
import zipfile

import fsspec
import numpy as np
import pandas as pd
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from making import write_files

import forebay as fb
from forebay.data.tables.encoder import RowEncoder
from forebay.data.tables.inference import infer
from forebay.data.tables.schema import Given
from forebay.data.tables.table import Table
from forebay.errors import DataError, ForebayWarning

BODY = "".join(f"{n * 7 % 11}.5,{'uvw'[n % 3]},{'ab'[n % 2]}\n" for n in range(12))
CLEAN = "x,kind,y\n" + BODY
FRAME = pd.DataFrame(
    {"x": np.arange(12) * 7 % 11 + 0.5, "kind": list("uvw") * 4, "y": list("ab") * 6}
)


@pytest.fixture
def table(tmp_path):
    def make(content, name="t.csv"):
        return Table(write_files(tmp_path, {name: content.encode()}) / name, 0)

    return make


def spec_of(table, target="y"):
    return infer(table, Given(), target, {})


def rows(table, spec=None):
    """The stored features and the target of each row."""
    parts = RowEncoder(spec or spec_of(table), {}).encode(table, labelled=True)
    return [row for part in parts for row in np.column_stack([part.x, part.y]).tolist()]


def predicted(table, spec):
    return list(RowEncoder(spec, {}).encode(table, labelled=False))


def numbers(table, name="x"):
    names, _ = table.names([name])
    return np.concatenate([chunk.numbers(name) for chunk in table.chunks(names, [name])])


@pytest.mark.parametrize("target", ["y", "3"])
@pytest.mark.parametrize(
    "content",
    [
        "x,kind,y\n" + BODY.replace("\n", ",\n"),
        "x,kind,y\n" + BODY.replace("\n", ",,\n"),
        "x,kind,y,\n" + BODY,
        "x,kind,y\n" + BODY.replace("\n5.5", "\nx,kind,y\n5.5"),
        "x,kind,y\n" + BODY.replace("\n5.5", '\n\ufeff"X","Kind","Y"\n5.5'),
    ],
    ids=["rows end in a separator", "in two", "the header does", "header again", "with a mark"],
)
def test_headers_that_do_not_line_up_with_the_rows(content, target, table):
    saved = table(content)
    assert rows(saved, spec_of(saved, target)) == rows(table(CLEAN, "clean.csv"))


def test_rs_row_names_are_the_key(table):
    named = "".join(f'"{n * 5 % 12}",{line}\n' for n, line in enumerate(BODY.splitlines()))
    saved = table('"x","kind","y"\n' + named)
    assert rows(saved) == rows(table(CLEAN, "clean.csv"))
    assert predicted(saved, spec_of(saved))[0].keys[:3] == ["0", "5", "10"]


def swallowing(first, second, separator):
    notes = ["plain"] * 3 + [first, "plain", second]
    lines = [separator.join([f"{n}.5", note, "ab"[n % 2]]) for n, note in enumerate(notes)]
    return "\n".join([separator.join(["x", "note", "y"]), *lines, ""])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,y\n" + BODY, "line 1: the header has 2 cells"),
        ("x,kind,y\n" + BODY.replace("\n", ",\n") * 30 + "1,u,a,7\n", "line 362 has more cells"),
        (CLEAN + "x,y,kind\n1,a,u\n", "line 14 is the header again, in another order"),
        (swallowing('"good', 'pipe 16"', "\t"), "line 5: a quotation mark joins 3 lines"),
        (swallowing('"', '"', ","), "line 5: a quotation mark joins 3 lines"),
        (CLEAN + "1,u,a.\n1,u,ab\n", "both 'a' and 'a.'"),
        ("x,y\n1,sea lion\n2,sea_lion\n", "both 'sea lion' and 'sea_lion'"),
        ("x,y\n1,cat\n2,cat\u200b\n", "has both"),
        ("note,x,y\n,10,100.5\n,20,210.5\nTotal,30,311\n", "line 4 holds the totals"),
        ("note,x,y\nTotal,30,311\n,10,100.5\n,20,210.5\n", "line 2 holds the totals"),
        ("n,x,y\n,1,1.5\n,4,2.5\nNorth total,5,4\n,2,7\n", "line 4 holds the totals"),
        ("n,x,y\n,1,1.5\n,4,2.5\nAverage,2.5,2\n", "line 4 holds the averages"),
        (CLEAN + "61,,Total\n", "line 14 holds the totals"),
        ("x,y\n" + "2,1.5\n3,2.5\n" * 3 + "15,12\n", "line 8 holds the totals"),
    ],
    ids=lambda value: value if "\n" not in value else "",
)
def test_what_would_be_misread_is_refused(content, message, table):
    with pytest.raises(DataError, match=message):
        rows(table(content))


def test_what_only_looks_like_a_fault_is_read(table):
    address = table('x,place,y\n1,"2 Elm St, Flat 4\nLeeds, UK",a\n2,here,b\n3,here,a\n')
    assert (len(rows(address)), address.notes) == (3, {})
    assert len(rows(table("eclipse,x,y\ntotal,1,1.5\npartial,2,2.5\ntotal,7,3.5\n"))) == 3
    assert spec_of(table("x,y\n1,C\n2,C++\n3,c\n4,y\n")).classes == ["C", "c", "C++", "y"]


def test_a_row_with_no_label_shapes_nothing_and_each_spelling_is_told(table):
    saved = table(CLEAN + "Total,all,\n500,z,NA\n")
    assert spec_of(saved) == spec_of(table(CLEAN, "clean.csv"))
    with pytest.warns(ForebayWarning, match="They have '', 'NA'"):
        assert len(rows(saved)) == 12
    counted = "n,x,y\n" + "".join(f"{n},{n % 4},{['a', 'b', ''][n % 3]}\n" for n in range(30))
    assert spec_of(table(counted)).features.key == "n"


@pytest.mark.parametrize("slip", ["u.", "\uff55"])
def test_two_spellings_of_a_category_are_one(slip, table):
    assert rows(table(CLEAN + f"1,{slip},a\n")) == rows(table(CLEAN + "1,u,a\n", "clean.csv"))


def test_a_number_is_one_class_however_it_is_written(table):
    mixed = table("x,y\n1,+1\n5,-1\n3,1\n4,1.000000\n")
    assert spec_of(mixed).classes == ["-1", "1"]
    assert [row[-1] for row in rows(mixed)] == [1, 0, 1, 1]
    signed = spec_of(table("x,y\n1,+1\n2,-1\n", "signed.csv"))
    assert signed.classes == ["-1", "+1"]
    assert [row[-1] for row in rows(mixed, signed)] == [1, 0, 1, 1]


@pytest.mark.parametrize("separator", ";\t|,")
def test_a_late_decimal_comma_holds_for_the_rows_above_it(separator, table):
    column = ["x", *["3"] * 20_000, '"1,250"', *["4"] * 20_000, '"2,5"']
    found = numbers(table("".join(f"{cell}{separator}a\n" for cell in column)))
    assert found[[0, 20_000, -1]].tolist() == [3, 1.25, 2.5]


def test_ids_too_long_for_float64_stay_keys(table):
    ids = [str(1582218195625938901 + n) for n in range(24)]
    lines = map(",".join, zip(ids, BODY.splitlines() * 2, strict=True))
    saved = table("id,x,kind,y\n" + "\n".join(lines))
    assert predicted(saved, spec_of(saved))[0].keys == ids


@pytest.mark.parametrize("chunk_bytes", [1, 1000])
def test_an_empty_line_of_a_lone_column_is_a_row(chunk_bytes, table):
    saved = table('x\r\n\r\n1\r\n\r\n \r\n"2\r\n"\r\n3\r\n""\r\n\r\n')
    saved.chunk_bytes = chunk_bytes
    np.testing.assert_equal(numbers(saved), [np.nan, 1, np.nan, np.nan, 2, 3, np.nan])


@pytest.mark.parametrize("chunk_bytes", [1, 9, 1000])
def test_a_row_of_empty_cells_gets_a_prediction_except_at_the_end(chunk_bytes, table):
    saved = table("x,kind\n,\n1,u\n,\n\n,\n2,v\n,\n,\n")
    saved.chunk_bytes, spec = chunk_bytes, spec_of(table(CLEAN, "clean.csv"))
    spelled = table("x,kind\nNA,\n1,u\nNA,\nNA,\n2,v\n", "spelled.csv")
    found = np.concatenate([part.x for part in predicted(saved, spec)])
    np.testing.assert_equal(found, predicted(spelled, spec)[0].x)


def test_classes_that_differ_by_a_mark_with_a_meaning_are_kept(table):
    assert spec_of(table("x,y\n1,R\n2,R'\n")).classes == ["R", "R'"]


def test_a_class_that_is_mapped_to_itself_is_no_slip(table, tmp_path):
    table("x,y\n1,AA\n2,Aa\n3,aa\n")
    options = {"target": "y", "label_map": {"Aa": "Aa", "aa": "aa"}}
    data = fb.pack(tmp_path / "t.csv", tmp_path / "pack", **options)
    assert [data.classes[data[at][1]] for at in range(3)] == ["AA", "Aa", "aa"]


@pytest.mark.parametrize(
    "content",
    [
        "firm,x,y\nShell,1,a\nBP,2,b\nTotal,3,a\nBP,2,b\n",
        "x,z,y\n" + "1,2.5,a\n1,3.5,b\n" * 3 + "6,1.5,a\n",
    ],
)
def test_a_sum_that_may_be_chance_is_refused_until_it_is_the_second_row(content, table):
    with pytest.raises(DataError, match="make it the second row"):
        rows(table(content))
    lines = content.splitlines()
    lines.insert(2, lines.pop(3 if "Total" in content else -1))
    assert len(rows(table("\n".join(lines), "moved.csv"))) == len(lines) - 1


@pytest.mark.parametrize("cell", ["z" * 140_000, '"' + "z, z\n" * 40_000 + '"'], ids=len)
@pytest.mark.parametrize("row", [0, 5])
def test_a_very_long_cell(cell, row, table):
    lines = BODY.splitlines()
    lines.insert(row, f"1,{cell},a")
    assert len(rows(table("\n".join(["x,kind,y", *lines])))) == 13


@pytest.mark.parametrize("name", ["t.csv", "t.parquet", "t.parquet.gz"])
@pytest.mark.parametrize("levels", [1, 2])
def test_pandas_index_is_no_feature(name, levels, table, tmp_path):
    frame = FRAME.set_axis(pd.MultiIndex.from_arrays([np.arange(12) * 5 % 7] * 2))
    frame = frame if levels == 2 else frame.droplevel(0)
    (frame.to_csv if name == "t.csv" else frame.to_parquet)(tmp_path / name)
    assert rows(Table(tmp_path / name, 0)) == rows(table(CLEAN, "clean.csv"))


def test_every_table_in_a_zip_is_read_and_so_is_gzipped_parquet(table, tmp_path):
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        archive.writestr("README.md", "About")
        archive.writestr("__MACOSX/._1.csv", "\0")
        archive.writestr("t/2.parquet", FRAME[6:].to_parquet(index=False))
        archive.writestr("t/1.csv", FRAME[:6].to_csv(index=False))
    (tmp_path / "t.parquet.gz").write_bytes(gzip.compress(FRAME.to_parquet()))
    zipped, clean = Table(tmp_path / "t.zip", 0), rows(table(CLEAN))
    assert rows(zipped) == rows(Table(tmp_path / "t.parquet.gz", 0)) == clean
    assert "README.md is not named as a table" in next(iter(zipped.notes))


@pytest.mark.parametrize("pattern", ["", "*", "*/*/*.parquet", "**/*.parquet"])
def test_partitions_are_columns(pattern, tmp_path):
    frame = FRAME.assign(kind=["New York", "a/b", None] * 4)
    frame.to_parquet(root := tmp_path / "run=1", partition_cols=["kind", "y"], index=False)
    parts, whole = Table(root / pattern, 0), Table(frame, 0)
    assert list(spec_of(parts).schema) == ["x", "kind", "y"]
    assert spec_of(parts).metadata["kind"] == {"entries": ["a/b", "New York"]}
    assert sorted(rows(parts)) == sorted(rows(whole))


def test_partitions_of_text(table, tmp_path):
    for kind, part in FRAME.groupby("kind"):
        text = part.drop(columns="kind").to_csv(index=False)
        write_files(tmp_path, {f"parts/kind={kind}/0.csv": text.encode()})
    assert len(fb.pack(tmp_path / "parts", tmp_path / "pack", target="y")[0][0]) == 5
    assert sorted(rows(Table(tmp_path / "parts", 0))) == sorted(rows(table(CLEAN)))


class Counting(MemoryFileSystem):
    protocol, fetched = "counting", 0

    def _open(self, path, mode="rb", **options):
        assert "r" not in mode
        return super()._open(path, mode, **options)

    def cat_file(self, path, start=None, end=None, **options):
        data = super().cat_file(path, start, end, **options)
        Counting.fetched += len(data)
        return data

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("counting://"))


def test_a_remote_table_is_fetched_once(tmp_path):
    fsspec.register_implementation("counting", Counting, clobber=True)
    files = {"/t/0.csv": (CLEAN + BODY * 3000).encode(), "/t/1.parquet": FRAME.to_parquet()}
    Counting().pipe(files)
    remote = Table("counting://t", 0)
    remote.fingerprint()
    assert len(rows(remote)) == 12 * 3002
    assert Counting.fetched == sum(map(len, files.values()))
    assert len(fb.pack("counting://t/1.parquet", tmp_path / "pack", target="y")) == 12
    Counting().rm("/t", recursive=True)
