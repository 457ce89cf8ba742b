"""What one kernel leaves for the next: a plane of 32-bit words, one for each row, under each name."""

import triton
import triton.language as tl

from socrates_kernels.gpu.scan import Scan

# For the gradient. A column other than the three special ones gets SCALE * exp(z - PEAK). After the planes
# comes one more word, the factor of the reduction.
PEAK, SCALE, LABEL_GRADIENT, IDK_GRADIENT, RIVAL_GRADIENT, LABEL, RIVAL, FACTOR = map(tl.constexpr, range(8))

# For the metrics.
SCANNED_PER_ROW = 7
TOP, SECOND, REST, SQUARES, LABEL_LOGIT, IDK_LOGIT, PREDICTION = map(tl.constexpr, range(SCANNED_PER_ROW))


@triton.jit
def put(at: tl.tensor, rows: tl.tensor, plane: tl.constexpr, values: tl.tensor, live: tl.tensor) -> None:
    tl.store(at + plane * rows, values.to(tl.int32, bitcast=True), live)


@triton.jit
def get(at: tl.tensor, rows: tl.tensor, plane: tl.constexpr) -> tl.tensor:
    return tl.load(at + plane * rows).to(tl.float32, bitcast=True)


@triton.jit
def put_scan(
    at: tl.tensor, rows: tl.tensor, s: Scan, z_y: tl.tensor, z_u: tl.tensor, live: tl.tensor
) -> None:
    put(at, rows, TOP, s.top, live)
    put(at, rows, SECOND, s.second, live)
    put(at, rows, REST, s.rest, live)
    put(at, rows, SQUARES, s.squares, live)
    put(at, rows, LABEL_LOGIT, z_y, live)
    put(at, rows, IDK_LOGIT, z_u, live)
    put(at, rows, PREDICTION, s.prediction, live)
