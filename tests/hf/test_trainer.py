import gc
import json
import os
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from making import ROOT
from PIL import Image
from torch.nn.functional import cross_entropy

import forebay as fb
from forebay import hf
from forebay.errors import UsageError

IDS = torch.randint(64, (22, 8), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": ids, "labels": ids} for ids in IDS]


def gpt(memory=None, dropout=0.1):
    torch.manual_seed(0)
    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"vocab_size": 64, "n_positions": 8, "n_embd": 64, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **drops))
    model.loss_type = "ForCausalLM"  # Without it, Trainer counts a row's first label too.
    return fb.offload_weights(model, fb.Pool(memory)) if memory else model


def bart():
    """Its loss does not go through `loss_function`."""
    sizes = {"d_model": 16, "decoder_ffn_dim": 16, "decoder_attention_heads": 1, "vocab_size": 64}
    config = transformers.BartConfig(decoder_layers=1, encoder_layers=1, dropout=0, **sizes)
    return transformers.BartForCausalLM(config)


def settings(folder, kind=transformers.TrainingArguments, **options):
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}
    usual = {"logging_steps": 1, "learning_rate": 1e-2, "save_strategy": "no"}
    return kind(str(folder), **quiet | usual | options)


def losses(trainer):
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


def same_weights(one, other):
    pairs = zip(one.parameters(), other.parameters(), strict=True)
    return all(torch.equal(a.cpu(), b.cpu()) for a, b in pairs)


@pytest.fixture(autouse=True)
def quick_collections():
    """Each run collects garbage, which would walk through all of transformers' objects."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def tokens(tmp_path):
    np.save(tmp_path / "tokens.npy", IDS.flatten().numpy().astype("u2"))
    return fb.tokens(tmp_path / "tokens.npy", length=8)


def test_the_losses_are_the_stock_trainers(tmp_path):
    options = {"num_train_epochs": 2, "gradient_accumulation_steps": 2}
    args = settings(tmp_path, train_sampling_strategy="sequential", **options)
    (stock := transformers.Trainer(gpt(), args, train_dataset=ROWS)).train()
    for memory, data in (None, ROWS), (None, fb.Loader(ROWS, 8)), ("1MB", ROWS):
        args.activation_checkpointing = bool(memory)
        (ours := hf.Trainer(gpt(memory), args, train_dataset=data)).train()
        assert losses(ours) == pytest.approx(losses(stock), rel=1e-5 if memory else 0)
    args.logging_steps = 500
    hf.Trainer(gpt(), args, train_dataset=ROWS).train()
    curve = json.loads((tmp_path / "trace.json").read_text())["curves"]["training loss"]
    assert np.array(curve) == pytest.approx(np.array([*enumerate(losses(stock), 1)]), abs=1e-4)
    assert (tmp_path / "report.html").exists()


@pytest.mark.parametrize(
    "schedule",
    [
        {"eval_strategy": "epoch", "eval_on_start": True},
        {"eval_strategy": "steps", "eval_steps": 1, "eval_delay": 2},
    ],
)
def test_evaluations_leave_dropout_with_the_stock_masks(tmp_path, schedule):
    args = settings(tmp_path, train_sampling_strategy="sequential", max_steps=4, **schedule)
    evaluated = {"a": ROWS[:1], "b": ROWS[:1]}
    (stock := transformers.Trainer(gpt(), args, None, ROWS, evaluated)).train()
    evaluated["b"] = fb.Loader(ROWS[:1], 8)
    (ours := hf.Trainer(gpt(), args, None, fb.Loader(ROWS, 8), evaluated)).train()
    assert losses(ours) == losses(stock)


class Noisy:
    """Draws from torch's generator, and notes what is read."""

    def __init__(self):
        self.read = []

    def __len__(self):
        return len(IDS)

    def __getitem__(self, index):
        self.read.append(index)
        ids = (IDS[index] + torch.randint(3, (8,))) % 64
        return {"input_ids": ids, "labels": ids}


