import json
import subprocess
import sys

import budget_jobs
import pytest


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    command = [sys.executable, budget_jobs.__file__]
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=tmp_path_factory.mktemp("jobs")
    )
    assert done.returncode == 0, done.stderr
    return dict(map(json.loads, done.stdout.splitlines()))


@pytest.mark.parametrize("name", budget_jobs.JOBS)
def test_a_job_keeps_to_its_budget_or_names_one_that_works(name, measured):
    assert [is_refused for _, _, is_refused in measured[name]] in ([False], [True, False])
    for budget, taken, _ in measured[name]:
        assert taken <= 1.1 * budget
