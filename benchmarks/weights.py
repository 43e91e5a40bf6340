"""Weights in a pool: GPT-2 with AdamW at 1,024 tokens a step, and a model twice a cgroup's cap."""

import contextlib
import shutil
import statistics
import time
from functools import partial

import harness
import outside
import torch
from harness import WORK, alternate, isolated, report, report_ratio
from transformers import GPT2Config, GPT2LMHeadModel

import forebay as fb

# The vocabulary, the rows that 1,024 tokens are cut into, and the budget. The logits and their two
# gradients are one operator's operands, so a large vocabulary sets a floor that no pool can lower.
JOBS = {"GPT-2": (50257, 1, "170MB"), "GPT-2 with 4,096 words": (4096, 4, "150MB")}


class Training:
    def __init__(self, config, memory, checkpoint=None):
        torch.manual_seed(0)
        with torch.device("meta" if checkpoint else "cpu"):
            self.model = GPT2LMHeadModel(config)
        self.around = contextlib.nullcontext()
        if memory:
            self.pool = fb.Pool(memory, spill_dir=WORK)
            fb.offload_weights(self.model, self.pool, checkpoint=checkpoint)
            self.around = fb.offload(self.pool)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True)

    def step(self, rows, count=1024):
        """Returns its seconds."""
        started = time.perf_counter()
        tokens = torch.randint(self.model.config.vocab_size, (rows, count // rows))
        with self.around:
            loss = self.model(tokens, labels=tokens).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return time.perf_counter() - started


def warm_up():
    """Load the code, which is not the memory in question."""
    Training(GPT2Config(n_layer=1, n_embd=48, vocab_size=64), None).step(1, 64)


def measure(vocabulary, rows, memory):
    """Resident memory at its peak over that before the model was made, and a step's seconds."""
    warm_up()
    before = outside.resident()
    training = Training(GPT2Config(vocab_size=vocabulary), memory)
    with outside.growth():
        seconds = [training.step(rows) for _ in range(4)]
    return (outside.peak_bytes() - before) / 1e6, statistics.mean(seconds[2:])


def steps():
    for name, (vocabulary, rows, memory) in JOBS.items():
        ways = {way: partial(isolated, measure, vocabulary, rows, way) for way in (memory, None)}
        ours, plain = (list(zip(*each, strict=True)) for each in alternate(ways).values())
        report_ratio(f"{name}: plain memory over that with {memory}", plain[0], ours[0], least=8)
        report_ratio(f"{name}: step time over plain", ours[1], plain[1], most=1.4)


def fits():
    ways = {way: Training(GPT2Config(), way) for way in ("10GB", None)}
    for training in ways.values():
        training.step(4)
    times = alternate({way: partial(training.step, 4) for way, training in ways.items()})
    report_ratio("step time when all fits, over plain", *times.values(), most=1.1)


CAP = 400_000_000
LARGE = GPT2Config(vocab_size=4096, n_embd=1024, n_head=16, n_layer=16)


def write_large(folder):
    GPT2LMHeadModel(LARGE).save_pretrained(folder, max_shard_size="300MB")


def sitting(folder, last_step):
    """Returns the step that it reached."""
    warm_up()
    tokens = torch.randint(4096, (4, 1, 65), generator=torch.Generator().manual_seed(0))
    batches = [(each[:, :-1], each[:, 1:]) for each in tokens]

    def loss(output, y):
        return torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), y.flatten())

    with outside.memory_cap(CAP):
        training = Training(LARGE, "150MB", f"{folder}/model")
        settings = {"output": f"{folder}/run", "max_steps": last_step, "keep_checkpoints": 1}
        result = fb.fit(training.model, batches, loss=loss, **settings)
        fb.save_weights(training.model, f"{folder}/tuned.safetensors")
    return result.steps


def capped():
    shutil.rmtree(folder := WORK / "capped", ignore_errors=True)
    try:
        isolated(write_large, folder / "model")
        reached = [isolated(sitting, folder, last_step) for last_step in (2, 3)]
        assert reached == [2, 3]
        ratio = (folder / "tuned.safetensors").stat().st_size / CAP
        report("weights over the cap under which they train, save and resume", ratio, least=2)
    finally:
        outside.remove_abandoned_caps()
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    harness.main(steps, fits, capped)
