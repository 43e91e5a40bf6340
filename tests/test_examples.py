import re

from making import ROOT, python


def run(name):
    return python(
        f"import runpy; runpy.run_path({str(ROOT / 'examples' / name)!r}, run_name='__main__')"
    )


def test_motion_is_learned_as_well_from_bounded_flow_as_from_exact():
    exact, bounded = map(float, re.findall(r"accuracy: ([\d.]+)%", run("motion.py")))
    assert exact > 90
    assert abs(exact - bounded) <= 1
