"""The tutorial reaches the accuracy that it promises, with its commands and in Python."""

import csv
import re
from pathlib import Path

import manual
import pytest
import test_docs
import torch
from making import ROOT, events
from safetensors.torch import load_file

timm = pytest.importorskip("timm")
pytestmark = [
    pytest.mark.usefixtures("blank_charts"),
    pytest.mark.filterwarnings("ignore:.*no better than the majority class"),
]

demo_images = test_docs.demo_images
after_the_demo = test_docs.after_the_demo

PAGE = ROOT / "docs/tutorial.md"


def test_the_commands_and_the_script_reach_the_same_accuracy(after_the_demo, command):
    try:
        timm.create_model("resnet18", pretrained=True)
    except (OSError, RuntimeError) as error:
        pytest.skip(f"timm's resnet18 cannot be downloaded: {error}")

    lines = [line for line in manual.commands(PAGE) if not line.startswith("forebay demo")]
    for line in lines:
        manual.run_command(line, command)
    with open("predictions.csv") as file:
        right = [row["key"].split("/")[0] == row["label"] for row in csv.DictReader(file)]
    (script,) = manual.blocks(PAGE)
    script, promise = re.fullmatch(r"(.*)  # (about .*)\n", script, re.DOTALL).groups()
    assert manual.fulfils(str(sum(right) / len(right)), promise)

    # A second full run would double the test's time. Equal weights and an equal evaluation after a
    # few steps show that the script trains as the command does.
    (training,) = (line.split("  # ")[0] for line in lines if line.startswith("forebay train"))
    manual.run_command(f"{training} --output short --max-steps 2", command)
    manual.run(script.replace("max_steps=64", "max_steps=2"), names := {}, PAGE.name)
    torch.testing.assert_close(
        names["model"].state_dict(), load_file("short/model/model.safetensors"), rtol=0, atol=0
    )
    assert names["result"].metrics["loss"] == pytest.approx(
        events(Path("short"), "eval")[-1]["loss"]
    )
