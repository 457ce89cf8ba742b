"""Labels, given as numbers or as class names, become column numbers."""

import re
import unicodedata
from collections import Counter
from itertools import takewhile

import numpy as np

from socrates_fast.predictions.arrays import as_text

_WHOLE = re.compile(r"([+-]?\d{1,18})([.,]0*)?")
# numpy.savetxt writes 3 as 3.000000000000000000e+00.
_SCIENTIFIC = re.compile(r"[+-]?\d(\.\d+)?e\+0\d", re.I)


def canonical(name: str) -> str:
    """One spelling for a number, so that 3, 03 and 3.0 are the same label. Accents and spaces get one too."""
    name = " ".join(unicodedata.normalize("NFC", name).split())
    whole = _WHOLE.fullmatch(str(float(name)) if _SCIENTIFIC.fullmatch(name) else name)
    return str(int(whole[1])) if whole else name


def undecorated(headers: list[str]) -> list[str]:
    """Headers without the prefix and suffix that they share: `p(cat)`, `p(dog)` give `cat`, `dog`."""
    prefix = _shared_start(headers)
    suffix = _shared_start([header[len(prefix) :][::-1] for header in headers])[::-1]
    if all(header[len(prefix) : len(header) - len(suffix)].isdigit() for header in headers):
        prefix, suffix = prefix.rstrip("0123456789"), suffix.lstrip("0123456789")
    else:
        # Cut only at punctuation: `p_cat` and `p_car` share `p_ca`.
        prefix, suffix = re.sub(r"[^\W_]+$", "", prefix), re.sub(r"^[^\W_]+", "", suffix)
    return [header[len(prefix) : len(header) - len(suffix)] for header in headers]


def _shared_start(texts: list[str]) -> str:
    agreed = takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False))
    return "".join(letters[0] for letters in agreed)


def encode_labels(
    labels: np.ndarray, count: int, spellings: list[list[str]], *, idk: bool, first_row: int = 0
) -> tuple[np.ndarray, list[str] | None]:
    """Return int64 labels in [0, count), and the list of `spellings` that they were written in, if any.

    Numbers are positions. Text is read in whichever way explains the most rows: as the names of one of
    `spellings`, the earlier the better, or else as positions.
    """
    names = None
    if labels.dtype.kind in "biuf":
        encoded = labels
        valid = (labels >= 0) & (labels < count)
        if labels.dtype.kind == "f":
            valid &= labels == np.floor(labels)
    elif labels.dtype.kind in "US":
        labels = as_text(labels)
        distinct, inverse = np.unique(labels, return_inverse=True)
        readings = [*spellings, [str(position) for position in range(count)]]
        attempts = [_positions(distinct.tolist(), reading)[inverse] for reading in readings]
        best = int(np.argmax([(attempt >= 0).sum() for attempt in attempts]))
        encoded, valid = attempts[best], attempts[best] >= 0
        names = spellings[best] if best < len(spellings) else None
    else:
        raise ValueError(f"the labels have dtype {labels.dtype}; they must be whole numbers or class names")

    if not valid.all():
        row = int(valid.argmin())
        label = labels[row].item()
        where = f"label {label!r} in row {first_row + row}"
        if names is not None:
            raise ValueError(f"{where} is not one of the classes {names[:10]}{' …' * (count > 10)}")
        if isinstance(label, str) and not spellings and not _WHOLE.fullmatch(label.strip()):
            raise ValueError(f"{where} is a name, but no 'classes' say which column it is")
        cause = "is the idk column" if idk and canonical(str(label)) == str(count) else "is out of range"
        raise ValueError(f"{where} {cause}; labels must be whole numbers in [0, {count})")
    return encoded.astype(np.int64), names


def _positions(labels: list[str], names: list[str]) -> np.ndarray:
    """Each label's position in `names`, or -1. The loosest spelling that still names one class counts."""
    found = np.full(len(labels), -1)
    for spell in (lambda name: canonical(name).casefold(), canonical, str):
        spelled = [spell(name) for name in names]
        uses = Counter(spelled)
        table = {name: position for position, name in enumerate(spelled) if uses[name] == 1}
        found = np.array([table.get(spell(label), old) for label, old in zip(labels, found, strict=True)])
    return found
