"""What one kernel leaves for the next: under each name, a line of 32-bit words with one for each row."""

from typing import NamedTuple

import triton
import triton.language as tl

from socrates_kernels.gpu.launch import Int32
from socrates_kernels.gpu.rows import packed
from socrates_kernels.gpu.scan import Scan

# For the gradient. First comes the factor of the reduction, repeated so that the lines are aligned. A column
# that no line names gets SCALE * exp(z - PEAK) - floor.
FACTOR_WORDS = tl.constexpr(4)
ALWAYS_SAVED = 4
PEAK, SCALE, LABEL, AT_LABEL = map(tl.constexpr, range(ALWAYS_SAVED))

# For the metrics.
SCANNED_PER_ROW = 7
TOP, SECOND, REST, SQUARES, LABEL_LOGIT, IDK_LOGIT, PREDICTION = map(tl.constexpr, range(SCANNED_PER_ROW))


class OptionalLines(NamedTuple):
    """The numbers of the lines that only some losses save, or 0. A column's gradient is in the next line."""

    at_idk: Int32
    rival: Int32
    floor: Int32
    other: Int32


class Words(NamedTuple):
    """Where a program's rows are in the first line, the length of a line, and which of those rows exist."""

    at: tl.tensor
    rows: tl.tensor
    live: tl.tensor


@triton.jit
def put(words: Words, line: tl.tensor, values: tl.tensor, TILE: tl.constexpr) -> None:
    tl.store(packed(words.at, words.rows * line, TILE), values.to(tl.int32, bitcast=True), words.live)


@triton.jit
def get_column(words: Words, line: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return tl.load(packed(words.at, words.rows * line, TILE))


@triton.jit
def get(words: Words, line: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    return tl.load(packed(words.at, words.rows * line, TILE)).to(tl.float32, bitcast=True)


@triton.jit
def put_factor(saved: tl.tensor, factor: tl.tensor) -> None:
    word = tl.arange(0, FACTOR_WORDS)
    tl.store(saved + word, (tl.zeros((FACTOR_WORDS,), tl.float32) + factor).to(tl.int32, bitcast=True))


@triton.jit
def put_scan(words: Words, s: Scan, z_y: tl.tensor, z_u: tl.tensor, TILE: tl.constexpr) -> None:
    put(words, TOP, s.top, TILE)
    put(words, SECOND, s.second, TILE)
    put(words, REST, s.rest, TILE)
    put(words, SQUARES, s.squares, TILE)
    put(words, LABEL_LOGIT, z_y, TILE)
    put(words, IDK_LOGIT, z_u, TILE)
    put(words, PREDICTION, s.prediction, TILE)
