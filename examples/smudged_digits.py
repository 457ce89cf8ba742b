"""Write the data of `make demo`: python examples/smudged_digits.py FILE.npz

A small network reads scikit-learn's digits so well that it never needs to abstain. Here a third of them fade
into a grey smudge, which leaves some of those readable and some not.
"""

import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

# A certificate takes hundreds of held-out images.
SPLITS = {"train": slice(0, 800), "val": slice(800, 1350), "test": slice(1350, None)}


def write(path: Path) -> None:
    digits = load_digits()
    random = np.random.default_rng(0)
    order = random.permutation(len(digits.target))
    clean = digits.images[order] / 16
    smudge = random.normal(0.3, 0.12, clean.shape)
    faded = random.uniform(0.6, 1, (len(clean), 1, 1)) * (random.random((len(clean), 1, 1)) < 1 / 3)
    images = (255 * ((1 - faded) * clean + faded * smudge)).clip(0, 255).astype(np.uint8)
    arrays = {}
    for name, rows in SPLITS.items():
        arrays |= {f"x_{name}": images[rows], f"y_{name}": digits.target[order][rows]}
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, **arrays)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
