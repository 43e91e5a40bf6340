"""Unread tensors against the same operators on ordinary ones."""

import random

import pytest
import torch
from safetensors.torch import save_file

import forebay as fb
from forebay.memory.weights import sources
from forebay.memory.weights.files import TensorFile
from forebay.memory.weights.offloading import weights_in
from forebay.memory.weights.unread import Unread

CONVERSIONS = [
    lambda x, axis: x.transpose(0, axis),
    lambda x, axis: x.transpose(-1, axis).contiguous(),
    lambda x, axis: x.chunk(2, axis)[-1],
    lambda x, axis: x.movedim(axis, 0)[::2],
    lambda x, axis: x.reshape(x.shape[::-1]),
    lambda x, axis: torch.cat([x, x.narrow(axis, 0, 1), x.narrow(axis, 0, 0)], axis),
    lambda x, axis: torch.stack([x, x.flip(axis)], axis - x.ndim),
    lambda x, axis: x.bfloat16().float(),
    lambda x, axis: x * 2,
]


@pytest.mark.parametrize("seed", range(40))
def test_any_range_of_a_converted_tensor_is_right(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "PIECE_BYTES", 2048)
    draw, plain = random.Random(seed), torch.randn(7, 12, 30)
    save_file({"x": plain}, tmp_path / "x")
    unread = Unread(TensorFile(tmp_path / "x").tensors()["x"])
    for convert in draw.choices(CONVERSIONS, k=3):
        axis = draw.randrange(plain.ndim)
        plain, unread = convert(plain, axis), convert(unread, axis)
    source, first = unread.source(), draw.randrange(plain.numel())
    count = draw.randint(1, plain.numel() - first)
    assert torch.equal(source.read(first, count), plain.flatten()[first : first + count])
    assert torch.equal(source.pooled(weights_in(fb.Pool("200kB"))).cpu(), plain)
