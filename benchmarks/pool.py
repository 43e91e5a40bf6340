"""The pool and offload: memory and time on a deep network, and bytes moved on recorded traces."""

import contextlib
import itertools
import statistics
import time
from functools import partial

import harness
import outside
import torch
from harness import WORK, alternate, isolated, report, report_ratio
from torch import nn

import forebay as fb
from forebay.memory.policies import POLICIES

CAPACITY, SIDE = 12, 6

# Each use is a tensor's number and what is done to it. Tensors that are not put start on disk.
TRACES = {
    "backward pass": [(n, "put") for n in range(96)]
    + [use for n in range(95, 0, -1) for use in ((n, "read"), (n - 1, "read"), (n, "free"))],
    "blocked product": [
        use
        for i, j, k in itertools.product(range(SIDE), repeat=3)
        for use in (
            (i * SIDE + k, "read"),
            (SIDE**2 + k * SIDE + j, "read"),
            (2 * SIDE**2 + i * SIDE + j, "write"),
        )
    ],
    "cyclic scan": [(n, "read") for _ in range(10) for n in range(20)],
}


def moved(name, policy, size):
    """How many tensors go to the disk or come from it."""
    trace, handles = TRACES[name], {}
    with fb.Pool(CAPACITY * size, policy=policy) as pool:

        def total():
            stats = pool.stats.to_dict()
            return (stats["device_to_disk"]["bytes"] + stats["disk_to_device"]["bytes"]) // size

        if trace[0][1] != "put":
            handles = {n: pool.put(torch.zeros(size // 4)) for n in sorted({n for n, _ in trace})}
            pool.put(torch.zeros(CAPACITY * size // 4)).free()
        before, is_announced = total(), False
        for at, (number, action) in enumerate(trace):
            if action == "put":
                handles[number] = pool.put(torch.zeros(size // 4))
            elif action == "free":
                handles[number].free()
            else:
                if not is_announced:
                    is_announced = True
                    pool.plan(handles[n] for n, later in trace[at:] if later != "free")
                with getattr(handles[number], action)():
                    pass
    return total() - before


def belady(name):
    """The same, by a plain simulation that always evicts what is needed last."""
    trace, dirty, total = TRACES[name], {}, 0
    for at, (number, action) in enumerate(trace):
        if action == "free":
            del dirty[number]
            continue
        if number not in dirty:
            if len(dirty) == CAPACITY:
                coming = [n for n, _ in trace[at:]]
                need = {
                    n: (coming.index(n) if n in coming else len(coming), not dirty[n])
                    for n in dirty
                }
                total += dirty.pop(max(need, key=need.get))
            total += action != "put"
        dirty[number] = dirty.get(number, False) or action != "read"
    return total


def traces():
    for name in TRACES:
        found = {policy: moved(name, policy, 1 << 18) for policy in POLICIES}
        detail = ", ".join(f"{policy} {count}" for policy, count in found.items())
        ratio = found["planned"] / belady(name)
        report(f"{name}: planned over Belady's {belady(name)}", ratio, most=1.05, detail=detail)
        report(f"{name}: planned over the best", found["planned"] / min(found.values()), most=1)


def network(blocks):
    torch.manual_seed(0)
    return nn.Sequential(
        *(
            nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.GroupNorm(8, 64), nn.ReLU())
            for _ in range(blocks)
        )
    )


def step(model, x, way, offload):
    with offload or contextlib.nullcontext():
        if way == "checkpoint":
            y = torch.utils.checkpoint.checkpoint_sequential(model, 7, x, use_reentrant=False)
        else:
            y = model(x)
        loss = y.mean()
        del y
    loss.backward()


def measure(way):
    """The growth of resident memory at its peak, and the seconds of a step."""
    import torch.utils.checkpoint

    x, offload = torch.randn(16, 64, 56, 56), None
    step(network(7), x[:1], way, None)
    model, seconds = network(48), []
    if way not in ("plain", "checkpoint"):
        offload = fb.offload(way, spill_dir=WORK)
    with outside.growth() as grown:
        for _ in range(3):
            started = time.perf_counter()
            step(model, x, way, offload)
            seconds.append(time.perf_counter() - started)
    return grown[0] / 1e6, statistics.mean(seconds[1:])


def deep():
    runs = {way: partial(isolated, measure, way) for way in ("100MB", "plain", "checkpoint")}
    found = {way: list(zip(*rows, strict=True)) for way, rows in alternate(runs).items()}
    plain = found["plain"]
    report_ratio("plain memory over that with 100MB", plain[0], found["100MB"][0], least=8)
    report_ratio("step time with 100MB over plain", found["100MB"][1], plain[1], most=1.15)
    report_ratio("plain memory over checkpoint_sequential's", plain[0], found["checkpoint"][0])
    report_ratio("checkpoint_sequential's step time over plain", found["checkpoint"][1], plain[1])


def fits():
    """Single steps in turn, in one process: a cost of 3% is far below the noise between runs."""
    model, x, offload = network(48), torch.randn(16, 64, 56, 56), fb.offload("8GB", spill_dir=WORK)

    def seconds(context):
        started = time.perf_counter()
        step(model, x, "plain", context)
        return time.perf_counter() - started

    seconds(offload)
    times = alternate({"offload": partial(seconds, offload), "plain": partial(seconds, None)}, 11)
    report_ratio("step time when all fits, over plain", *times.values(), most=1.03)
    report(
        "bytes written when all fits", offload.stats.to_dict()["device_to_disk"]["bytes"], most=0
    )


def train_under_cap(blocks, way):
    x = torch.randn(16, 64, 56, 56)
    step(network(1), x[:1], "plain", None)
    model = network(blocks)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with outside.memory_cap(400_000_000):
        for _ in range(2):
            step(model, x, way, None if way == "plain" else fb.offload(way, spill_dir=WORK))
            optimizer.step()
            optimizer.zero_grad()
    return True


def survives(blocks, way):
    try:
        return isolated(train_under_cap, blocks, way)
    except ChildProcessError as error:
        outside.remove_abandoned_caps()
        if "ended with -9" not in str(error):
            raise
        return False


def capped():
    deepest = next(blocks for blocks in itertools.count(8) if not survives(blocks + 1, "plain"))
    detail = f"{deepest} blocks fit in 400 MB, and {deepest + 1} are killed"
    report(
        "ten times the deepest that fits trains",
        survives(10 * deepest, "100MB"),
        least=1,
        detail=detail,
    )


if __name__ == "__main__":
    harness.main(traces, deep, fits, capped)
