"""Lightning on scikit-learn's digits, in bfloat16. Run it again with more --epochs, and it resumes.

python examples/with_lightning.py --devices 2
"""

from argparse import ArgumentParser
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import socrates_fast as sf
from socrates_fast.integrations.lightning import SocratesCallback


class Classifier(L.LightningModule):
    def __init__(self, num_samples, warmup_epochs=1):
        super().__init__()
        self.save_hyperparameters()  # With num_samples in the checkpoint, loading needs no training set.
        self.network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10 + 1))
        self.criterion = sf.SocratesLoss(num_samples, warmup_epochs=warmup_epochs)

    def forward(self, images):
        return self.network(images)

    def training_step(self, batch):
        images, labels, index = batch
        return self.criterion(self(images), labels, index)

    def validation_step(self, batch):
        images, labels = batch
        self.log("val_loss", self.criterion(self(images), labels), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def main(arguments=None):
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="runs/lightning")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--devices", type=int, default=1)
    options = parser.parse_args(arguments)

    L.seed_everything(0)
    pixels, digits = load_digits(return_X_y=True)
    everything = TensorDataset(torch.tensor(pixels / 16).float(), torch.tensor(digits))
    train_set, val_set = random_split(everything, [0.7, 0.3])

    last = options.out / "last.ckpt"
    trainer = L.Trainer(
        max_epochs=options.epochs,
        devices=options.devices,
        precision="bf16-mixed",
        callbacks=[SocratesCallback(), ModelCheckpoint(options.out, save_last=True)],
        logger=False,
    )
    trainer.fit(
        Classifier(len(train_set)),
        DataLoader(sf.WithIndex(train_set), batch_size=64, shuffle=True),
        DataLoader(val_set, batch_size=256),
        ckpt_path=last if last.exists() else None,
    )

    model = Classifier.load_from_checkpoint(last, map_location="cpu").eval()
    images, labels = val_set[:]
    with torch.no_grad():
        report = sf.evaluate(model(images), labels, idk=True)
    trainer.print(report)
    return report


if __name__ == "__main__":
    main()
