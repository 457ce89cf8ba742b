"""Check prediction sets against known miss rates: python -m experiments.sets PART [FOLDER].

`simulate` fits 2,000 times on each population. `scale FOLDER` writes 4 GB of logits there, fits on their
memory map, and deletes them. `mapie FOLDER` compares set sizes on the folder's .npz files, and needs MAPIE.
"""

import argparse
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from scipy import special

import socrates_fast as sf
from experiments.certify import DELTA, print_table
from socrates_fast.predictions import load_predictions
from socrates_fast.selection.certify.miss import set_thresholds
from socrates_fast.selection.outcomes import Outcomes, Samples


class Population:
    """Samples of logits, of shape (samples, positions, classes). Fits draw from them with replacement."""

    def __init__(self, logits: np.ndarray, labels: np.ndarray) -> None:
        self.labels = labels
        self.classes = logits.shape[-1]
        others = [special.logsumexp(np.delete(logits, k, -1), -1) for k in range(self.classes)]
        self.keys = logits - np.stack(others, -1)
        self.true_keys = np.take_along_axis(self.keys, labels[..., None], -1)[..., 0]

    def draw(self, random: np.random.Generator, samples: int) -> Outcomes:
        drawn = random.integers(len(self.labels), size=samples)
        positions = self.labels.shape[1]
        layout = Samples(samples, positions, np.full(samples, positions)) if positions > 1 else None
        key = self.true_keys[drawn].ravel()
        return Outcomes(key, key > 0, samples=layout, label=self.labels[drawn].ravel())

    def miss_curve(self, label: int | None) -> tuple[np.ndarray, np.ndarray]:
        """The rising keys of one true class or of all, and the miss rate of a threshold just under each."""
        counted = np.ones(self.labels.shape, bool) if label is None else self.labels == label
        sizes = counted.sum(1)
        weights = np.repeat(1 / sizes[sizes > 0], sizes[sizes > 0]) / np.count_nonzero(sizes)
        order = np.argsort(self.true_keys[counted])
        return self.true_keys[counted][order], np.r_[0, weights[order].cumsum()]

    def coverage(self, thresholds: Sequence[float]) -> float:
        """The true share of sets with one class, estimated on about 50,000 positions."""
        keys = self.keys.reshape(-1, self.classes)[:50_000]
        return np.mean((keys >= thresholds).sum(1) == 1)


def population(shares: Sequence[float], signal: float, shape: tuple[int, int], tied: float = 0) -> Population:
    """Normal noise with `signal` added to the true class, as calibrated logits.

    A share `tied` of the noise's variance is common to the positions of a sample.
    """
    random = np.random.default_rng(0)
    classes = len(shares)
    labels = random.choice(classes, shape, p=shares)
    noise = tied**0.5 * random.standard_normal((shape[0], 1, classes))
    noise = noise + (1 - tied) ** 0.5 * random.standard_normal((*shape, classes))
    return Population(signal * (signal * np.eye(classes)[labels] + noise) + np.log(shares), labels)


def simulate(source: Population, samples: int, targets: Sequence[float], fits: int) -> tuple[float, ...]:
    """The shares of certified and of false fits, their mean coverage, and that of the true thresholds.

    One target is pooled, and several go by class. A fit is false if any class exceeds its target.
    """
    random = np.random.default_rng(0)
    by_class = len(targets) > 1
    curves = [source.miss_curve(label) for label in (range(source.classes) if by_class else [None])]
    false = []
    coverages = []
    for _ in range(fits):
        rows = source.draw(random, samples)
        groups = rows.split(rows.label, source.classes) if by_class else [rows]
        try:
            found = set_thresholds(groups, targets, DELTA, [None] * len(groups))
        except sf.UnreachableTarget:
            continue
        truths = [miss[np.searchsorted(keys, key)] for (keys, miss), key in zip(curves, found, strict=True)]
        false.append(np.greater(truths, targets).any())
        coverages.append(source.coverage(found))
    best = [keys[np.searchsorted(miss, rate) - 1] for (keys, miss), rate in zip(curves, targets, strict=True)]
    return len(false) / fits, sum(false) / fits, sum(coverages) / fits, source.coverage(best)


def simulate_part(fits: int) -> None:
    ten = population([0.1] * 10, 2.5, (200_000, 1))
    frauds = population([0.97, 0.03], 1.5, (500_000, 1))
    pixels = population([0.67, 0.3, 0.03], 1.8, (10_000, 100), tied=0.5)
    cases = [
        ("10 classes, pooled", ten, 1000, [0.1]),
        ("10 classes, by class", ten, 5000, [0.1] * 10),
        ("3% frauds, by class", frauds, 20_000, [0.1, 0.05]),
        ("3% frauds, by class", frauds, 20_000, [0.05, 0.1]),
        ("Correlated pixels, pooled", pixels, 300, [0.05]),
        ("The same by class, one with 3% of the pixels", pixels, 600, [0.2] * 3),
        (
            "Images missed throughout or not at all",
            population([1 - 1e-9, 1e-9], 1, (50_000, 4), 1),
            300,
            [0.1],
        ),
    ]

    def row(name: str, source: Population, samples: int, targets: list[float]) -> list[str]:
        certified, false, coverage, best = simulate(source, samples, targets, fits)
        asked = ", ".join(f"{target:.0%}" for target in dict.fromkeys(targets))
        shares = (f"{share:.1%}" for share in (coverage, best, coverage / best))
        return [name, f"{samples:,}", asked, f"{certified:.1%}", f"{false:.2%}", *shares]

    header = "Model | Samples | Miss | Certified | False | Coverage | Of the true thresholds | Ratio"
    print_table(header, (row(*case) for case in cases))


