"""Lines of `print(loader)`: the order, the batches, what is fast, and what to change if not."""

import dataclasses
import math

import numpy as np

from forebay._system.terminal import count, plain
from forebay.loader.producers.protocol import Producer
from forebay.loader.sampling.grouped_batches import GroupedBatches
from forebay.loader.sampling.order import Order
from forebay.loader.setup import LoaderSetup
from forebay.transforms._entries import ListItem
from forebay.transforms._floats import Unchanged
from forebay.transforms._functions import Function
from forebay.transforms._plan import Plan
from forebay.transforms._unscaled import UnscaledSample

_MEASURED_SAMPLES, _MEASURED_STEPS = 100_000, 512


def describe(setup: LoaderSetup) -> str:
    batching, engine, producer, plan = setup.batching, setup.engine, setup.producer, setup.plan
    processes = f", {count(setup.processes, 'process', 'processes')}" if setup.processes else ""
    calls = f"  calls: {setup.calls}\n" if setup.calls.collate_in_turn else ""
    return (
        f"Loader(\n  data: {setup.native or type(setup.dataset).__name__}\n"
        f"  epoch: {_describe_order(setup.order)}\n"
        f"  batches: {len(setup.steps()):,} with {_describe_batch(setup)}, "
        f"rank {batching.rank} of {batching.world_size}, "
        f"{count(engine.workers, 'worker')}{processes}\n{calls}"
        f"  plan: {str(plan) or 'samples as they are'}\n"
        f"{speed_lines(producer, plan, setup.processes)}"
        f"  memory: {engine.describe()}\n)"
    )


def _describe_order(order: Order) -> str:
    sequence = "weighted" if order.is_weighted else "shuffled" if order.shuffle else "in order"
    if order.grouping and not order.shuffle:
        sequence = "bucket by bucket" if order.rule.buckets else "longest first"
    if order.blocks:
        sequence += f" in blocks of {order.blocks.records:,}, windows of {order.blocks.window:,}"
    if order.row_groups and order.by_row_groups:
        sequence += f" in windows of {order.row_groups.window} row groups"
    if order.splits:
        sequence += ", each rank in its own"
    if order.mix:
        sequence += f", mixed {' : '.join(f'{share:.3g}' for share in order.mix)}"
    if order.repeats > 1:
        sequence += f", each {order.repeats} times"
    if order.grouping:
        table = order.grouping.table
        done = {"truncate": "truncated", "split": "split", "skip": "skipped"}
        if table.too_long:
            sequence += f", {table.too_long:,} too long and {done[order.rule.overflow]}"
        if table.empty:
            sequence += f", {table.empty:,} empty and skipped"
    return f"{count(order.size, 'sample')}, {sequence}, seed {order.seed}"


def _describe_batch(setup: LoaderSetup) -> str:
    batching, rule, order = setup.batching, setup.rule, setup.order
    if rule.buckets:
        filled = count(len(order.grouping.table.sizes) if order.grouping else 0, "bucket")
        return f"up to {count(batching.batch_size, 'sample')} from one of {filled}, no padding"
    if rule.token_limit and order.grouping:
        rows = f"{count(batching.batch_size, 'row')} of" if rule.pack_to else "up to"
        alone = dataclasses.replace(batching, rank=0, world_size=1)
        padding = _padding_share(GroupedBatches(order.grouping, alone, 0, 0))
        return f"{rows} {count(rule.token_limit, 'token')}, {padding:.1%} padding"
    if rule.pad:
        return f"{count(batching.batch_size, 'sample')}, padded to multiples of {rule.pad}"
    first = next(iter(setup.producer.shapes), None)
    sides = "×".join(map(str, first.shape)) if first else ""
    shape = f" of {sides} {np.dtype(first.dtype)}" if first and sides else ""
    if shape and isinstance(getattr(setup.producer, "template", None), UnscaledSample):
        shape += ", scaled on the device"
    return f"{count(batching.batch_size, 'sample')}{shape}"


def _padding_share(steps: GroupedBatches) -> float:
    """The share of padding in an epoch's batches, or in a long epoch in evenly spaced ones."""
    stride = 1 if steps.samples <= _MEASURED_SAMPLES else -(-len(steps) // _MEASURED_STEPS)
    tokens = places = 0
    for step in range(stride // 2, len(steps), stride):
        layout = steps.layout(step)
        tokens, places = tokens + int(layout.counts.sum()), places + math.prod(layout.shape)
    return 1 - tokens / places


def speed_lines(producer: Producer, plan: Plan, processes: int) -> str:
    late = _late_crops(plan)
    transforms = [
        (entry.name, True, late[id(entry)])
        if id(entry) in late
        else _speed_of_transform(entry, processes)
        for entry in plan.all_entries()
        if entry.name and not isinstance(entry.step, Unchanged)
    ]
    fields = [
        (name, False, "decoded whole, because the crop is not first")
        if late and how.startswith("only the crop")
        else (name, fast, how)
        for name, fast, how in producer.speeds()
    ]
    text = ""
    for heading, rows in (("fields", fields), ("transforms", transforms)):
        lines = (
            f"    {plain(name)}: {'fast' if fast else 'slow'}{', ' if how else ''}{how}"
            for name, fast, how in rows
        )
        text += "\n".join([f"  {heading}:", *dict.fromkeys(lines), ""]) if rows else ""
    return text


def _speed_of_transform(entry: ListItem, processes: int) -> tuple[str, bool, str]:
    if not isinstance(step := entry.step, Function):
        if summary := getattr(step, "_summary", ""):
            return str(entry.original), True, f"translated to {summary}"
        return entry.name, True, ""
    why = f"is not translated ({step.why_untranslated}), and " if step.why_untranslated else ""
    where = f"in {count(processes, 'process', 'processes')}" if processes else "under the GIL"
    fix = "use a transform of forebay's if one fits" + ("" if processes else ", or pass processes=")
    return entry.name, False, f"{why}runs in Python, {where}; {fix}"


def _late_crops(plan: Plan) -> dict[int, str]:
    """Find crops that save no decoding, because an earlier transform needs the whole image."""
    advice = {}
    for chain in plan.chains if plan.spec else ():
        active = (entry for entry in chain.entries if not isinstance(entry.step, Unchanged))
        entries = [entry for entry in active if entry.name and entry is not chain.clip]
        moves = [getattr(entry.step, "_moves", False) for entry in entries]
        crops = (entry for entry in entries if getattr(entry.step, "_counts_pixels", False))
        if (crop := next(crops, None)) and not all(moves[: entries.index(crop)]):
            before = entries[moves.index(False)].name
            advice[id(crop)] = (
                f"but after {before}, whole images are decoded; crop first if you can"
            )
    return advice
