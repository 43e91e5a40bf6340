import json
import subprocess
import sys

import budget_jobs
import pytest

QUICK = ["a pack", "large between transforms", "rows", "a pool"]
_REST = [name for name in budget_jobs.JOBS if name not in QUICK]
# Each part of the table is measured by one process, and the parts can run side by side.
PARTS = {"quick": QUICK, "first half": _REST[::2], "second half": _REST[1::2]}


def rows(names):
    for part, members in PARTS.items():
        marks = [pytest.mark.xdist_group(part)] + ([] if part == "quick" else [pytest.mark.long])
        yield from (pytest.param(name, marks=marks) for name in members if name in names)


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """A function from a row's name to its runs and the size of its dataset's index."""
    found = {}

    def runs(name):
        if name not in found:
            (names,) = (members for members in PARTS.values() if name in members)
            command = [sys.executable, budget_jobs.__file__, *names]
            folder = tmp_path_factory.mktemp("jobs")
            done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
            found.update(dict.fromkeys(names, done.stderr))
            found.update((row, rest) for row, *rest in map(json.loads, done.stdout.splitlines()))
        assert isinstance(found[name], list), found[name]
        return found[name]

    return runs


@pytest.mark.parametrize("name", list(rows(budget_jobs.JOBS)))
def test_a_job_keeps_to_its_budget_or_names_one_that_works(name, measured):
    tried, _ = measured(name)
    assert budget_jobs.keeps_to_its_budget(tried)


@pytest.mark.long
def test_the_budget_that_an_error_names_is_at_most_twice_what_a_pack_takes(tmp_path):
    """For the rows whose sizes the loader must guess before it has measured a sample."""
    names = ["masks, boxes and text", "samples of their own size", "large after a function"]
    command = [sys.executable, budget_jobs.__file__, "--trim", "--passes=3", *names]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    shares = dict.fromkeys(names, 0)
    for name, (_, (named, taken, _)), _ in map(json.loads, done.stdout.splitlines()):
        # The peak depends on how the threads interleave, and the budget must hold the highest.
        shares[name] = max(shares[name], taken / named)
    assert min(shares.values()) >= 0.5, (shares, done.stderr)


def test_a_row_fails_if_any_one_of_its_passes_takes_too_much(monkeypatch, tmp_path, capsys):
    passes = iter([[(10, 9, False)], [(10, 12, False)], *[[(10, 1, True), (20, 19, False)]] * 4])
    warmed_up = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr(budget_jobs, "JOBS", dict.fromkeys("ab", lambda: warmed_up.append))
    monkeypatch.setattr(budget_jobs, "measure", lambda *_: next(passes))
    assert budget_jobs.measure_rows("ab", 3) == ["a"]
    assert (len(warmed_up), len(capsys.readouterr().out.splitlines())) == (2, 6)
