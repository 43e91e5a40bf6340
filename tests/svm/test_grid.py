import csv
import re
import tracemalloc

import numpy as np
import pytest
import sklearn.svm
from PIL import Image
from sklearn.datasets import dump_svmlight_file, make_classification
from sklearn.model_selection import GridSearchCV, PredefinedSplit

from forebay.svm import _grid
from forebay.svm._training import folds_of


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(width=6, classes=3, regresses=False):
    x, y = make_classification(150, width, n_informative=4, n_classes=classes, random_state=0)
    y[:3] = np.arange(3) % classes  # Of tied classes, LIBSVM takes the one that it saw first.
    x, y = (x / np.sqrt(width)).round(4), (x[:, 0] + y).round(4) if regresses else y
    x[-3:], y[-3:] = x[:3], y[:3]
    dump_svmlight_file(x, y, "data", zero_based=False)
    return x, y


def read(path):
    with open(path) as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    ("flags", "width", "model"),
    [
        ("", 6, sklearn.svm.SVC()),
        ("-w1 3 --working-set-size 32", 200, sklearn.svm.SVC(class_weight={1: 3})),
        ("", 200, sklearn.svm.SVC()),
        ("-t 1 -d 2 -r 1", 6, sklearn.svm.SVC(kernel="poly", degree=2, coef0=1)),
        ("-s 3", 6, sklearn.svm.SVR()),
        ("-s 4", 200, sklearn.svm.NuSVR()),
    ],
)
def test_scores_are_those_of_scikit_learns_search(flags, width, model, command, blank_charts):
    x, y = write(width, regresses=(regresses := "-s " in flags))
    line = f"svm grid -log2c -3,9,3 -log2g 1,-5,-3 -v 3 --log scores.csv {flags} data"
    printed, rows = command(*line.split()).out, read("scores.csv")
    points = [{"C": [float(row["C"])], "gamma": [float(row["gamma"])]} for row in rows]
    folds = PredefinedSplit(folds_of(y, 3, 0, stratified=not regresses))
    scoring = "neg_mean_squared_error" if regresses else "accuracy"
    search = GridSearchCV(model, points, cv=folds, scoring=scoring).fit(x, y)
    expected = search.cv_results_["mean_test_score"] * (-1 if regresses else 100)
    found = np.array([float(list(row.values())[2]) for row in rows])
    exact = np.array([row["exact"] == "1" for row in rows])
    assert len(rows) == 15
    assert found == pytest.approx(expected, **{"rel": 0.03} if regresses else {"abs": 2.1})
    assert found[exact] == pytest.approx(expected[exact], 2e-3)
    cost, gamma, score = map(float, re.search(r"-c (.+) -g (.+), .* of ([\d.]+)", printed).groups())
    assert exact[chosen := points.index({"C": [cost], "gamma": [gamma]})]
    assert (score, expected[chosen]) == pytest.approx([expected[search.best_index_]] * 2, 2e-3)


def test_distances_are_shared_only_within_the_budget(command, monkeypatch, blank_charts):
    x, y = make_classification(900, 200, random_state=0)
    dump_svmlight_file((x / 14).round(3), y, "data", zero_based=False)
    calls, distances = [], _grid._distances
    monkeypatch.setattr(_grid, "_distances", lambda *given: calls.append(1) or distances(*given))
    flags = "svm", "grid", "-q", "-log2c", "0", "-log2g", "-1,0,1", "-v", "2", "data"
    assert command(*flags, "-m", "12").out == command(*flags).out
    assert calls == [1]


def test_a_kernel_without_gamma_and_the_heat_map(command):
    write(classes=2)
    printed = command("svm", "grid", "-t", "0", "-log2c", "-12,-8,2", "--log", "log", "data").out
    assert re.search(r"Best: -c [\d.]+, with", printed)
    assert "A wider -log2c" in printed
    with open("log") as file:
        assert file.readline().startswith("-c 0.000244140625  accuracy ")
    with Image.open("data.png") as picture:
        assert (np.asarray(picture.convert("RGB")) == (255, 0, 0)).all(axis=2).any()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("grid -log2c 1,5,-1", "FIRST,LAST,STEP"),
        ("grid -log2c 1,5", "FIRST,LAST,STEP"),
        ("grid -log2g 0,100,0.001", "1,000 steps"),
        ("grid -s 1", "no C"),
        ("grid -t 0 -log2g 1", "no gamma"),
        ("grid -c 1", "no flag"),
        ("grid --log data", "named twice"),
        ("train --plot rounds.txt", ".png"),
        ("train --log no/rounds.csv", "folder that exists"),
        ("train --log rounds -v 2", "one fit"),
        ("train --working-set-size 1", "working-set-size"),
    ],
)
def test_bad_flags_are_refused_before_the_work(line, words, command):
    assert words in command("svm", *line.split(), "data", status=2).err


def test_the_rounds_as_csv_text_and_a_plot(command):
    write()
    flags = "svm", "train", "--working-set-size=16", "data", "--log"
    printed, rows = command(*flags, "log.CSV", "--plot", "plot.png").out, read("log.CSV")
    lasts = {row["pair"]: row for row in rows}
    assert len(rows) > 3 * len(lasts) == 9
    assert {row["working_set_size"] for row in rows} == {"16"}
    assert re.findall(r"obj = (.+),", printed) == [f"{float(r['dual']):f}" for r in lasts.values()]
    with Image.open("plot.png") as picture:
        assert len(picture.getcolors(1 << 16)) > 100
    command(*flags, "log")
    with open("log") as file:
        lines = file.read().splitlines()
    assert len(lines) == len(rows)
    assert lines[0].startswith(f"{rows[0]['pair']}  round 1  gap {float(rows[0]['gap']):.6g}  dual")


@pytest.mark.parametrize("program", ["train", "grid -log2c 0 -log2g 0"])
def test_a_log_on_standard_output_joins_the_other_lines(program, command, blank_charts):
    write(classes=2)
    plain = command("svm", *program.split(), "--log", "log", "data").out
    with open("log") as file:
        assert command("svm", *program.split(), "--log", "-", "data").out == file.read() + plain


def test_one_class_has_no_best_point(command):
    dump_svmlight_file(np.eye(6), np.ones(6), "data", zero_based=False)
    assert "has the class 1" in command("svm", "grid", "data", status=1).err


def test_a_wider_grid_is_not_advised_after_a_perfect_score(command, blank_charts):
    dump_svmlight_file(np.eye(2).repeat(10, 0), np.arange(20) // 10, "data", zero_based=False)
    printed = command("svm", "grid", "-log2c", "0,2,1", "-log2g", "0,2,1", "data").out
    assert "100%" in printed
    assert "wider" not in printed


def test_a_narrow_heat_map_has_room_for_its_title(command):
    write(regresses=True)
    command("svm", "grid", "-s", "3", "-log2c", "0", "-log2g", "-12.5", "data")
    with Image.open("data.png") as picture:
        assert np.asarray(picture.convert("L"))[:, -3:].min() == 255


def test_distances_between_wide_rows_are_computed_within_the_memory():
    x, memory = np.random.default_rng(0).normal(size=(400, 2000)), 8 << 20
    expected = np.square(x - x[-1]).sum(axis=1)
    _grid._distances(x, np.arange(400), memory, 1)  # What numba loads does not count.
    tracemalloc.start()
    try:
        found = _grid._distances(x, np.arange(400), memory, 1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found[-1, :400] == pytest.approx(expected, abs=1e-9)
    assert peak - found.nbytes < memory
