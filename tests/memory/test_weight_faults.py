"""Random operations on pooled weights, among interrupts and write errors, beside plain torch."""

import contextlib
import copy
import errno
import functools
import gc
import io
import linecache
import os
import random
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from safetensors.torch import load_file
from torch import nn

import forebay as fb
from forebay.errors import StorageError

SOURCE = str(Path(fb.__file__).parent)
SIDE, LAYERS = 64, 6
# The least holds three weights, as four blocks each. The largest holds everything.
BUDGETS = [65_536, 100_000, 270_000, 100_000_000]
OPTIMIZERS = [
    functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9),
    functools.partial(torch.optim.AdamW, foreach=True, amsgrad=True),
    functools.partial(torch.optim.AdamW, fused=True),
    torch.optim.Adam,
]
VALUES = torch.randn(SIDE, SIDE, generator=torch.Generator().manual_seed(0)) / 8
ROWS = torch.tensor([0, 40, 63])
# Each changes `a` with exactly one operator.
CHANGES = {
    "scale": lambda a, b: a.mul_(0.9),
    "blend": lambda a, b: a.lerp_(b, 0.25),
    "temporaries": lambda a, b: a.sub_((b * b + a.abs()).sqrt(), alpha=0.1),
    "through a cast": lambda a, b: a.add_((b * 0.5).bfloat16()),
    "ordinary operand": lambda a, b: a.add_(VALUES),
    "copy": lambda a, b: a.copy_(VALUES),
    "copy transposed": lambda a, b: a.copy_(b.t().contiguous()),
    "one row": lambda a, b: a[3].add_(1),
    "one column": lambda a, b: a[:, 5].mul_(2),
    "broadcast": lambda a, b: a.add_(VALUES[0]),
    "index": lambda a, b: a.index_add_(0, ROWS, VALUES[:3]),
    "chunk": lambda a, b: a.unsafe_chunk(2)[1].neg_(),
    "product": lambda a, b: a.addmm_(b.clone(), VALUES, alpha=0.1),
    "lists": lambda a, b: torch._foreach_add_([a], [b], alpha=-0.5),
}
LAYER = st.integers(0, LAYERS - 1)
FAULTS = st.one_of(
    st.none(),
    st.tuples(st.just("interrupt"), st.integers(1, 300) | st.integers(1, 8000)),
    st.tuples(st.just("full disk"), st.integers(0, 12)),
)


@pytest.fixture(autouse=True)
def no_earlier_pools():
    """Python would discard an interrupt that struck the finalizer of an earlier test's pool."""
    gc.collect()


def network():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(SIDE, SIDE, bias=False) for _ in range(LAYERS)))


@contextlib.contextmanager
def interrupted_at(line):
    """Send Ctrl-C to this process when forebay has run so many lines."""
    left = line

    def trace(frame, event, argument):
        nonlocal left
        if not frame.f_code.co_filename.startswith(SOURCE) or frame.f_code.co_name == "_give_back":
            return None
        # Python handles no signal on entering a `try`, or just before a call of `__exit__`.
        text = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip()
        if event == "line" and not text.startswith(("with ", "try:")) and (left := left - 1) == 0:
            signal.raise_signal(signal.SIGINT)
        return trace if left > 0 else None

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)
        signal.signal(signal.SIGINT, before)


def disk_full_after(writes):
    real, allowed = os.pwritev, iter(range(writes))

    def write(*arguments):
        if next(allowed, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*arguments)

    return mock.patch("os.pwritev", write)


def attempt(action, fault):
    """Return the kind of exception that the fault caused, or `None` if the action ended."""
    faults = {"interrupt": interrupted_at, "full disk": disk_full_after}
    try:
        with faults[fault[0]](fault[1]) if fault else contextlib.nullcontext():
            action()
    except (KeyboardInterrupt, StorageError) as error:
        return type(error)
    except RuntimeError as error:  # load_state_dict wraps what it catches.
        if "Could not spill" not in str(error):
            raise
        return StorageError
    return None


