"""Images, flow and rows beside the first release, which is taken from git's history."""

import subprocess
from functools import partial
from pathlib import Path

import harness
from flow import corpus, row_pack, row_rate, seconds_a_batch
from harness import WORK, alternate, isolated, report_ratio
from images import forebay_rate, prepared

RELEASE = "7079037"


def compare(name, function, *arguments, is_time=False):
    if not (release := WORK / RELEASE).exists():
        root = Path(__file__).parents[1]
        archive = subprocess.check_output(["git", "-C", root, "archive", RELEASE, "src"])
        release.mkdir()
        subprocess.run(["tar", "-x", "-C", release], input=archive, check=True)
    run = partial(isolated, function, *arguments)
    runs = {"now": run, "then": partial(run, env={"PYTHONPATH": str(release.resolve() / "src")})}
    figures = list(alternate(runs).values())
    report_ratio(f"{name}: over the first release", *figures[:: -1 if is_time else 1], least=0.97)


def images():
    compare("images", forebay_rate, prepared("photos")[1], "train", 2)


def flow():
    corpus()
    compare("flow", seconds_a_batch, "forebay", False, is_time=True)


def rows():
    row_pack(1_000_000)
    compare("rows", row_rate, "forebay")


if __name__ == "__main__":
    harness.main(images, flow, rows)
