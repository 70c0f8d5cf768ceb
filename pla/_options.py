"""The argument bundles that `pla.kernels` and `pla.reference` both export."""

from dataclasses import dataclass

from torch import Tensor

CHECKPOINT_INTERVAL = 64
NORM_EPSILON = 1e-6


@dataclass(frozen=True, eq=False)
class Gate:
    """Marks `g` and `beta` as raw projections, and holds what activates them.

        x    = g + dt_bias
        g    = -exp(A_log) * softplus(x)                 without lower_bound
        g    = lower_bound * sigmoid(exp(A_log) * x)     with it
        beta = beta_scale * sigmoid(beta)

    `A_log` is `[HV]`. `dt_bias` is `[HV]` for GDN and `[HV, K]` for KDA.
    """

    A_log: Tensor
    dt_bias: Tensor
    lower_bound: float | None = None
    softplus_beta: float = 1.0
    softplus_threshold: float = 20.0
    beta_scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Checkpoints:
    """Asks for the state after `positions[n, c]` tokens of sequence n in row `slots[n, c]` of `pool`.

    An entry is used when its position is a positive multiple of 64 within the sequence and its slot is in the pool.
    """

    pool: Tensor
    positions: Tensor
    slots: Tensor
