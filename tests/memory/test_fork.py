"""A forked child cannot use its parent's pool, and cannot harm it."""

import subprocess
import sys

from making import python

PROGRAM = """
import io, os, signal, sys, threading, torch, forebay as fb
from forebay.errors import UsageError

torch.set_num_threads(1)
pool = fb.Pool("400kB")
handles = [pool.put(torch.full((40_000,), float(n))) for n in range(6)]
model = fb.offload_weights(torch.nn.Linear(100, 100), pool)
weight, offload = model.weight.detach().cpu(), fb.offload(pool)
x = torch.randn(50, 100, requires_grad=True)
with offload:
    loss = x.tanh().tanh().sum()
first = loss.grad_fn.next_functions[0][0].next_functions[0][0]
uses = [
    lambda: pool.put(torch.zeros(40_000)), lambda: pool.plan(handles), lambda: pool.stats,
    handles[0].read().__enter__, handles[0].write().__enter__, handles[0].prefetch,
    handles[0].free, offload.__enter__, lambda: first._saved_result,
    lambda: model(x), lambda: torch.save(model.state_dict(), io.BytesIO()),
    lambda: fb.offload_weights(torch.nn.Linear(100, 100), pool),
]
taken, forked = threading.Event(), threading.Event()

def hold():
    with model.weight.stored.weights.lock, offload._lock, pool._core.mutex:
        with pool._core.tiers.top._lock:
            taken.set()
            forked.wait()

with pool:
    with handles[5].read():
        threading.Thread(target=hold).start()
        taken.wait()
        if not (child := os.fork()):
            signal.alarm(20)
            for number, use in enumerate(uses):
                try:
                    use()
                except UsageError as error:
                    assert "before a fork" in str(error)
                else:
                    sys.exit(f"use {number} did not raise")
            handles.clear()
            with fb.Pool("8kB") as own:
                kept = [own.put(torch.ones(1024)) for _ in range(4)]
                with kept[0].read() as tensor:
                    assert tensor.sum() == 1024
            sys.exit(0)
        forked.set()
    assert os.waitpid(child, 0)[1] == 0
    for number, handle in enumerate(handles):
        with handle.read() as tensor:
            assert (tensor == number).all()
    loss.backward()
    assert torch.equal(x.grad, torch.autograd.grad(x.tanh().tanh().sum(), x)[0])
    assert torch.equal(model.weight, weight)
"""


def test_every_use_in_a_child_raises_even_if_the_locks_were_held():
    command = [sys.executable, "-W", "ignore", "-c", PROGRAM]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_child_that_needs_the_budget_does_not_evict_its_parents_tensors():
    code = """
        import os, torch, forebay as fb
        pool = fb.Pool(budget := fb.Budget("8MB"))
        handles = [pool.put(torch.zeros(250_000)) for _ in range(8)]
        if not os.fork():
            try:
                fb.Loader(range(4), memory=budget, workers=0)
            except fb.errors.BudgetError:
                print("refused", flush=True)
            os._exit(0)
        os.wait()
    """
    assert python(code) == "refused\n"
