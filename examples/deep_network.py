"""Train a network whose activations are ten times the memory that they are given."""

import torch
from torch import nn

import forebay as fb


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.GroupNorm(4, 16), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1))

    def forward(self, x):
        return x + 0.1 * self.layers(x)


if __name__ == "__main__":
    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(100)))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    x = torch.randn(8, 16, 32, 32)
    offload = fb.offload(memory="10MB")
    for step in range(4):
        with offload:
            loss = (model(x) - x.roll(1, dims=3)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.3f}")
    print(offload.stats)
