"""Weights in a pool: the time and memory of a step, and a model twice a cgroup's cap."""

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

# The vocabulary, the rows that 1,024 tokens are cut into, and the budget.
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


def adamw_steps(model, loss_of, clips=False):
    """Returns a function that runs so many steps of default AdamW, and gives the seconds of one."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def run(count):
        started = time.perf_counter()
        for _ in range(count):
            loss_of(model).backward()
            if clips:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return (time.perf_counter() - started) / count

    return run


def overhead():
    """A thin GPT-2, so that Python's share is large. Each of its matrices is pooled."""
    config, tokens = GPT2Config(vocab_size=512, n_embd=128, n_head=4), torch.randint(512, (1, 32))
    plain, model = GPT2LMHeadModel(config), GPT2LMHeadModel(config)
    fb.offload_weights(model, fb.Pool("1GB"))
    pooled = sum(type(weight) is not torch.nn.Parameter for weight in model.parameters())
    ways = [adamw_steps(each, lambda m: m(tokens, labels=tokens).loss) for each in (model, plain)]
    for way in ways:
        way(5)
    ours, theirs = alternate({n: partial(way, 10) for n, way in enumerate(ways)}, 15).values()
    extra = statistics.median(a - b for a, b in zip(ours, theirs, strict=True))
    detail = f"{pooled} tensors; {1e3 * statistics.median(theirs):.0f} ms without a pool"
    report("ms a step for each pooled tensor", 1e3 * extra / pooled, most=0.5, detail=detail)


def encoder_step(memory):
    torch.manual_seed(0)
    layer = partial(torch.nn.TransformerEncoderLayer, 768, 12, 3072, batch_first=True)
    model = torch.nn.Sequential(*(layer() for _ in range(20)))
    if memory:
        fb.offload_weights(model, fb.Pool(memory, spill_dir=WORK))
    run = adamw_steps(model, lambda m: m(torch.randn(4, 256, 768)).square().mean(), clips=True)
    run(2)
    return run(1)


def encoder():
    times = alternate({way: partial(isolated, encoder_step, way) for way in ("160MB", None)})
    report_ratio("20 encoder layers in 160 MB: step time over plain", *times.values(), most=1.4)


def lora():
    import peft

    GPT2LMHeadModel(GPT2Config(vocab_size=4096)).save_pretrained(folder := WORK / "lora")
    size, tokens = (folder / "model.safetensors").stat().st_size, torch.randint(4096, (1, 64))
    for autocast in False, True:
        with torch.device("meta"):
            model = GPT2LMHeadModel(GPT2Config(vocab_size=4096))
        fb.offload_weights(model, pool := fb.Pool("60MB", spill_dir=WORK), checkpoint=folder)
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, fan_in_fan_out=True))
        loss_of = torch.autocast("cpu", enabled=autocast)(lambda m: m(tokens, labels=tokens).loss)
        adamw_steps(model, loss_of)(4)
        written = pool.stats.to_dict()["device_to_disk"]["bytes"] / 4 / size
        name = f"LoRA{' under autocast' if autocast else ''}: % of the model written in a step"
        report(name, 100 * written, most=1)
    shutil.rmtree(folder)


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
    harness.main(steps, fits, overhead, encoder, lora, capped)
