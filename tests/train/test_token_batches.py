"""Training on batches of varying size, against each sample run alone."""

import copy
import os
import random
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy

import forebay as fb
from forebay import hf
from forebay.errors import UsageError
from forebay.train.batches import ModelAdapter

VOCABULARY = 40
RULES = [{"max_tokens": 32}, {"batch_size": 2, "pack_to": 24}]
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 1}
ATTENTION = SIZES | {"num_attention_heads": 2, "intermediate_size": 16}


def _samples():
    generator = np.random.default_rng(0)
    for number, length in enumerate([5, 20, 3, 9, 2, 14, 7, 7, 11, 4, 24]):
        ids = generator.integers(VOCABULARY, size=length)
        prompt = length if length == 24 else number % 2 * length // 2  # One has no label at all.
        yield {"input_ids": ids, "labels": np.where(np.arange(length) < prompt, -100, ids)}


SAMPLES = list(_samples())


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return fb.pack(SAMPLES, tmp_path_factory.mktemp("tokens") / "chats.fb")


def gpt():
    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(**SIZES, n_head=2, n_positions=32, **drops, **ends)
    return transformers.GPT2LMHeadModel(config)


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**ATTENTION))


class Wrapper(nn.Module):
    """Takes neither `use_cache` nor `num_items_in_batch`."""

    def __init__(self):
        super().__init__()
        self.inner = llama()

    def forward(self, input_ids, labels=None, position_ids=None):
        return self.inner(input_ids, position_ids=position_ids, labels=labels)


