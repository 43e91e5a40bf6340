import json

import pytest
import safetensors.torch
from making import ROOT

from forebay.diagnosis.stored import read_report
from forebay.errors import DataError


def test_the_public_imagenet_log_has_a_period_and_no_known_cause(public_data, command):
    found = json.loads(command("diagnose", public_data / "logs/imagenet-torch.log", "--json").out)
    assert (found["stall_period"], found["cause"]) == (10, "input")
    assert (found["wait_fraction"], found["speedup"]) == pytest.approx((0.55, 2.2), abs=0.02)
    assert "10 workers each build a batch" in " ".join(found["evidence"])
    assert "swap" in found["advice"][0]


def test_the_public_tensorfx_log_spends_its_time_evaluating(public_data):
    report = read_report(public_data / "logs/tensorfx.log")
    assert (report.cause, report.wait_fraction) == ("evaluation", None)
    assert "an evaluation every 2 steps" in " ".join(report.evidence)
    assert "never moved: it was 0.764" in " ".join(report.evidence)


def lines(style):
    """Two epochs of 41 batches: steps of 0.3 s, waits of 0.1 s on average, and a slow start.

    The lines that are shown are of batches that did not wait.
    """
    for epoch in range(2):
        for done in range(1, 42, 10):
            wait = (0.1 * done + 50 * (epoch == 0)) / done
            now = wait if done == 1 else 0
            yield {
                "torch": f"Epoch: [{epoch}][{done:3d}/41]\t"
                f"Time {now + 0.3:6.3f} ({wait + 0.3:6.3f})\t"
                f"Data {now:6.3f} ({wait:6.3f})\tLoss 6.9e+00 (7.0e+00)\tAcc@1   0.00 (  0.00)",
                "timm": f"Train: {epoch} [{done - 1:>4d}/41 ( 12%)]  Loss: 6.90 (6.91)  "
                f"Time: {now + 0.3:.3f}s,  320.00/s  ({wait + 0.3:.3f}s,  320.00/s)  "
                "LR: 1.000e-05  "
                f"Data: {now:.3f} ({wait:.3f})",
                "mm": f"05/05 10:00:00 - mmengine - \x1b[4mINFO\x1b[0m - "
                f"Epoch(train)  [{epoch + 1}]"
                f"[{done:2d}/41]  lr: 1.0e-02  eta: 0:01:00  "
                "time: 0.4000  data_time: 0.1000  loss: 6.9",
            }[style]


@pytest.mark.parametrize("style", ["torch", "timm", "mm"])
@pytest.mark.parametrize("copies", [1, 2])
def test_logs_that_show_some_batches_give_the_wait_of_all(style, copies, tmp_path):
    text = "\ufeffStarting\r\n\r\n" + "".join(f"{line}\r\n" * copies for line in lines(style))
    (tmp_path / "log").write_bytes(text.encode() + b"\xff Test: [1/9]")
    found = read_report(tmp_path / "log").to_dict()
    assert (found["batches"], found["cause"], found["stall_period"]) == (81, "input", None)
    assert found["wait_fraction"] == pytest.approx(0.25, abs=0.005)
    assert found["curves"]["training loss"][-1] == [81, 6.9]


def test_the_lines_of_several_ranks_are_not_subtracted_from_each_other(tmp_path):
    line = "Epoch: [0][{}/5000]\tTime 0.200 (0.200)\tData 0.000 ({})\n"
    text = "".join(line.format(n, mean) for n in range(1, 5000, 10) for mean in (0.012, 0.01))
    (tmp_path / "log").write_text(text)
    assert read_report(tmp_path / "log").wait_fraction == pytest.approx(0.06)


def test_our_own_metrics_are_read_even_if_cut_short(tmp_path, command):
    events = [
        {
            "event": "train",
            "step": 100,
            "samples": 1000,
            "samples_per_s": 100,
            "wait_fraction": 0.2,
        },
        {"event": "eval", "step": 100, "seconds": 30, "<script>$": 0.5},
    ]
    (tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, events)) + '\n{"event": "tr')
    assert "The page is" in command("report", tmp_path).out
    report, page = read_report(tmp_path), (tmp_path / "report.html").read_text()
    assert (report.cause, report.wait_fraction) == ("evaluation", pytest.approx(0.05))
    assert "&lt;script&gt;$" in page
    assert "<script>" not in page


def test_a_name_with_markup_stays_text(tmp_path, command):
    (path := tmp_path / "<b onload=x>[red]\x1b[2J.log").write_text("\n".join(lines("mm")))
    printed = command("report", path, "-o", page := tmp_path / "[red]\x1b[2J.html").out
    assert "[red]\\x1b[2J.html" in printed
    assert "&lt;b onload=x&gt;" in page.read_text()
    assert "<b " not in page.read_text()


def test_an_unknown_log_is_refused_with_the_known_formats(tmp_path):
    (tmp_path / "log").write_text("step 1 loss 3\n" * 5)
    with pytest.raises(DataError, match="MMEngine"):
        read_report(tmp_path / "log")


def test_the_stored_run_of_version_1_opens():
    run = ROOT / "tests/fixtures/run-v1"
    assert read_report(run).to_dict()["batches"] == 2
    assert safetensors.torch.load_file(run / "model/model.safetensors")["weight"].shape == (2, 1)
