"""The manual's examples that need timm."""

import re

import pytest
from making import ROOT, image_folder

import forebay as fb

pytest.importorskip("timm")


def test_timms_mixup_stands_last_in_the_list(packed):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/migrating.md").read_text(), re.DOTALL)
    exec("".join(blocks), given := {"fb": fb, "data": packed})
    assert next(iter(given["loader"]))[1].shape == (16, 5)


@pytest.mark.parametrize(
    ("page", "expected"),
    [("README.md", "torch.Size([10, 3, 224, 224])"), ("docs/tutorial.md", "RandAugment: fast")],
)
@pytest.mark.filterwarnings("ignore::forebay.errors.ForebayWarning")
def test_the_first_examples_run(page, expected, tmp_path, monkeypatch, capsys, blank_charts):
    monkeypatch.chdir(tmp_path)
    image_folder(tmp_path / "forebay-demo/images/train", 10)
    (block,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    exec(block.replace("pretrained=True", "pretrained=False"), {})
    assert expected in capsys.readouterr().out