def test_a_run_resumes_bit_for_bit_from_every_step_without_reading_again(tmp_path):
    options = {"gradient_accumulation_steps": 4, "eval_strategy": "epoch", "num_train_epochs": 2}

    def run(checkpoint=None, **more):
        args, data = settings(tmp_path, **options, **more), Noisy()
        loaders = fb.Loader(data, 4, shuffle=True), fb.Loader(Noisy(), 22)
        data.read.clear()
        (trainer := hf.Trainer(gpt(), args, None, *loaders)).train(checkpoint)
        return trainer.model, data.read

    unbroken, read = run(save_strategy="steps", save_steps=1)
    for step, done in (1, 16), (2, 22), (3, 38):
        resumed, rest = run(f"{tmp_path}/checkpoint-{step}")
        assert same_weights(resumed, unbroken)
        assert rest == read[done:]
    (tmp_path / "checkpoint-4/trainer_state.json").unlink()  # It was killed while saving.
    assert run(True)[1] == read[38:]
    options["gradient_accumulation_steps"] = 1
    with pytest.raises(UsageError, match="had 2 optimizer steps"):
        run(True)


@pytest.mark.parametrize("adapts", [False, True])
def test_a_pooled_model_resumes_and_ends_with_its_best_weights(tmp_path, tokens, adapts):
    import peft

    def run(checkpoint=None):
        args = settings(
            tmp_path,
            max_steps=3,
            save_steps=1,
            save_strategy="steps",
            eval_strategy="steps",
            load_best_model_at_end=True,
            greater_is_better=True,
        )
        model, lora = gpt("1MB"), peft.LoraConfig(fan_in_fan_out=True)
        model = peft.get_peft_model(model, lora) if adapts else model
        loaders = fb.Loader(tokens, 4, shuffle=True), fb.Loader(tokens, 32)
        (trainer := hf.Trainer(model, args, None, *loaders)).train(checkpoint)
        return trainer

    unbroken = run()
    assert unbroken.state.best_global_step == 1
    assert unbroken.evaluate()["eval_loss"] == unbroken.state.best_metric
    assert losses(run(f"{tmp_path}/checkpoint-1")) == losses(unbroken)


@pytest.mark.parametrize(("make", "smoothing"), [(gpt, 0), (gpt, 0.1), (bart, 0)])
def test_tokens_are_shifted_once_and_all_counted(tmp_path, tokens, make, smoothing):
    model, (x, y) = make(dropout=0) if make is gpt else make(), next(iter(fb.Loader(tokens, 8)))
    logits = model(x, use_cache=False).logits.flatten(0, 1)
    wanted = cross_entropy(logits, y.flatten(), label_smoothing=smoothing).item()
    options = {"gradient_accumulation_steps": 2, "label_smoothing_factor": smoothing}
    trainer = hf.Trainer(
        model, settings(tmp_path, max_steps=1, **options), None, fb.Loader(tokens, 4)
    )
    trainer.train()
    assert losses(trainer) == pytest.approx([wanted], rel=1e-5)


def check_evaluation(folder):
    model = gpt().eval()
    trainer = hf.Trainer(model, settings(folder))
    for count, size in (22, 4), (5, 1), (1, 4):
        wanted = model(IDS[:count], labels=IDS[:count])
        result = trainer.predict(fb.Loader(ROWS[:count], size, shuffle=True, drop_last=count > 1))
        np.testing.assert_array_equal(result.label_ids, IDS[:count])
        np.testing.assert_allclose(result.predictions, wanted.logits.detach(), atol=1e-5)
        assert result.metrics["test_loss"] == pytest.approx(wanted.loss.item(), rel=1e-5)
    metrics = trainer.evaluate({"a": fb.Loader(ROWS, 4), "b": fb.Loader(ROWS[:1], 4)})
    assert metrics["eval_b_loss"] == pytest.approx(wanted.loss.item(), rel=1e-5)


def test_evaluation_counts_each_sample_once_and_in_order(tmp_path):
    check_evaluation(tmp_path)


def check_a_rank_without_a_sample(folder):
    args = settings(folder, num_train_epochs=1, optim="sgd", max_grad_norm=0)
    trainer = hf.Trainer(gpt(dropout=0), args, train_dataset=fb.Loader(ROWS[:1], 1))
    trainer.train()
    (plain := gpt(dropout=0))(IDS[:1], labels=IDS[:1]).loss.backward()
    torch.optim.SGD(plain.parameters(), 1e-2).step()
    torch.testing.assert_close(trainer.model.state_dict(), plain.state_dict())


