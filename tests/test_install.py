"""The README's first steps, from a built wheel and away from the checkout."""

import os
import re
import subprocess
import sys
import zipfile

import pytest
from making import ROOT, python

import forebay as fb


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """An environment in which forebay is the wheel's, and no compiler can be found."""
    place = tmp_path_factory.mktemp("install")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", place]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = place.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(place / "site")
    # The other tests show that kernels compile.
    for compiled in (ROOT / "src").rglob("*.nbc"):
        (copy := place / "site" / compiled.relative_to(ROOT / "src")).parent.mkdir(exist_ok=True)
        copy.write_bytes(compiled.read_bytes())
    environment = {"PATH": "", "PYTHONPATH": str(place / "site"), "HOME": os.environ["HOME"]}
    environment["OMP_NUM_THREADS"] = "1"  # Other tests use the other cores.
    assert python("import forebay; print(forebay.__file__)", env=environment).startswith(str(place))
    return {"cwd": place, "env": environment}


def test_the_demo_learns_and_leaves_the_images_that_the_manual_uses(installed):
    printed = python("import forebay.__main__", "demo", "--output", "forebay-demo", **installed)
    assert float(re.search(r"held-out images: ([\d.]+)%", printed)[1]) >= 90
    assert len(fb.open(installed["cwd"] / "forebay-demo/images/train")) > 256