def scale_part(folder: Path, rows: int = 1_000_000, classes: int = 1000, block: int = 2000) -> None:
    labels = torch.randint(classes, (rows,), generator=torch.manual_seed(0))
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        path = Path(temporary, "logits.f32")
        with path.open("wb") as file:
            for part in labels.split(block):
                logits = torch.randn(len(part), classes)
                logits[range(len(part)), part] += 4
                (4 * logits).numpy().tofile(file)
        mapped = np.memmap(path, np.float32, "r", shape=(rows, classes))
        for per_class in (False, True):
            with _PeakMemory() as memory:
                start = time.perf_counter()
                fitted = sf.SetSelector.fit(mapped, labels, idk=False, miss=0.1, per_class=per_class).fitted
                seconds = time.perf_counter() - start
            print(
                f"{rows:,} rows of {classes:,} classes, per_class={per_class}: {seconds:.1f} s on "
                f"{torch.get_num_threads()} threads, with {memory.peak / 1e9:.2f} GB in the process "
                f"beside the map; mean set size {fitted.mean_size:.2f}"
            )


class _PeakMemory(threading.Thread):
    """Watches the process's own memory on Linux. The system's own peak would include the mapped file."""

    def __enter__(self) -> "_PeakMemory":
        self.peak = 0
        self.done = threading.Event()
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.done.set()
        self.join()

    def run(self) -> None:
        while not self.done.wait(0.01):
            kilobytes = Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]
            self.peak = max(self.peak, 1024 * int(kilobytes))


def mapie_part(folder: Path, miss: float = 0.05, splits: int = 100) -> None:
    """Fit on a random half and measure on the other. MAPIE gets the level that gives our measured miss."""
    from mapie.classification import SplitConformalClassifier
    from sklearn.base import BaseEstimator, ClassifierMixin

    class Given(ClassifierMixin, BaseEstimator):
        """A fitted classifier whose inputs are its probabilities."""

        def fit(self, probs: np.ndarray, labels: np.ndarray) -> "Given":
            self.classes_ = np.arange(probs.shape[1])
            return self

        def predict_proba(self, probs: np.ndarray) -> np.ndarray:
            return probs

        def predict(self, probs: np.ndarray) -> np.ndarray:
            return probs.argmax(1)

    levels = list(1 - np.linspace(miss / 4, miss, 151))

    def split_figures(probs: np.ndarray, labels: np.ndarray, seed: int) -> list[float]:
        fit, test = np.array_split(np.random.default_rng(seed).permutation(len(labels)), 2)

        def measured(sets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return 1 - sets[range(len(test)), labels[test]].mean(0), sets.sum(1).mean(0)

        selector = sf.SetSelector.fit(probs[fit], labels[fit], idk=False, kind="probs", miss=miss)
        ours = measured(selector.sets(probs[test]).numpy())
        peer = SplitConformalClassifier(Given().fit(probs, labels), levels, "lac", prefit=True)
        misses, sizes = measured(peer.conformalize(probs[fit], labels[fit]).predict_set(probs[test])[1])
        nearest = np.abs(misses - ours[0]).argmin()
        return [*ours, misses[nearest], sizes[nearest], misses[-1], sizes[-1]]

    def row(path: Path) -> list[str]:
        given = load_predictions(path)
        probs = given.values / given.values.sum(1, keepdims=True, dtype=float)
        means = np.mean([split_figures(probs, given.labels, seed) for seed in range(splits)], 0)
        pairs = [f"{means[at + 1]:.3f} at {means[at]:.2%}" for at in (0, 2, 4)]
        return [path.stem, *pairs]

    header = f"Predictions | Ours | MAPIE, same miss | MAPIE, asked for {miss:.0%}"
    print_table(header, map(row, sorted(folder.glob("*.npz"))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["simulate", "scale", "mapie"])
    parser.add_argument("folder", nargs="?", type=Path, default=Path())
    parser.add_argument("--fits", type=int, default=2000)
    arguments = parser.parse_args()
    if arguments.part == "simulate":
        simulate_part(arguments.fits)
    else:
        {"scale": scale_part, "mapie": mapie_part}[arguments.part](arguments.folder)


if __name__ == "__main__":
    main()
