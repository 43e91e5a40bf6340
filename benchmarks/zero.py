"""Weights in a pool, beside DeepSpeed's ZeRO-3 with its weights and optimizer state on disk.

DeepSpeed compiles its optimizer and its disk I/O, for which it needs g++ and libaio's headers.
"""

import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import harness
import outside
import torch
from harness import WORK, alternate, isolated, report_ratio

import forebay as fb

RATE, DECAY, WARM_STEPS, TIMED_STEPS = 1e-4, 0.01, 3, 5
# Smaller groups, the default I/O settings and pipelined swapping were no faster.
GROUP_ELEMENTS = 8_000_000
AIO = {"block_size": 1 << 20, "queue_depth": 32, "intra_op_parallelism": 2}


def deepspeed_step(model, folder):
    os.environ.update(DS_ACCELERATOR="cpu", RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # For ninja.
    import deepspeed

    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=0, world_size=1)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # One rank needs no all-reduce.
    disk, group = {"device": "nvme", "nvme_path": folder}, GROUP_ELEMENTS
    zero = {
        "stage": 3,
        "sub_group_size": group,
        "reduce_bucket_size": group,
        "stage3_prefetch_bucket_size": group,
        "stage3_max_live_parameters": 2 * group,
        "stage3_max_reuse_distance": 0,
        "offload_param": {
            **disk,
            "buffer_size": 1_100_000,
            "buffer_count": 20,
            "max_in_cpu": 0,
        },
        "offload_optimizer": disk,
    }
    config = {
        "train_batch_size": 1,
        "gradient_clipping": 0.0,
        "zero_optimization": zero,
        "aio": AIO,
        "optimizer": {"type": "AdamW", "params": {"lr": RATE, "weight_decay": DECAY}},
    }
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )

    def step(x, y):
        engine.backward(loss := (engine(x) - y).square().mean())
        engine.step()
        return loss.item()

    return step


def forebay_step(model, folder):
    fb.offload_weights(model, fb.Pool("50MB", spill_dir=folder))
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=DECAY, fused=True)

    def step(x, y):
        (loss := (model(x) - y).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def measure(way):
    """Returns a step's seconds and CPU seconds, the process's peak in MB, and the last loss."""
    torch.manual_seed(0)
    layers = ((torch.nn.Linear(1024, 1024), torch.nn.LayerNorm(1024)) for _ in range(32))
    model = torch.nn.Sequential(*(layer for pair in layers for layer in pair))
    x, y = torch.randn(2, 256, 1024)
    with tempfile.TemporaryDirectory(dir=WORK.absolute()) as folder:
        step = {"forebay": forebay_step, "DeepSpeed": deepspeed_step}[way](model, folder)
        for _ in range(WARM_STEPS):
            step(x, y)
        with outside.growth():
            started = time.perf_counter(), time.process_time()
            losses = [step(x, y) for _ in range(TIMED_STEPS)]
        seconds = time.perf_counter() - started[0], time.process_time() - started[1]
    return *(each / TIMED_STEPS for each in seconds), outside.peak_bytes() / 1e6, losses[-1]


def zero():
    rounds = alternate({way: partial(isolated, measure, way) for way in ("forebay", "DeepSpeed")})
    ours, theirs = (list(zip(*each, strict=True)) for each in rounds.values())
    assert abs(ours[3][0] / theirs[3][0] - 1) < 0.01, "The two must do the same work."
    report_ratio("step time over DeepSpeed's", ours[0], theirs[0], most=1)
    report_ratio("CPU time over DeepSpeed's", ours[1], theirs[1])
    report_ratio("peak of the whole process over DeepSpeed's", ours[2], theirs[2])


if __name__ == "__main__":
    harness.main(zero)
