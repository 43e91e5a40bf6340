"""A small network and a loop, to compare training in a pool with plain torch's."""

import contextlib

import torch
from torch import nn
from torch.optim import AdamW
from torch.utils.checkpoint import checkpoint

import forebay as fb

TIGHT, AMPLE = 400_000, 100_000_000


class Net(nn.Module):
    """Tied, of sizes that are no multiple of a vector's, and with a weight of several blocks."""

    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(701, 67), nn.Linear(67, 701, bias=False)
        self.head.weight, self.reentrant = self.embed.weight, reentrant
        self.layers = nn.Sequential(
            nn.Linear(67, 131), nn.GELU(), nn.Dropout(0.1), nn.Linear(131, 67), nn.LayerNorm(67)
        )

    def forward(self, tokens):
        x = self.embed(tokens)
        if self.reentrant is None:
            return self.head(x + self.layers(x))
        return self.head(x + checkpoint(self.layers, x, use_reentrant=self.reentrant))


def token_loss(model):
    tokens = torch.randint(701, (2, 9))
    return nn.functional.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.flatten())


def train(model, optimizer, steps=4, loss=token_loss, around=None, parts=1, clip=None, keep=False):
    torch.manual_seed(1)
    losses = []
    for _ in range(steps):
        for _ in range(parts):
            with around or contextlib.nullcontext():
                value = loss(model)
            value.backward()
            losses.append(value.item())
        if clip:
            clip(model.parameters())
        optimizer.step()
        optimizer.zero_grad(set_to_none=not keep)
    return losses


def assert_same(ours, theirs):
    ours, theirs = ours.state_dict(), theirs.state_dict()
    assert list(ours) == list(theirs)
    assert all(torch.equal(ours[name], theirs[name]) for name in ours)


def check(make, optimizer=AdamW, memory=TIGHT, offloads=False, **loop):
    plain, pool = make(), fb.Pool(memory)
    model = fb.offload_weights(make(), pool)
    expected = train(plain, optimizer(plain.parameters()), **loop)
    loop = loop | {"around": fb.offload(pool)} if offloads else loop
    assert train(model, optimizer(model.parameters()), **loop) == expected
    assert_same(model, plain)
    stats = pool.stats.to_dict()
    assert 0 < stats["device"]["peak_bytes"] <= memory
    assert bool(stats["device_to_disk"]["bytes"]) == (memory != AMPLE)
    return stats
