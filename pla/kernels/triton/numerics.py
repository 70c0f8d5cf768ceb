"""Small fp32 functions that the kernels share."""

import triton
import triton.language as tl

from pla import _options

LOG2_E = tl.constexpr(1.4426950408889634)
NORM_EPSILON = tl.constexpr(_options.NORM_EPSILON)
# Any decay below this (in base 2) is zero in fp32. The floor keeps -inf out of differences and products with zero.
LOG_DECAY_FLOOR = tl.constexpr(-150.0)

ACTIVATED, SOFTPLUS, BOUNDED = (tl.constexpr(kind) for kind in range(3))


@triton.jit
def exponent_of(x: tl.tensor) -> tl.tensor:
    """floor(log2(|x|)); -127 for zero."""
    return ((x.to(tl.int32, bitcast=True) >> 23) & 0xFF) - 127


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def split_fp16(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two fp16 parts whose sum keeps 22 bits."""
    high = x.to(tl.float16)
    return high, (x - high.to(tl.float32)).to(tl.float16)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    return tl.where(x < 0, small, 1.0) / (1.0 + small)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """For x in [0, 1], by the series of 2 atanh(x / (2 + x)). log(1 + x) would round a slow decay away."""
    s = x / (2.0 + x)
    t = s * s
    return 2.0 * s * (1.0 + t * (1 / 3 + t * (1 / 5 + t * (1 / 7 + t * (1 / 9 + t * (1 / 11 + t * (1 / 13)))))))


@triton.jit
def activate_decay(
    x: tl.tensor,  # g + dt_bias
    rate: tl.tensor,  # exp(A_log)
    lower_bound: tl.tensor,
    softplus_beta: tl.tensor,
    softplus_threshold: tl.tensor,
    GATE: tl.constexpr,
) -> tl.tensor:
    if GATE == BOUNDED:
        log_decay = lower_bound * sigmoid(rate * x)
    else:
        y = softplus_beta * x
        softplus = (tl.maximum(y, 0.0) + log1p(tl.exp(-tl.abs(y)))) / softplus_beta
        log_decay = -rate * tl.where(y > softplus_threshold, x, softplus)
    return log_decay