def test_steps_per_second_count_the_loaders_batches(tmp_path):
    trainer, loader = hf.Trainer(gpt(), settings(tmp_path)), fb.Loader(ROWS[:6], 2)
    trainer.evaluate(loader)
    logged, predicted = trainer.state.log_history[-1], trainer.predict(loader).metrics
    for prefix, metrics in ("eval", logged), ("test", predicted):
        steps = metrics[f"{prefix}_steps_per_second"] * metrics[f"{prefix}_runtime"]
        assert round(steps) == 3


@pytest.mark.long
def test_two_ranks(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    subprocess.run([*launcher, __file__, tmp_path], check=True, timeout=300, env=environment)


@pytest.mark.parametrize(
    "option",
    [
        {"per_device_train_batch_size": 2},
        {"dataloader_num_workers": 2},
        {"dataloader_drop_last": True},
        {"data_seed": 5},
        {"auto_find_batch_size": True},
        {"data_collator": list},
    ],
)
def test_arguments_that_a_loader_would_ignore_raise(tmp_path, option):
    options = dict(option)
    collator = options.pop("data_collator", None)
    with pytest.raises(UsageError, match=next(iter(option))):
        hf.Trainer(gpt(), settings(tmp_path, **options), collator, fb.Loader(ROWS, 4))


@pytest.mark.parametrize("memory", [None, "1MB"])
def test_trls_trainer_takes_a_loader(tmp_path, tokens, monkeypatch, memory):
    monkeypatch.setenv("CI", "1")  # TRL then sends no telemetry.
    from trl import SFTConfig, SFTTrainer

    class Mine(hf.Trainer, SFTTrainer):
        pass

    tokenizer = transformers.GPT2Tokenizer(vocab={"a": 0, "<|endoftext|>": 1}, merges=[])
    model, (x, y) = gpt(dropout=0), next(iter(fb.Loader(tokens, 4)))
    wanted = cross_entropy(model(x).logits.flatten(0, 1), y.flatten()).item()
    args = settings(tmp_path, SFTConfig, max_steps=1, bf16=False)
    model = gpt(memory, dropout=0)
    trainer = Mine(model, args, train_dataset=fb.Loader(tokens, 4), processing_class=tokenizer)
    before = trainer.evaluate(fb.Loader(tokens.subset(range(4)), 4))["eval_loss"]
    trainer.train()
    assert [before, *losses(trainer)] == pytest.approx([wanted] * 2, rel=1e-5)


def test_the_stock_trainer_resumes_a_loader(tmp_path):
    class Fed(transformers.Trainer):
        def get_train_dataloader(self):
            return fb.Loader(ROWS, 8, shuffle=True)

    args = settings(tmp_path, max_steps=6, save_strategy="steps", save_steps=4)
    (unbroken := Fed(gpt(), args, train_dataset=ROWS)).train()
    (resumed := Fed(gpt(), args, train_dataset=ROWS)).train(f"{tmp_path}/checkpoint-4")
    assert same_weights(resumed.model, unbroken.model)


def test_the_image_example_learns_and_resumes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for colour in "red", "blue":
        (folder := tmp_path / "images" / colour).mkdir(parents=True)
        for number in range(40):
            Image.new("RGB", (20 + number, 20), colour).save(folder / f"{number}.png")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "image_size": 16}
    torch.manual_seed(0)
    config = transformers.ViTConfig(num_hidden_layers=1, patch_size=8, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained("model")
    transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained("model")
    monkeypatch.setattr(sys, "argv", ["classify_images.py", "images", "model"])
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    runs = [runpy.run_path(str(ROOT / "examples/classify_images.py")) for _ in range(2)]
    assert capsys.readouterr().out.count("accuracy: 100.0") == 2
    assert same_weights(*(run["model"] for run in runs))


if __name__ == "__main__":
    check_evaluation(sys.argv[1])
    check_a_rank_without_a_sample(sys.argv[1])


@pytest.mark.parametrize("method", ["train", "evaluate"])
def test_the_stock_trainer_is_told_to_use_ours_for_a_loader(method, tmp_path):
    with fb.Loader(ROWS, 2) as loader:
        given = {"train_dataset": loader, "eval_dataset": loader}
        trainer = transformers.Trainer(gpt(), settings(tmp_path), **given)
        with pytest.raises(UsageError, match=r"give it to hf\.Trainer"):
            getattr(trainer, method)()
