import bz2
import csv
import gzip
import io
import lzma
import os

import numpy as np
import pandas as pd
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from making import ROOT, people, python, read_files, write_files, write_table

import forebay as fb
from forebay.data.tables.table import Table
from forebay.errors import DataError, ForebayWarning, UsageError

ROWS = people(60)
CLEAN = "".join(",".join(map(str, row)) + "\n" for row in ROWS)


def arrays(data, **options):
    with fb.Loader(data, len(data), output="numpy", **options) as loader:
        return next(iter(loader))


def packed(folder, content, name="t.csv", **options):
    write_files(folder, {name: content if isinstance(content, bytes) else content.encode()})
    return fb.pack(folder / name, folder / f"{name}.fb", **(options or {"target": "rich"}))


def spec_of(data):
    return data._store.table.spec


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return packed(tmp_path_factory.mktemp("clean"), CLEAN)


def assert_same(data, clean):
    assert data.classes == clean.classes == ["no", "yes"]
    for found, expected in zip(arrays(data), arrays(clean), strict=True):
        assert np.array_equal(found, expected)


def test_types_features_and_the_key_are_inferred(clean):
    x, y = arrays(clean)
    ages = np.array([row[1] for row in ROWS[1:]])
    assert x[:, 0] == pytest.approx((ages - ages.min()) / np.ptp(ages))
    assert x[:, 2:].argmax(1).tolist() == [["cook", "judge", "pilot"].index(r[3]) for r in ROWS[1:]]
    assert y.tolist() == clean.labels.tolist() == [row[4] == "yes" for row in ROWS[1:]]
    assert np.array_equal(clean[7][0], x[7])
    assert spec_of(clean).features.key == "id"


SAVED = {
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac, no last break": CLEAN.replace("\n", "\r").rstrip(),
    "spaces and quotes": "".join(", ".join(f'"{cell}"' for cell in row) + "\n" for row in ROWS),
    "empty rows": "\n" + CLEAN.replace("\np3,", "\n,,,,\n  \n\np3,") + ",,,,\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "shouting header": CLEAN.replace("id,age,height,job,rich", "ID, Age ,HEIGHT,Job,Rich"),
    "letter case": CLEAN.replace("cook", "Cook", 2),
    "t.csv.gz": gzip.compress(CLEAN.encode()),
    "t.csv.bz2": bz2.compress(CLEAN.encode()),
    "t.csv.xz": lzma.compress(CLEAN.encode()),
    "t.csv.zst": zstandard.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_as_people_save_it_gives_the_same_rows(way, clean, tmp_path):
    assert_same(packed(tmp_path, SAVED[way], way if way.startswith("t.") else "t.csv"), clean)


@pytest.mark.parametrize("title", ["Staff of 2024\n\n", "Staff,,,,\nExported,today,,,\n"])
def test_a_title_is_passed_over_aloud(title, clean, tmp_path):
    with pytest.warns(ForebayWarning, match="is not a row"):
        assert_same(packed(tmp_path, title + CLEAN), clean)


def test_frames_parquet_parts_and_numbered_targets_give_the_same_rows(clean, tmp_path):
    frame = pd.DataFrame(ROWS[1:], columns=ROWS[0]).astype({"job": "category"})
    assert_same(fb.pack(frame, tmp_path / "a", target="rich"), clean)
    (tmp_path / "parts").mkdir()
    frame[:20].to_parquet(tmp_path / "parts/0.parquet")
    frame[20:].iloc[:, ::-1].to_csv(tmp_path / "parts/1.csv", index=False)
    write_files(tmp_path / "parts", {".DS_Store": b"\0", "_SUCCESS": b""})
    assert_same(fb.pack(tmp_path / "parts/*", tmp_path / "b", target="rich"), clean)
    assert_same(fb.pack(tmp_path / "parts", tmp_path / "c", like=clean), clean)
    assert_same(packed(tmp_path, CLEAN, "headed.csv", target=5), clean)
    assert_same(packed(tmp_path, CLEAN.partition("\n")[2], "bare.csv", target=5), clean)


def test_a_late_decimal_an_empty_cell_a_code_and_a_quoted_line_break(tmp_path):
    rows = [f"{n % 50},{n % 3:03d},plain,{'ab'[n % 2]}\n" for n in range(10_000)]
    text = "\ufeffn,code,note,y\n" + "".join(rows) + '1.5,007,"two\nlines",a\n,007,plain,b\n'
    data = packed(tmp_path, text, target="y")
    spec = spec_of(data)
    assert len(data) == 10_002
    assert spec.schema == dict.fromkeys(["code", "note", "y"], "discrete") | {"n": "numeric"}
    assert spec.metadata["code"]["entries"] == ["000", "001", "002", "007"]
    assert "two\nlines" in spec.metadata["note"]["entries"]
    assert data[1][0].sum() < data[10_000][0].sum() < data[2][0].sum()
    assert [f.type for f in spec.features.inputs[:2]] == ["piecewise", "missing"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "\nq,old,1.7,cook,no\n", "line 63, column age: 'old' is not a number"),
        (CLEAN + "q,20,1.7,cook\n", "line 62 has 4 cells"),
        (CLEAN.replace("no\n", '"no\n', 1), "quotation mark"),
        (CLEAN + "q,20,1.7,cook,Yes\n", "both 'yes' and 'Yes'"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.encode() + b"q,20,1.7,caf\xe9,no\n", "line 62 is not UTF-8"),
        ("a;rich\n" + "1,234;x\n2,345;y\n" * 9, "decimal mark or a thousands separator"),
        ("a;rich\n" + "950;x\n1.200;y\n" * 9, "line 3.*decimal mark or a thousands"),
        ("a,a,rich\n1,2,x\n", "two columns named"),
        ("age,rich\n", "no rows"),
        ("\n\n", "is empty"),
    ],
    ids=lambda value: value if len(value) < 60 else "",
)
def test_what_cannot_be_read_is_refused_with_its_place(content, message, tmp_path):
    with pytest.raises(DataError, match=message):
        packed(tmp_path, content)


