"""The scan that the losses and the metrics call. It picks the method that suits the layout."""

import triton
import triton.language as tl

from socrates_kernels.gpu.planar import scan_planes
from socrates_kernels.gpu.rows import Layout
from socrates_kernels.gpu.scan import Scan, scan_rows
from socrates_kernels.gpu.split import Parts, merge_parts


@triton.jit
def scan(
    address: tl.tensor,
    layout: Layout,
    parts: Parts,
    row: tl.tensor,
    avoid: tl.tensor,
    inverse_temperature: tl.tensor,
    TILE: tl.constexpr,
    MEAN_GAP: tl.constexpr,
) -> Scan:
    """Scan a program's rows: as planes, by merging parts that were scanned before, or along memory."""
    if TILE.planar:
        s = scan_planes(address, layout, avoid, inverse_temperature, TILE, MEAN_GAP)
    elif TILE.split:
        s = merge_parts(parts, layout, row, avoid, inverse_temperature, TILE, MEAN_GAP)
    else:
        s = scan_rows(address, layout.classes, layout.stride, avoid, inverse_temperature, TILE, MEAN_GAP)
    return s
