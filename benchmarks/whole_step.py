"""Full fine-tuning with the whole step in a budget, beside gradient checkpointing.

Memory is the growth of the process after its imports, loading the model included.
"""

import contextlib
import os
import statistics
import time
from functools import partial

import harness
import outside
import torch
from harness import WORK, alternate, isolated, report, report_ratio
from huggingface_hub import snapshot_download
from transformers import AutoConfig, GPT2LMHeadModel, LlamaForCausalLM

from forebay import Pool, offload, offload_weights

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"
CLASSES = {SMOL: LlamaForCausalLM, GPT2: GPT2LMHeadModel}
# A pool's update runs during the next forward pass, so only the second step is a whole one.
STEPS = int(os.environ.get("FOREBAY_BENCH_STEPS", "3"))


def own_loss(model, tokens):
    return model(tokens, labels=tokens).loss


def chunked_loss(model, tokens):
    """torch's fused output layer and loss, which needs the training loop to know the model."""
    hidden = model.base_model(tokens).last_hidden_state[0, :-1]
    options = torch.nn.LinearCrossEntropyOptions()
    return torch.nn.functional.linear_cross_entropy(
        hidden, model.lm_head.weight, tokens[0, 1:], options=options
    )


def train(name, length, way):
    """Return the growth in MB, a step's seconds, the GB that it writes, and the last loss."""
    folder = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    config = AutoConfig.from_pretrained(folder, use_cache=False)
    before, around, pool = outside.resident(), contextlib.nullcontext(), None
    with outside.growth():
        if way in ("checkpointing", "chunked"):
            model = CLASSES[name].from_pretrained(folder, config=config, dtype=torch.float32)
            model.gradient_checkpointing_enable()
        else:
            with torch.device("meta"):
                model = CLASSES[name](config)
            offload_weights(model, pool := Pool(way, spill_dir=WORK), checkpoint=folder)
            around = offload(pool)
        optimizer, seconds = torch.optim.AdamW(model.train().parameters(), 1e-4), []
        torch.manual_seed(0)
        for tokens in torch.randint(config.vocab_size, (STEPS, 1, length)):
            started = time.perf_counter()
            with around:
                loss = (chunked_loss if way == "chunked" else own_loss)(model, tokens)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            seconds.append(time.perf_counter() - started)
    rows = pool.stats.to_dict().values() if pool else ()
    written = sum(row.get("step_written_bytes", 0) for row in rows)
    grown = outside.peak_bytes() - before
    return grown / 1e6, statistics.mean(seconds[1:]), written / 1e9, loss.item()


def compare(name, length, megabytes, most, others=()):
    ways = f"{megabytes}MB", "checkpointing", *others
    figures = alternate({way: partial(isolated, train, name, length, way) for way in ways})
    ours, *peers = (list(zip(*figures[way], strict=True)) for way in ways)
    title = f"{name.partition('/')[2]}, {length:,} tokens"
    report_ratio(f"{title}: memory in budgets", ours[0], [megabytes] * len(ours[0]), most=most)
    report(f"{title}: GB written a step", statistics.median(ours[2]))
    report(f"{title}: difference in the last loss", abs(ours[3][0] - peers[0][3][0]), most=1e-3)
    for way, peer in zip(ways[1:], peers, strict=True):
        is_main = way == "checkpointing"
        tenth = {"most": 0.1} if is_main and others else {}
        report_ratio(f"{title}: memory over {way}", ours[0], peer[0], **tenth)
        report_ratio(f"{title}: time over {way}", ours[1], peer[1], most=most if is_main else None)


def short():
    compare(SMOL, 2048, 300, 1.25, ["chunked"])


def long():
    compare(SMOL, 8192, 400, 1.25)


def large_embedding():
    compare(GPT2, 1024, 120, 1.5)


if __name__ == "__main__":
    harness.main(short, long, large_embedding)