def test_rows_with_no_label_are_counted_and_unseen_labels_are_shown(clean, tmp_path):
    with pytest.warns(ForebayWarning, match="2 rows with no label, of 62.*line 62"):
        assert_same(
            packed(tmp_path, CLEAN + "q,20,1.7,cook,\nr,20,1.7,cook,?\n", like=clean), clean
        )
    dotted = CLEAN.replace("yes\n", "yes.\n")
    with pytest.raises(DataError, match=r"label 'yes\.'. Its classes are 'no', 'yes'"):
        packed(tmp_path, dotted, "b.csv", like=clean)
    assert_same(packed(tmp_path, dotted, "b.csv", like=clean, label_map={"yes.": "yes"}), clean)
    with pytest.raises(UsageError, match="no column 'wealth'"):
        packed(tmp_path, CLEAN, "c.csv", target="wealth")


FILES = {
    "schema.yaml": "fields:\n- {name: y, type: discrete}\n- {name: n, type: integer}\n"
    "- {name: no, type: discrete}\n",
    "metadata.json": '{"y": {"vocab": {"entries": ["b", "a"]}}, "n": {"min": 0, "max": 20}, '
    '"no": {"entries": ["x", "z"]}}',
    "features.yaml": """
features:
- name: X
  type: concat
  features:
  - {name: n}
  - {name: n, type: log}
  - {name: s, fields: n, type: scale, transform: {min: -1, max: 1}}
  - {name: n, type: bucketize, transform: {boundaries: "5,10"}}
  - {name: no, type: one-hot}
- {name: Y, type: target, fields: y}
""",
}


def with_files(tmp_path, name="", old="", new=""):
    texts = {n: (t.replace(old, new) if n == name else t).encode() for n, t in FILES.items()}
    return packed(tmp_path, "a,5,z\nb,,\nb,15,new\n", like=write_files(tmp_path / "spec", texts))


def test_each_of_tensorfxs_transforms(tmp_path):
    x, y = arrays(with_files(tmp_path))
    assert y.tolist() == [1, 0, 0]
    expected = [
        [5, np.log(6), -0.5, 0, 1, 0, 0, 1, 0],
        [0, 0, -1, 1, 0, 0, 0, 0, 1],
        [15, np.log(16), 0.5, 0, 0, 1, 0, 0, 1],
    ]
    assert x == pytest.approx(np.array(expected))


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("schema.yaml", "integer", "text", "n has the type 'text'"),
        ("schema.yaml", "integer", "discrete", "needs a numeric field"),
        ("metadata.json", '"max": 20', '"most": 20', "lacks max for n"),
        ("metadata.json", '"x", "z"', '"x", "x"', "given twice"),
        ("features.yaml", "transform: {min", "transfrom: {min", "transfrom"),
        ("features.yaml", "5,10", "10,5", "must rise"),
        ("features.yaml", "fields: n,", "fields: m,", "use m, which the schema lacks"),
        ("features.yaml", "- {name: n}", "- {name: n", "at line"),
    ],
)
def test_a_fault_in_one_of_the_three_files_is_named(name, old, new, message, tmp_path):
    with pytest.raises(DataError, match=message):
        with_files(tmp_path, name, old, new)


