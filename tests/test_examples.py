import re
import runpy
import sys

import pytest
from making import ROOT


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def numbers(pattern, text):
    return list(map(float, re.findall(pattern + r" +([\d.]+)", text)))


def test_motion_is_learned_as_well_from_bounded_flow_as_from_exact(run):
    exact, bounded = numbers("accuracy:", run("motion.py"))
    assert exact > 90
    assert abs(exact - bounded) <= 1


def test_two_streams_tell_apart_what_neither_can_alone(run):
    clip, flow, fused = numbers("accuracy:", run("two_stream.py"))
    assert max(clip, flow) < 75
    assert fused > 95


def test_the_deep_network_learns_while_it_spills(run):
    printed = run("deep_network.py")
    assert numbers("loss", printed)[-1] < numbers("loss", printed)[0]
    assert numbers("disk to device", printed)[0] > 500


def test_the_blocked_product_is_right(run):
    printed = run("blocked_product.py")
    assert numbers("block:", printed)[0] < 1e-3
    assert numbers("disk to device", printed)[0] > 100


def test_segmentation_and_the_numpy_consumer_learn(run):
    assert numbers("accuracy:", run("segmentation.py"))[0] > 97
    assert numbers("accuracy:", run("with_numpy.py"))[0] > 92


def test_multi_crop_gets_ten_views(run, packed):
    assert run("multi_crop.py", packed._store.path).count("10 views") == 4


@pytest.mark.filterwarnings("ignore")
def test_accelerate_resumes_exactly_and_ends_its_schedule(run, packed):
    printed = run("with_accelerate.py", packed._store.path)
    assert numbers("rate:", printed) == numbers("resume:", printed) == [0]


@pytest.mark.filterwarnings("ignore")
def test_under_lightning_each_epoch_has_a_plain_loops_order(packed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example, path = runpy.run_path(str(ROOT / "examples/with_lightning.py")), packed._store.path
    loader, train = example["loaders"](path)[0], example["train"]
    plain = [(epoch, batch[2].tolist()) for epoch in range(3) for batch in loader]
    assert train(path) == plain
    for stop in (8, 12):
        (tmp_path / str(stop)).mkdir()
        monkeypatch.chdir(tmp_path / str(stop))
        assert train(path, max_steps=stop) + train(path, resume="last.ckpt") == plain


def test_fine_tuning_learns_and_leaves_a_model_that_transformers_loads(run, tmp_path):
    import transformers as hf

    vocabulary = {"a": 0, "b": 1, "Ġ": 2, "<|endoftext|>": 3}
    hf.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(tmp_path / "model")
    config = hf.GPT2Config(vocab_size=4, n_positions=128, n_embd=64, n_layer=1, n_head=1)
    hf.GPT2LMHeadModel(config).save_pretrained(tmp_path / "model")
    (tmp_path / "text").write_text("aab " * 200)
    losses = numbers("loss", run("fine_tune.py", "text", "model", "500kB"))
    assert losses[-1] < 0.9 * losses[0]
    assert hf.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned").config.n_embd == 64
