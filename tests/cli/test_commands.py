import json
import os
import pty
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from making import (
    damage_record,
    encoded,
    flow_tree,
    forebay,
    picture,
    pillow,
    read_files,
    write_files,
)


@pytest.fixture
def pack(packed, folder):
    return folder.parent / "images.fb"


def test_pack_info_verify_and_unpack(folder, tmp_path, command):
    assert "103 samples in 5 classes" in command("pack", folder, tmp_path / "pack").out
    facts = json.loads(command("info", tmp_path / "pack", "--json").out)
    assert (facts["samples"], facts["class_counts"]) == (103, [21, 21, 21, 20, 20])
    assert "is intact" in command("verify", tmp_path / "pack").out
    command("unpack", tmp_path / "pack", tmp_path / "out")
    assert read_files(tmp_path / "out") == read_files(folder)


def test_packing_shows_a_bar_on_a_terminal(folder, tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "forebay", "pack", folder, tmp_path / "pack"]
    subprocess.run(command, stderr=theirs, check=True, env=os.environ | {"TERM": "xterm"})
    assert re.search(r"Packing.*/103 samples", os.read(ours, 1 << 16).decode(errors="replace"))
    os.close(ours), os.close(theirs)


def test_verify_names_a_damaged_record_and_exits_1(pack, tmp_path, command):
    damage_record(shutil.copytree(pack, tmp_path / "pack"), 0)
    assert "class0/0000.jpg" in command("verify", tmp_path / "pack", status=1).err
    found = json.loads(command("verify", tmp_path / "pack", "--json", status=1).out)
    assert (found["ok"], found["damaged"]) == (False, 1)


def test_preview_draws_the_samples(tmp_path, command, monkeypatch):
    red = np.full((40, 40, 3), (255, 0, 0), np.uint8)
    write_files(tmp_path / "source", {f"a/{n}.png": encoded(red, "PNG") for n in range(4)})
    monkeypatch.chdir(tmp_path)
    command("preview", tmp_path / "source", "--image-size", 100)
    sheet = pillow(tmp_path / "preview.png")
    assert (sheet == (255, 0, 0)).all(axis=2).sum() == 4 * 100 * 100
    assert (sheet.max(axis=2) < 128).any()  # The captions.


def test_bench_counts_what_it_loaded(pack, command):
    found = json.loads(command("bench", pack, "--seconds", 0.2, "--json").out)
    assert found["samples"] == pytest.approx(found["samples_per_s"] * found["seconds"])
    assert found["samples"] > 0


def test_bad_data_exits_1_and_a_wrong_call_2(pack, tmp_path, command):
    source = write_files(tmp_path / "source", {"a/bad.jpg": b""})
    assert "--on-error skip" in forebay("pack", source, tmp_path / "pack", status=1).stderr
    assert "does not exist" in command("info", tmp_path / "nothing", status=1).err
    assert "at least" in command("bench", pack, "--memory", "1MB", status=2).err
    forebay("pack", source, status=2)


def test_names_stay_text_in_the_terminal(tmp_path, command):
    write_files(tmp_path, {"[red]\x1b[2J/1.jpg": encoded(picture(8, 8))})
    assert "[red]\\x1b[2J" in command("info", tmp_path).out


def test_flow_is_estimated_packed_drawn_and_trained_on(tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flow_tree(tmp_path / "flow", {f"{'ab'[n % 2]}/{n}": 12 for n in range(4)}, 120, 160)
    table = command("pack", "flow", "pack", "--dry-run").out
    assert not (tmp_path / "pack").exists()
    command("pack", "flow", "pack", "--max-error", "1/16")
    facts = json.loads(command("info", "pack", "--json").out)
    assert (facts["max_error"], facts["total_frames"]) == (0.0625, 48)
    estimate = 1000 * float(re.search(r"1/16 +([\d.]+) kB .* yes", table)[1])
    assert estimate == pytest.approx(facts["bytes"], rel=0.2)
    command("preview", "pack")
    assert np.ptp(pillow(tmp_path / "preview.png"), axis=2).max() > 250
    flags = ["--model", "cnn", "--clip-length", 3, "--epochs", 1, "--output", "run"]
    command("train", "--data-train", "pack", "--data-eval", "pack", *flags)
    weights = safetensors.numpy.load_file(tmp_path / "run/model/model.safetensors")
    assert weights["0.weight"].shape[1] == 6
