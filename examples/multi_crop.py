"""Self-supervised views, two large and eight small from one decoding: python multi_crop.py PACK"""

import sys

import torch
from torch import nn

import forebay as fb
from forebay import transforms as T

if __name__ == "__main__":
    colour = [T.RandomHorizontalFlip(), T.ColorJitter(0.4, 0.4, 0.2, 0.1)]
    large = [T.RandomResizedCrop(224, scale=(0.4, 1)), *colour]
    small = [T.RandomResizedCrop(96, scale=(0.05, 0.4)), *colour]
    transform = [T.Views(*[large] * 2, *[small] * 8), T.Normalize(0.45, 0.225)]

    encoder = nn.Sequential(
        nn.Conv2d(3, 32, 8, 8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    )
    optimizer = torch.optim.Adam(encoder.parameters(), 0.01)
    for views, _ in fb.Loader(sys.argv[1], 32, shuffle=True, transform=transform):
        anchor, *others = (nn.functional.normalize(encoder(view)) for view in views)
        same = torch.arange(len(anchor))
        loss = sum(nn.functional.cross_entropy(10 * other @ anchor.T, same) for other in others) / 9
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"{len(views)} views, loss {loss.item():.3f}")
