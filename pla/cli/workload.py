"""Scratch tensors for one decode shape: a step to check, and a chain of steps on cold rows to time."""

import math
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

import pla.kernels
import pla.reference
from pla._options import CONV_WIDTH, Conv, Gate, GatedNorm, UpdateRing
from pla.kernels.cuda.decode_configs import DecodeShape

_HEAD_DIM = 128
_MOST_QK_HEADS = 8
_RING_CAPACITY = 7
_RING_FIELDS = ("keys", "updates", "decays", "fill")

# A chain is long enough to hide the launch of its graph: this many heads, or else this many steps.
_CHAIN_HEADS = 8192
_CHAIN_STEPS = 32
_POOL_OVER_L2 = 8

# The largest difference from the reference, over its largest value.
_TOLERANCES = {torch.bfloat16: 1e-2, torch.float32: 1e-4, torch.int32: 0}

Tensors = dict[str, Tensor]
Step = Callable[[Tensor | None], object]  # takes the slots


class Workload:
    """GDN with raw gates, q/k norm and packed QKV. The rule does not enter the choice of a configuration."""

    def __init__(self, shape: DecodeShape, device: torch.device, l2_bytes: int) -> None:
        self._shape, self._device = shape, device
        self._heads = min(max(shape.heads // shape.group, 1), _MOST_QK_HEADS)
        value_heads = self._heads * shape.group
        self._requests = max(round(shape.heads / value_heads), 1)
        row_bytes = value_heads * _HEAD_DIM**2 * shape.state_dtype.itemsize
        # One replay also fills L2, as a chain of many layers does. In a shorter one, streaming shows no gain.
        steps_to_fill_l2 = math.ceil(l2_bytes / (self._requests * row_bytes))
        self.steps = max(min(_CHAIN_HEADS // shape.heads, _CHAIN_STEPS), steps_to_fill_l2)
        self._rows = max(self.steps * self._requests, math.ceil(_POOL_OVER_L2 * l2_bytes / row_bytes))

        self._generator = torch.Generator(device).manual_seed(0)
        channels = (2 * self._heads + value_heads) * _HEAD_DIM
        self._gate = Gate(*self._randn(2, value_heads, dtype=torch.float32, size=0.3))
        self._conv_weight, self._norm_weight = self._randn(channels, CONV_WIDTH, size=0.5), self._randn(_HEAD_DIM)
        self._inputs = {
            "x": self._randn(self._requests, channels),
            "g": self._randn(self._requests, value_heads) - 4,
            "beta": self._randn(self._requests, value_heads),
            "norm_gate": self._randn(self._requests, value_heads, _HEAD_DIM),
        }
        self._out = torch.empty_like(self._inputs["norm_gate"])
        self._pools = self._make_pools(value_heads, channels)

        self._slots = torch.arange(self.steps * self._requests, dtype=torch.int32, device=device)
        self._step_slots = self._slots.split(self._requests)
        self._checked_slots = self._step_slots[0].clone()
        self._checked_rows = {name: pool[: self._requests] for name, pool in self._pools.items()}
        self._start = {name: rows.clone() for name, rows in self._checked_rows.items()}
        self._trusted: Tensors | None = None
        self._step = self._bind(pla.kernels, self._inputs, self._pools, self._out)
        self._advance()  # so that its kernels are loaded before a capture

    def find_fault(self) -> str | None:
        """Runs one step. The first result that agrees with the reference sets the bits for all later ones."""
        for name, rows in self._checked_rows.items():
            rows.copy_(self._start[name])
        self._out.fill_(math.nan)
        self._step(self._checked_slots)
        result = self._checked_rows | {"out": self._out}
        if self._trusted is not None:
            unequal = [name for name in result if not torch.equal(result[name], self._trusted[name])]
            return f"its {unequal[0]} differs from that of another configuration" if unequal else None
        if wrong := self._first_off_the_reference(result):
            return f"its {wrong} is off the reference"
        self._trusted = {name: tensor.clone() for name, tensor in result.items()}
        return None

    def run_chain(self) -> None:
        """Each step takes the next rows of the pool, and so does the next replay of a graph of this call."""
        for slots in self._step_slots:
            self._step(slots)
        self._advance()

    def _advance(self) -> None:
        self._slots.add_(len(self._slots)).remainder_(self._rows)

    def _randn(self, *shape: int, dtype: torch.dtype = torch.bfloat16, size: float = 1.0) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device).normal_(0, size, generator=self._generator)

    def _make_pools(self, value_heads: int, channels: int) -> Tensors:
        state = self._randn(self._rows, value_heads, _HEAD_DIM, _HEAD_DIM, dtype=self._shape.state_dtype, size=0.1)
        pools = {"state": state if self._shape.keys_last else state.mT}
        if self._shape.layer:
            pools["conv state"] = self._randn(self._rows, CONV_WIDTH - 1, channels).mT
        if self._shape.ring:
            ring = UpdateRing.for_pool(state, "gdn", _RING_CAPACITY)
            for entries in (ring.keys, ring.updates):
                entries.normal_(0, 0.1, generator=self._generator)
            ring.decays.fill_(0.97)
            # Rows at every point of the cycle, as in serving, so that one chain costs the cycle's average.
            phases = _RING_CAPACITY - torch.arange(self._rows, device=self._device) % (_RING_CAPACITY + 1)
            ring.fill.copy_(phases[:, None])
            pools |= {f"ring.{name}": getattr(ring, name) for name in _RING_FIELDS}
        return pools

    def _bind(self, operators: ModuleType, inputs: Tensors, pools: Tensors, out: Tensor) -> Step:
        """Views are made here, once, since the host time of a step is most of the cost of recording a chain."""
        x, g, beta, state = inputs["x"], inputs["g"], inputs["beta"], pools["state"]
        options = {"gate": self._gate, "normalize_qk": True, "out": out, "ring": _ring(pools), "pdl": False}
        if self._shape.layer:
            conv = Conv(self._conv_weight, pools["conv state"])
            norm = GatedNorm(self._norm_weight, inputs["norm_gate"])
            return lambda slots: operators.gdn_layer_step(x, g, beta, state, conv, slots=slots, norm=norm, **options)
        q, k, v = x.unflatten(1, (-1, _HEAD_DIM)).tensor_split([self._heads, 2 * self._heads], 1)
        return lambda slots: operators.gdn_decode(q, k, v, g, beta, state, slots=slots, **options)

    def _first_off_the_reference(self, result: Tensors) -> str | None:
        """Over a cycle's worth of requests and the last one: float64 on all of them would outlast the timing."""
        chosen = {*range(min(self._requests, _RING_CAPACITY + 1)), self._requests - 1}
        sample = torch.tensor(sorted(chosen), device=self._device)
        inputs, expected, actual = (
            {name: tensor[sample] for name, tensor in tensors.items()}
            for tensors in (self._inputs, self._start, result)
        )
        expected["out"] = torch.empty_like(actual["out"])
        self._bind(pla.reference, inputs, expected, expected["out"])(None)
        for name, wanted in expected.items():
            error = (actual[name].float() - wanted.float()).abs().max()
            if not error <= _TOLERANCES[wanted.dtype] * wanted.abs().max():  # a NaN fails too
                return name
        return None


def _ring(pools: Tensors) -> UpdateRing | None:
    return UpdateRing(*(pools[f"ring.{name}"] for name in _RING_FIELDS)) if "ring.fill" in pools else None