def repeat_if_failed(action, fault):
    if attempt(action, fault):
        action()


def loss_of(model, autocast=False):
    with torch.autocast("cpu", enabled=autocast):
        return model(VALUES[:4]).float().tanh().square().mean()


class Training(RuleBasedStateMachine):
    """Values are compared only now and then, because reading them runs the deferred operators."""

    @initialize(
        budget=st.sampled_from(BUDGETS), optimizer=st.sampled_from(OPTIMIZERS), stored=st.booleans()
    )
    def start(self, budget, optimizer, stored):
        gc.collect()  # As in `no_earlier_pools`, for the pools of earlier examples.
        self.folder, self.pool = tempfile.TemporaryDirectory(), fb.Pool(budget)
        self.path, self.budget = Path(self.folder.name, "model.safetensors"), budget
        self.plain = network()
        fb.save_weights(self.plain, self.path)
        self.model = fb.offload_weights(
            network(), self.pool, checkpoint=self.path if stored else None
        )
        self.ours, self.theirs = (optimizer(each.parameters()) for each in (self.model, self.plain))
        self.kept = []

    @rule(name=st.sampled_from(list(CHANGES)), target_layer=LAYER, other=LAYER, fault=FAULTS)
    def change(self, name, target_layer, other, fault):
        def change(model):
            CHANGES[name](model[target_layer].weight.data, model[other].weight.data)

        before = self.plain[target_layer].weight.detach().clone()
        change(self.plain)
        failure = attempt(lambda: change(self.model), fault)
        # An error means that nothing was changed. Ctrl-C may also come just after the change.
        if failure is StorageError or (
            failure and torch.equal(self.model[target_layer].weight, before)
        ):
            change(self.model)

    @rule(layer=LAYER, kind=st.sampled_from(["clone", "half", "double", "detach"]), fault=FAULTS)
    def keep(self, layer, kind, fault):
        ours, theirs = (getattr(m[layer].weight.data, kind) for m in (self.model, self.plain))
        repeat_if_failed(lambda: self.kept.append((ours(), theirs())), fault)

    @rule(layer=LAYER, length=st.integers(60, 70), fault=FAULTS)
    def keep_the_end_of_a_long_chain(self, layer, length, fault):
        def chain(model):
            values = model[layer].weight.data.clone()
            for _ in range(length):
                values.add_(1)
            return values.half()

        repeat_if_failed(lambda: self.kept.append((chain(self.model), chain(self.plain))), fault)

    @rule(layer=LAYER, keeps_alias=st.booleans(), fault=FAULTS)
    def assign(self, layer, keeps_alias, fault):
        ours, theirs = VALUES.clone(), VALUES.clone()
        repeat_if_failed(lambda: setattr(self.model[layer].weight, "data", ours), fault)
        self.plain[layer].weight.data = theirs
        if keeps_alias:
            self.kept.append((ours, theirs))

    @rule()
    def change_and_drop_what_was_kept(self):
        for ours, theirs in self.kept:
            assert torch.equal(ours.mul_(0.5).cpu(), theirs.mul_(0.5))
        self.kept = []

    @rule(parts=st.integers(1, 2), autocast=st.booleans(), clips=st.booleans(), fault=FAULTS)
    def train(self, parts, autocast, clips, fault):
        def backward(model):
            model.zero_grad()
            for _ in range(parts):
                with fb.offload(self.pool) if model is self.model else contextlib.nullcontext():
                    loss = loss_of(model, autocast)
                loss.backward()
            if clips:
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)

        backward(self.plain)
        self.theirs.step()
        repeat_if_failed(lambda: backward(self.model), fault)
        self.ours.step()
        self.ours.zero_grad()

    @rule(fault=FAULTS)
    def save_weights(self, fault):
        repeat_if_failed(lambda: fb.save_weights(self.model, self.path), fault)
        torch.testing.assert_close(load_file(self.path), self.plain.state_dict(), rtol=0, atol=0)

    @rule(fault=FAULTS)
    def save_and_load_all(self, fault):
        torch.save([self.model.state_dict(), self.ours.state_dict()], file := io.BytesIO())
        weights, state = torch.load(io.BytesIO(file.getvalue()))
        repeat_if_failed(lambda: self.model.load_state_dict(weights), fault)
        repeat_if_failed(lambda: self.ours.load_state_dict(copy.deepcopy(state)), fault)

    @rule(fault=FAULTS)
    def evaluate(self, fault):
        with torch.inference_mode():
            attempt(lambda: loss_of(self.model), fault)
            assert loss_of(self.model) == loss_of(self.plain)

    def teardown(self):
        if not hasattr(self, "pool"):
            return
        with self.folder, self.pool:
            assert all(torch.equal(ours.cpu(), theirs) for ours, theirs in self.kept)
            for ours, theirs in zip(self.model.parameters(), self.plain.parameters(), strict=True):
                assert torch.equal(ours, theirs)
                for name, value in self.theirs.state[theirs].items():
                    assert torch.equal(self.ours.state[ours][name], value)
            assert self.pool.stats.to_dict()["device"]["peak_bytes"] <= self.budget
            assert not any(entry.holders for entry in self.pool._core._entries.values())


