"""Lightning, with a stop in the middle of an epoch and a resume: python with_lightning.py PACK

Lightning saves and restores a loader's `state_dict` with its checkpoints.
"""

import sys

import lightning
import torch

import forebay as fb
from forebay import transforms as T


class Classifier(lightning.LightningModule):
    def __init__(self, classes):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, classes))
        self.seen = []

    def training_step(self, batch, batch_idx):
        x, y, indices = batch
        self.seen.append((self.current_epoch, indices.tolist()))
        return torch.nn.functional.cross_entropy(self.layers(x), y)

    def validation_step(self, batch, batch_idx):
        x, y, _ = batch
        self.log("accuracy", (self.layers(x).argmax(1) == y).float().mean(), batch_size=len(y))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def loaders(path):
    train, val = fb.open(path).split(0.2)
    options = {
        "batch_size": 16,
        "transform": [T.Resize((16, 16)), T.ToTensor()],
        "with_index": True,
    }
    return fb.Loader(train, shuffle=True, **options), fb.Loader(val, **options)


def train(path, max_steps=-1, resume=None):
    """Returns the epoch and the samples of each step."""
    model = Classifier(len(fb.open(path).classes))
    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        ".", "last", every_n_train_steps=1, enable_version_counter=False
    )
    trainer = lightning.Trainer(
        max_epochs=3, max_steps=max_steps, callbacks=saving, logger=False, enable_progress_bar=False
    )
    trainer.fit(model, *loaders(path), ckpt_path=resume)
    return model.seen


if __name__ == "__main__":
    before = train(sys.argv[1], max_steps=8)
    after = train(sys.argv[1], resume="last.ckpt")
    print(f"{len(before)} steps, then {len(after)} more from epoch {after[0][0]}")
