import re
import runpy

import pytest
from making import ROOT


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    def run(name):
        monkeypatch.chdir(tmp_path)
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def numbers(pattern, text):
    return list(map(float, re.findall(pattern + r" +([\d.]+)", text)))


def test_motion_is_learned_as_well_from_bounded_flow_as_from_exact(run):
    exact, bounded = numbers("accuracy:", run("motion.py"))
    assert exact > 90
    assert abs(exact - bounded) <= 1


def test_the_deep_network_learns_while_it_spills(run):
    printed = run("deep_network.py")
    assert numbers("loss", printed)[-1] < numbers("loss", printed)[0]
    assert numbers("disk to device", printed)[0] > 500


def test_the_blocked_product_is_right(run):
    printed = run("blocked_product.py")
    assert numbers("block:", printed)[0] < 1e-3
    assert numbers("disk to device", printed)[0] > 100