@pytest.mark.parametrize("examples", [6, pytest.param(60, marks=pytest.mark.long)])
def test_random_operations_give_the_weights_of_plain_torch(examples):
    chosen = settings(max_examples=examples, stateful_step_count=20, phases=[Phase.generate])
    run_state_machine_as_test(Training, settings=chosen)


@pytest.mark.parametrize("budget", [BUDGETS[0], BUDGETS[-1]])
@pytest.mark.parametrize("count", [40, pytest.param(500, marks=pytest.mark.long)])
def test_interrupts_while_updates_run_change_no_weight(budget, count):
    plain, model = network(), fb.offload_weights(network(), pool := fb.Pool(budget))
    optimizers = [torch.optim.AdamW(each.parameters()) for each in (plain, model)]
    lines, interrupts = random.Random(0), 0

    def backward():
        model.zero_grad()
        with fb.offload(pool):
            loss_of(model).backward()

    while interrupts < count:
        for most_lines in range(200, 10**9, 1000):  # Later attempts get further.
            if not attempt(backward, ("interrupt", lines.randrange(1, most_lines))):
                break
            interrupts += 1
        plain.zero_grad()
        loss_of(plain).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert all(map(torch.equal, model.parameters(), plain.parameters()))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_signal_from_a_timer_is_never_lost_in_backward():
    """Python discards an exception in a finalizer, and backward frees many pooled tensors."""
    model = fb.offload_weights(network(), pool := fb.Pool(BUDGETS[-1]))
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)

    def train_until_interrupted(seconds):
        signal.setitimer(signal.ITIMER_REAL, seconds)
        while True:
            is_due = not signal.getitimer(signal.ITIMER_REAL)[0]
            with fb.offload(pool):
                loss = model(VALUES.repeat(8, 1)).tanh().sum()
            loss.backward()
            assert not is_due

    try:
        for trial in range(100):
            with pytest.raises(KeyboardInterrupt):
                train_until_interrupted(0.0002 + 0.00003 * trial)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


@pytest.mark.parametrize("name", ["__enter__", "__exit__", "_push_mode"])
def test_an_interrupt_while_torch_calls_the_mode_leaves_none_behind(name):
    def trace(frame, event, argument):
        is_torchs = frame.f_code.co_filename in (contextlib.__file__, torch.overrides.__file__)
        if is_torchs and frame.f_code.co_name == name:
            raise KeyboardInterrupt  # This also ends the tracing.

    def interrupted():
        with fb.offload("1MB"):
            sys.settrace(trace)
            nn.functional.relu(VALUES)

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    gc.collect()
    assert not torch.overrides._get_current_function_mode_stack()
