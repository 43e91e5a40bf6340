import gzip
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from making import ROOT, python
from sklearn.datasets import dump_svmlight_file, make_blobs

from forebay import svm
from forebay.errors import DataError
from forebay.svm._data_file import read_data

X, Y = make_blobs(120, 4, centers=3, cluster_std=3, random_state=1)
X, LABELS = (X / 5 * (np.abs(X) > 1)).round(4), np.array([7, -1, 3])[Y]


@pytest.fixture
def libsvm(tmp_path, monkeypatch):
    if not shutil.which("svm-train"):
        pytest.skip("LIBSVM's programs are not installed")
    monkeypatch.chdir(tmp_path)
    dump_svmlight_file(X, LABELS, "data", zero_based=False)
    return lambda line: (
        subprocess.run(f"svm-{line}".split(), check=True, capture_output=True, text=True).stdout
    )


def table(path):
    return np.loadtxt(path, comments="labels", ndmin=2)


@pytest.mark.parametrize(
    "flags",
    [
        *(f"-s {s} -b {b}" for s in range(5) for b in (0, 1) if (s, b) != (2, 1)),
        "-t 0 -w7 3",
        "-t 1 -r 1",
        "-t 3 -g 0.01",
    ],
)
def test_each_side_reads_the_others_models(flags, libsvm, command):
    probable = "-b 1" * ("-b 1" in flags)
    printed = libsvm(f"train {flags} -e 1e-6 data theirs")
    ours = command("svm", "train", *f"{flags} -e 1e-6 data ours".split()).out
    if not probable:
        objectives = (
            list(map(float, re.findall(r"obj = (\S+),", text))) for text in (ours, printed)
        )
        assert next(objectives) == pytest.approx(next(objectives), 1e-4)
    for model in ("theirs", "ours"):
        expected = libsvm(f"predict {probable} data {model} {model}.out").splitlines()[-1]
        found = command("svm", "predict", *f"{probable} data {model} found".split()).out
        assert table("found") == pytest.approx(table(f"{model}.out"), abs=2e-6)
        assert expected in found or "-s 2" in flags
        loaded = svm.load_model(model)
        if probable and hasattr(loaded, "classes_"):
            with open("found") as file:
                order = np.argsort(list(map(int, file.readline().split()[1:])))
            assert loaded.predict_proba(X) == pytest.approx(
                table("found")[:, 1:][:, order], abs=5e-3
            )
        else:
            assert loaded.predict(X) == pytest.approx(table("found")[:, 0])


def test_precomputed_kernels_go_both_ways(libsvm, command):
    with open("gram", "w") as file:
        for at, row in enumerate(X @ X.T):
            print(
                LABELS[at], f"0:{at + 1}", *(f"{n + 1}:{v}" for n, v in enumerate(row)), file=file
            )
    libsvm("train -t 4 gram theirs")
    command("svm", "train", "-t", 4, "gram", "ours")
    libsvm("predict gram ours a")
    command("svm", "predict", "gram", "theirs", "b")
    assert (
        table("a").tolist()
        == table("b").tolist()
        == [[y] for y in svm.load_model("ours").predict(X @ X.T)]
    )


def test_scaling_and_its_ranges_are_libsvms(libsvm, command, tmp_path):
    for flags in ("-l 0", "-y 0 1"):
        expected = libsvm(f"scale {flags} -s theirs data")
        assert command("svm", "scale", *flags.split(), "-s", "ours", "data").out == expected
        assert (tmp_path / "ours").read_text() == (tmp_path / "theirs").read_text()
        assert command("svm", "scale", "-r", "theirs", "data").out == expected


def test_cross_validation_prints_the_lines_that_scripts_parse_and_imports_little(tmp_path):
    dump_svmlight_file(X, LABELS, str(tmp_path / "data"), zero_based=False)
    code = """
        import sys
        from forebay.cli.svm import train_main
        for kind in "03":
            sys.argv[1:] = ["-s", kind, "-v", "5", "data"]
            train_main()
        print({"sklearn", "torch"} & set(sys.modules))
    """
    lines = r"Accuracy = 9[\d.]+%\n.* Mean squared error = .+\n.* Squared correlation coefficient"
    assert re.match(rf"Cross Validation {lines}.*\nset\(\)", python(code, cwd=tmp_path))


def test_the_stored_model_reads_feature_1_as_column_0_at_any_width(command, tmp_path):
    path = ROOT / "tests/fixtures/svm.model"
    model = svm.load_model(path)
    for x in ([[2], [-2]], [[2, 0, 0, 9], [-2, 0, 0, 9]]):
        assert model.decision_function(x) == pytest.approx([1.5, -2.5])
    (tmp_path / "data").write_text("1 1:2 9:9\n-1\n")
    assert "100% (2/2)" in command("svm", "predict", tmp_path / "data", path, tmp_path / "out").out


CLEAN = "+1 1:0.5 3:-2e1\n-1 2:4\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", " \r\n\r\n"),
        "# title\n" + CLEAN.replace(" ", "\t").rstrip() + " # note",
    ],
)
def test_data_as_people_save_it(text, tmp_path):
    (path := tmp_path / "data.gz").write_bytes(gzip.compress(text.encode()))
    y, rows, _ = read_data(path)
    assert (y.tolist(), rows.dense().tolist()) == ([1, -1], [[0.5, 0, -20], [0, 4, 0]])


@pytest.mark.parametrize(
    "line",
    [
        "1 0:1",
        "1 2:1 1:1",
        "1 1:1 1:2",
        "1 1:0,5",
        "1 1:nan",
        "1 1:1e999",
        "1:1",
        "a 1:1",
        "1 2 3",
        "1 1:",
        "1 99999999999:1",
    ],
)
def test_a_bad_line_is_reported_by_number(line, tmp_path):
    (tmp_path / "data").write_text(f"{CLEAN}\n{line}\n")
    with pytest.raises(DataError, match="line 4:"):
        read_data(tmp_path / "data")


def test_an_output_that_is_a_link_or_a_pipe_is_written_through(command, tmp_path):
    (tmp_path / "data").write_text("1 1:2\n")
    (tmp_path / "link").symlink_to("real")
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    for name in ("link", "pipe"):
        command(
            "svm", "predict", tmp_path / "data", ROOT / "tests/fixtures/svm.model", tmp_path / name
        )
    assert os.read(reader, 9) == (tmp_path / "real").read_bytes() == b"1\n"
    os.close(reader)


def test_a_model_that_is_cut_short_is_refused(tmp_path):
    lines = (ROOT / "tests/fixtures/svm.model").read_text().splitlines(True)
    for kept in range(len(lines)):
        (tmp_path / "model").write_text("".join(lines[:kept]))
        with pytest.raises(DataError, match="cut short"):
            svm.load_model(tmp_path / "model")


def test_a_model_that_is_cut_inside_its_last_line_is_refused(tmp_path):
    (tmp_path / "cut").write_text((ROOT / "tests/fixtures/svm.model").read_text().rstrip()[:-1])
    with pytest.raises(DataError, match="cut short"):
        svm.load_model(tmp_path / "cut")