class Bigram(nn.Module):
    """Returns no loss."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, VOCABULARY)

    def forward(self, input_ids):
        return self.table(input_ids)


class Recurrent(nn.Module):
    """Mixes samples, which a head that starts at zero hides. It also draws from every generator."""

    def __init__(self):
        super().__init__()
        self.table, self.cell = nn.Embedding(VOCABULARY, 8), nn.GRU(8, 8, batch_first=True)
        self.head = nn.Linear(8, VOCABULARY)
        nn.init.zeros_(self.head.weight)

    def forward(self, input_ids):
        random.random(), np.random.rand(), torch.rand(())
        return self.head(self.cell(self.table(input_ids))[0])


def logits_alone(model):
    outputs = (model(input_ids=torch.tensor(each["input_ids"])[None]) for each in SAMPLES)
    return [getattr(output, "logits", output)[0] for output in outputs]


def loss_alone(model):
    labels = torch.cat([torch.tensor(each["labels"][1:]) for each in SAMPLES])
    return cross_entropy(torch.cat([logits[:-1] for logits in logits_alone(model)]), labels)


def stepped(model):
    """The loss over all samples, and a copy of the model after a step of SGD on it."""
    model = copy.deepcopy(model)
    (loss := loss_alone(model)).backward()
    torch.optim.SGD(model.parameters(), 1).step()
    return loss.item(), model


def assert_same_weights(one, other):
    torch.testing.assert_close(dict(one.state_dict()), dict(other.state_dict()))


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("make", [gpt, Wrapper, Bigram])
def test_fit_gives_each_sample_the_loss_that_it_has_alone(tmp_path, data, make, rule):
    torch.manual_seed(0)
    _, wanted = stepped(model := make())
    loader, held_out = fb.Loader(data, shuffle=True, **rule), fb.Loader(data, **rule)
    options = {"epochs": 1, "accumulate": len(loader), "output": tmp_path}
    optimizer = torch.optim.SGD(model.parameters(), 1)
    result = fb.fit(model, loader, held_out, optimizer=optimizer, **options)
    assert_same_weights(model, wanted)
    assert result.samples == result.metrics["samples"] == len(SAMPLES)
    assert result.metrics["loss"] == pytest.approx(loss_alone(wanted).item(), rel=1e-5)
    answers = list(fb.predict(tmp_path, held_out, model=model))
    assert [answer["key"] for answer in answers] == list(map(data.key, range(len(data))))
    for answer, logits in zip(answers, logits_alone(wanted), strict=True):
        torch.testing.assert_close(torch.tensor(answer["scores"]), logits.softmax(1))


@pytest.mark.parametrize("rule", RULES)
def test_fit_resumes_and_refuses_another_grouping(tmp_path, data, rule):
    def train(folder, rule, steps):
        torch.manual_seed(0)
        optimizer = torch.optim.SGD((model := Bigram()).parameters(), 1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        loader = fb.Loader(data, shuffle=True, **rule)
        fb.fit(model, loader, scheduler=scheduler, max_steps=steps, output=tmp_path / folder)
        return model

    train("stopped", rule, 2)
    assert_same_weights(train("stopped", rule, 7), train("unbroken", rule, 7))
    with pytest.raises(UsageError, match="grouping"):
        train("stopped", rule | {list(rule)[-1]: 30}, 8)


class Weighted(Wrapper):
    """Needs a further field for each token."""

    def forward(self, input_ids, gains, labels=None, position_ids=None):
        embedded = self.inner.get_input_embeddings()(input_ids) * gains[..., None]
        return self.inner(inputs_embeds=embedded, position_ids=position_ids, labels=labels)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("with_index", [False, True])
def test_further_fields_and_indices_do_not_join_samples(tmp_path, rule, with_index):
    samples = [each | {"gains": np.ones(len(each["labels"]), np.float32)} for each in SAMPLES]
    loader = fb.Loader(fb.pack(samples, tmp_path / "d.fb"), with_index=with_index, **rule)
    _, wanted = stepped((model := Weighted()).inner)
    optimizer, run = torch.optim.SGD(model.parameters(), 1), tmp_path / "run"
    options = {"epochs": 1, "accumulate": len(loader), "output": run}
    result = fb.fit(model, loader, loader, optimizer=optimizer, **options)
    assert_same_weights(model.inner, wanted)
    assert result.metrics["loss"] == pytest.approx(loss_alone(wanted).item(), rel=1e-5)
    answers = fb.predict(run, loader, model=model)
    for answer, logits in zip(answers, logits_alone(wanted), strict=True):
        torch.testing.assert_close(torch.tensor(answer["scores"]), logits.softmax(1))


def test_the_padding_of_byte_masks_is_ignored_as_the_error_advises(tmp_path):
    generator, model = np.random.default_rng(0), nn.Conv2d(3, 3, 1)
    images = [generator.integers(256, size=(*size, 3), dtype=np.uint8) for size in [(5, 9), (7, 2)]]
    samples = [{"image": fb.Image(x), "mask": fb.Mask(x[..., 0] % 3)} for x in images]
    loader, loss = fb.Loader(samples, 2, pad=4), nn.CrossEntropyLoss(ignore_index=255)
    with pytest.raises(UsageError, match="ignore_index=255"):
        fb.fit(model, loader, epochs=1, output=tmp_path / "refused")
    metrics = fb.fit(model, loader, loader, loss=loss, epochs=1, output=tmp_path / "run").metrics
    pixels = torch.cat([torch.tensor(x).flatten(0, 1) for x in images])
    scores, y = model(pixels[..., None, None] / 255).flatten(1), pixels[:, 0].long() % 3
    assert metrics["loss"] == pytest.approx(cross_entropy(scores, y).item(), rel=1e-5)


def test_a_split_sample_counts_once_and_has_no_prediction(tmp_path, data):
    loader, model = fb.Loader(data, 2, pack_to=8, overflow="split"), Bigram()
    result = fb.fit(model, loader, loader, epochs=1, output=tmp_path)
    assert result.samples == result.metrics["samples"] == len(SAMPLES)
    with pytest.raises(UsageError, match="cut into pieces"):
        fb.predict(tmp_path, loader, model=model)


MIXING = {
    "state space": lambda: transformers.MambaForCausalLM(transformers.MambaConfig(**SIZES)),
    "alibi": lambda: transformers.BloomForCausalLM(transformers.BloomConfig(**SIZES, n_head=2)),
    "recurrent": Recurrent,
}


@pytest.mark.parametrize("make", MIXING.values(), ids=MIXING)
def test_a_model_that_mixes_samples_is_refused_before_training(tmp_path, data, make):
    torch.manual_seed(0)
    model, loader = make(), fb.Loader(data, **RULES[1])
    before = random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()
    with pytest.raises(UsageError, match=r"(?s)does not keep apart.*max_tokens="):
        fb.fit(model, fb.Loader(data, **RULES[0]), loader, output=tmp_path / "run")
    assert before == (random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist())
    assert model.training
    assert not (tmp_path / "run").exists()
    with pytest.raises(UsageError, match="does not keep apart"):
        fb.fit(model, [next(iter(loader))], output=tmp_path / "run")
    with pytest.raises(UsageError, match="does not keep apart"):
        hf.Trainer(model, settings(tmp_path), train_dataset=loader).train()


def test_rounding_is_not_taken_for_mixing():
    ModelAdapter(llama().bfloat16()).check_packing(2, 64)
    with pytest.raises(UsageError, match="does not keep apart"):
        ModelAdapter(MIXING["alibi"]().bfloat16()).check_packing(2, 64)


def settings(folder, kind=transformers.TrainingArguments, **options):
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    sgd = {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, "max_steps": 1}
    return kind(str(folder), logging_steps=1, **quiet | sgd | options)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("make", [gpt, Wrapper])
def test_the_trainer_gives_each_sample_the_loss_that_it_has_alone(tmp_path, data, make, rule):
    torch.manual_seed(0)
    loss, wanted = stepped(model := make())
    loader, seen = fb.Loader(data, shuffle=True, **rule), []
    args = settings(tmp_path, gradient_accumulation_steps=len(loader), use_cache=True)
    trainer = hf.Trainer(
        model, args, train_dataset=loader, compute_metrics=lambda given: seen.append(given) or {}
    )
    assert trainer.train().training_loss == pytest.approx(loss, rel=1e-5)
    assert_same_weights(model, wanted)
    output = trainer.predict(loader, ignore_keys=["cache"])
    assert output.metrics["test_loss"] == pytest.approx(loss_alone(wanted).item(), rel=1e-5)
    np.testing.assert_array_equal(seen[0].predictions, output.predictions)
    rows = zip(output.predictions, output.label_ids, logits_alone(wanted), SAMPLES, strict=True)
    for predicted, labels, logits, sample in rows:
        torch.testing.assert_close(torch.tensor(predicted[: len(logits)]), logits)
        assert labels[1 : len(logits)].tolist() == sample["labels"][1:].tolist()


@pytest.mark.parametrize("rule", RULES)
def test_trl_trains_adapters_on_a_pooled_model(tmp_path, data, rule, monkeypatch):
    monkeypatch.setenv("CI", "1")  # TRL then sends no telemetry.
    from peft import LoraConfig, get_peft_model
    from trl import SFTConfig, SFTTrainer

    class Mine(hf.Trainer, SFTTrainer):
        pass

    llama().save_pretrained(tmp_path / "model")
    model = hf.from_pretrained(transformers.AutoModelForCausalLM, tmp_path / "model", memory="5MB")
    model, loader = get_peft_model(model, LoraConfig(r=2)), fb.Loader(data, **rule)
    loss = loss_alone(model).item()
    args = settings(tmp_path, SFTConfig, gradient_accumulation_steps=len(loader), bf16=False)
    tokenizer = transformers.GPT2Tokenizer(vocab={"a": 0, "<|endoftext|>": 1}, merges=[])
    trainer = Mine(model, args, train_dataset=loader, processing_class=tokenizer)
    assert trainer.evaluate(loader)["eval_loss"] == pytest.approx(loss, rel=1e-5)
    assert trainer.train().training_loss == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("rule", [{"buckets": [(8, 16), (16, 8)]}, {"pad": 4}])
def test_pictures_of_varying_size_are_predicted_in_order(tmp_path, rule):
    from PIL import Image

    sizes = [(16, 8), (8, 16), (8, 16), (16, 8), (8, 16)]
    pictures = [Image.new("RGB", size, (50 * at, 0, 0)) for at, size in enumerate(sizes)]
    samples = [{"image": each, "label": at % 2} for at, each in enumerate(pictures)]
    loader = fb.Loader(data := fb.pack(samples, tmp_path / "d.fb"), 2, **rule)
    model = nn.Sequential(nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    assert fb.fit(model, loader, epochs=1, output=tmp_path / "run").samples == 5
    assert fb.evaluate(tmp_path / "run", loader, model=model)["samples"] == 5
    answers = list(fb.predict(tmp_path / "run", loader, model=model))
    assert [answer["key"] for answer in answers] == list(map(data.key, range(5)))
    wanted = model(torch.tensor([[50 * at / 255, 0, 0] for at in range(5)])[..., None, None])
    indexed = fb.evaluate(
        tmp_path / "run", fb.Loader(data, 2, with_index=True, **rule), model=model
    )
    assert indexed["loss"] == pytest.approx(cross_entropy(wanted, torch.arange(5) % 2).item(), 0.01)
    scores = torch.tensor([answer["scores"] for answer in answers])
    torch.testing.assert_close(scores, wanted.softmax(1), atol=1e-2, rtol=0)


@pytest.mark.long
def test_two_ranks_give_the_results_of_each_sample_alone(tmp_path):
    fb.pack(SAMPLES, tmp_path / "all.fb")
    fb.pack(SAMPLES[:1], tmp_path / "one.fb")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command += [Path(__file__).with_name("token_ranks.py")]
    options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
    done = subprocess.run(command, timeout=600, **options)
    assert done.returncode == 0, done.stderr
