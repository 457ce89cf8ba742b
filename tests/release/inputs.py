"""The inputs from which a release wrote its samples, and which the tests give today's code."""

import numpy as np
import torch
from PIL import Image

RUNS = {
    "socrates": "--data images --batch-size 16 --lr 0.02 --val-fraction 0.25 --flip",
    "ccl-sc": "--loss ccl-sc --queue-size 20 --lr 0.02",
}
LOSSES = {
    "SocratesLoss": {"num_samples": 8, "warmup_epochs": 1},
    "SATLoss": {"num_samples": 8, "warmup_epochs": 1},
    "GamblersLoss": {"warmup_epochs": 1},
}


def write_images(folder):
    """Bitmaps, whose sizes are part of a run's checksums and depend on no compressor."""
    random = np.random.RandomState(0)
    for number in range(60):
        (parent := folder / ["red", "green", "blue"][number % 3]).mkdir(parents=True, exist_ok=True)
        pixels = random.randint(0, 200, (8, 8, 3)) + 20 * np.eye(3)[number % 3]
        Image.fromarray(pixels.astype(np.uint8)).save(parent / f"{number:02}.bmp")


def batch(seed, rows=8):
    """Logits of three classes and idk, labels and an index."""
    random = np.random.RandomState(seed)
    labels = random.randint(3, size=rows)
    logits = random.randn(rows, 4) + 2 * np.eye(4)[labels]
    return torch.tensor(logits, dtype=torch.float32), torch.tensor(labels), torch.arange(rows)
