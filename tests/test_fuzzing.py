import re
import subprocess
import sys

from making import ROOT


def test_mutated_files_cause_no_crash_hang_or_access_out_of_bounds():
    command = [sys.executable, ROOT / "tests/fuzzing.py", "400"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    counts = re.findall(r"(\d+) inputs, (\d+) accepted", done.stdout)
    # Both outcomes must occur, or the mutations would be missing the code.
    assert counts
    assert all(0 < int(accepted) < int(inputs) for inputs, accepted in counts), done.stdout
