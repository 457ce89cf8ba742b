"""Float32 functions that Triton lacks without libdevice, which its interpreter does not have."""

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))
LOWEST = tl.constexpr(-3.4028234663852886e38)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * LOG2_E)


@triton.jit
def one_minus_exp(x: tl.tensor) -> tl.tensor:
    """For x <= 0, accurate near 0."""
    series = 1 + x * (1 / 7)
    for term in tl.static_range(6, 1, -1):
        series = 1 + x * (1 / term) * series
    return tl.where(x > -0.4, -x * series, 1 - exp(x))


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """For finite x > -1. The second term puts back what rounding 1 + x lost."""
    total = 1 + x
    return tl.log(total) + (x - (total - 1)) / total


@triton.jit
def finite(maximum: tl.tensor) -> tl.tensor:
    """A maximum that can be subtracted: -inf minus -inf would be NaN, where the term should be 0."""
    return tl.maximum(maximum, LOWEST)


@triton.jit
def only_if(flag: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`flag & mask` for a scalar flag, which the interpreter would broadcast as a number."""
    return tl.where(flag, mask, False)


@triton.jit
def weighted(weight: tl.tensor, value: tl.tensor) -> tl.tensor:
    """A zero weight times anything, such as ln 0, is 0."""
    return tl.where(weight == 0, 0.0, weight * value)