@given(
    rows=st.lists(st.lists(st.text('ab,"\n\r é', max_size=6), min_size=3, max_size=3), min_size=1),
    nbytes=st.integers(1, 40),
    ending=st.sampled_from(["\n", "\r\n"]),
)
def test_chunks_of_any_size_hold_what_the_csv_module_wrote(rows, nbytes, ending, tmp_path_factory):
    rows = [["x", *row] for row in rows]
    names = ["one", "two", "three", "four"]
    csv.writer(text := io.StringIO(), lineterminator=ending, quoting=csv.QUOTE_ALL).writerows(
        [names, *rows]
    )
    (path := tmp_path_factory.getbasetemp() / "any.csv").write_bytes(text.getvalue().encode())
    table = Table(path, 0)
    table.chunk_bytes = nbytes
    chunks = (
        [c.to_pylist() for c in chunk.columns.values()] for chunk in table.chunks(names, names)
    )
    assert [list(row) for chunk in chunks for row in zip(*chunk, strict=True)] == rows


def test_the_budget_changes_no_byte_of_the_pack(tmp_path, monkeypatch):
    path = write_table(tmp_path / "t.csv", people(30_000))
    fb.pack(path, tmp_path / "roomy", target="rich")
    monkeypatch.setattr("forebay.data.tables.table._CHUNKS_IN_BUDGET", 1 << 60)
    fb.pack(path, tmp_path / "tight", target="rich")
    assert read_files(tmp_path / "roomy") == read_files(tmp_path / "tight")


@pytest.mark.long
def test_a_csv_ten_times_the_budget_trains_within_it(tmp_path):
    body = "".join(",".join(map(str, [*row[1:], "x" * 380])) + "\n" for row in people(20_000)[1:])
    for name, copies in (("small", 1), ("large", 26)):
        (tmp_path / f"{name}.csv").write_text("age,height,job,rich,note\n" + body * copies)
    assert (tmp_path / "large.csv").stat().st_size > 200e6
    code = """
        import sys, pathlib
        import numpy as np
        from numba.core.event import install_recorder
        from outside import forget_huge_page_advice, growth
        from forebay._system.many_reads import read_many
        from forebay.loader.read_planner import _spans
        from forebay.train.tasks.running import Job, Resources, Settings, train
        def run(name):
            job = Job(f"{name}.csv", target="rich", hidden_layers=[8], batch_size=1024)
            return train(job, Settings(epochs=1), Resources("20MB"), pathlib.Path(name))
        run("small")
        # The compiler's memory is not the data's, and a pack as small as that is not read by spans.
        _spans(*[np.zeros(1, np.int64)] * 5, 4096, 0)
        files, spans = (np.zeros(0, "i4"), np.zeros(0, "i8")), np.zeros((0, 4), "i8")
        read_many(*files, spans, 4096, np.zeros(0, "u1"), np.zeros(0, bool))
        forget_huge_page_advice()
        with install_recorder("numba:compiler_lock") as compiler, growth() as grown:
            print(run("large").samples)
        assert not compiler.buffer, "A kernel is missing from the warm-up."
        print(grown[0])
    """
    environment = os.environ | {"PYTHONPATH": str(ROOT / "benchmarks")}
    samples, grown = map(int, python(code, cwd=tmp_path, env=environment).split())
    assert samples == 520_000
    assert grown < 20e6


def test_a_target_that_float32_would_flatten_is_refused_and_a_lone_class_is_named(tmp_path):
    write_table(tmp_path / "t.csv", [["a", "y"], *([n % 7, 1.7e9 + n / 9] for n in range(99))])
    with pytest.raises(DataError, match="Subtract a constant"):
        fb.pack(tmp_path / "t.csv", tmp_path / "pack", target="y")
    write_table(tmp_path / "t.csv", [*people(2000), ["p", 50, 1.7, "cook", "ye"]])
    with pytest.raises(DataError, match="Just one row has the rich 'ye'"):
        fb.pack(tmp_path / "t.csv", tmp_path / "pack", target="rich")
    data = fb.pack(tmp_path / "t.csv", tmp_path / "pack", target="rich", label_map="ye=ye")
    assert data.classes == ["no", "ye", "yes"]


@pytest.mark.parametrize("is_repeated", [False, True])
def test_long_text_is_read_in_small_chunks_and_few_values_are_kept(is_repeated, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet

    from forebay.data.tables.statistics import NameStatistics
    from forebay.data.tables.table import Table

    texts = [f"{0 if is_repeated else number} {'x' * 5000}" for number in range(2000)]
    pyarrow.parquet.write_table(pa.table({"text": texts}), tmp_path / "t.parquet")
    table, facts = Table(tmp_path / "t.parquet", 64_000_000), NameStatistics({})
    for chunk in table.chunks(["text"], ["text"]):
        assert chunk.columns["text"].nbytes < 1_100_000
        facts.add(chunk, "text")
    assert sum(map(len, facts.counts)) < 4_100_000
