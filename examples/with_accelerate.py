"""Hugging Face Accelerate: accelerate launch with_accelerate.py PACK

`prepare` leaves a forebay loader as it is, so four things that it does for a `DataLoader` are done
here: placing batches, saving the loader's state, ending an accumulation with the epoch, and
giving the scheduler its length. The loader finds its rank by itself.
"""

import math
import sys

import torch
from accelerate import Accelerator

import forebay as fb
from forebay import transforms as T

EPOCHS, ACCUMULATE = 2, 3


def train(path, stop_after=None, resume=False):
    """Returns the weights, and the last learning rate."""
    torch.manual_seed(0)
    accelerator = Accelerator(step_scheduler_with_optimizer=False)
    data, transform = fb.open(path), [T.RandomResizedCrop(16), T.ToTensor()]
    loader = fb.Loader(data, 16, shuffle=True, transform=transform, device=accelerator.device)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, len(data.classes)))
    optimizer = torch.optim.AdamW(model.parameters())
    # len(loader) is each rank's number of batches already.
    steps_an_epoch = math.ceil(len(loader) / ACCUMULATE)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * steps_an_epoch)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    accelerator.register_for_checkpointing(loader)
    if resume:
        accelerator.load_state("state")

    for epoch in range(loader.state_dict()["epoch"], EPOCHS):
        loader.set_epoch(epoch)
        batches = iter(loader)
        # Taking a step's batches together ends the last accumulation with the epoch.
        while group := [batch for _, batch in zip(range(ACCUMULATE), batches, strict=False)]:
            samples = sum(len(y) for _, y in group)
            for x, y in group:
                loss = torch.nn.functional.cross_entropy(model(x), y, reduction="sum")
                accelerator.backward(loss / samples)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            if scheduler.state_dict()["last_epoch"] == stop_after:
                accelerator.save_state("state")
                return None
    return accelerator.unwrap_model(model)[1].weight, scheduler.get_last_lr()[0]


if __name__ == "__main__":
    unbroken, rate = train(sys.argv[1])
    train(sys.argv[1], stop_after=4)
    resumed, _ = train(sys.argv[1], resume=True)
    print(
        f"last rate: {rate:.6f}, difference after a resume: {(resumed - unbroken).abs().max():.6f}"
    )
