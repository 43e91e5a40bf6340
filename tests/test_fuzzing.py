import itertools
import re
import subprocess
import sys

import fuzzing
import numpy as np
import pytest

HALVES = [
    pytest.param(list(fuzzing.TARGETS)[n::2], marks=pytest.mark.xdist_group(f"fuzzing {n}"))
    for n in range(2)
]


@pytest.mark.long
@pytest.mark.parametrize("names", HALVES)
def test_mutated_files_cause_no_crash_hang_or_access_out_of_bounds(names):
    command = [sys.executable, fuzzing.__file__, "400", *names]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    counts = re.findall(r"(\d+) inputs, (\d+) accepted", done.stdout)
    # Both outcomes must occur, or the mutations would be missing the code.
    assert len(counts) == len(names)
    assert all(0 < int(accepted) < int(inputs) for inputs, accepted in counts), done.stdout


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", ["jpeg_crop", "png_decoder", "flow_decoder", "row_pack", "svm_data", "table"]
)
def test_a_sample_of_mutated_files_is_read_or_refused(name, tmp_path):
    """This runs without bounds checks, for which every kernel would be compiled again."""
    outcomes = fuzzing.TARGETS[name](np.random.default_rng(0), tmp_path)
    assert set(itertools.islice(outcomes, 60)) == {False, True}
