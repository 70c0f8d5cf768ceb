"""The only code that differs under `TRITON_INTERPRET=1`, where it mends four faults of the interpreter.

The interpreter's bf16 arithmetic is wrong too. The kernels have none: they upcast what they load.
"""

from typing import Any

import triton
import triton.language as tl

INTERPRETED: bool = triton.knobs.runtime.interpret

if INTERPRETED:
    from triton.runtime.interpreter import TensorHandle, interpreter_builder

    _splat = interpreter_builder.create_splat

    def _splat_keeping_bools(block: Any, scalar: Any) -> Any:
        """A comparison keeps its operands' type, so a scalar one spreads into integers, which 3.9 refuses as a mask."""
        return _splat(block, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)

    interpreter_builder.create_splat = _splat_keeping_bools

    @triton.jit
    def round_to(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
        """The interpreter truncates fp32 to bf16, so round the bits to nearest even first."""
        if dtype == tl.bfloat16:
            bits = x.to(tl.uint32, bitcast=True)
            nearest = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
            return nearest.to(tl.uint16).to(tl.bfloat16, bitcast=True)
        return x.to(dtype)

    @triton.jit
    def dot(left: tl.tensor, right: tl.tensor, addend: tl.tensor) -> tl.tensor:
        """The interpreter multiplies the bits of bf16 operands as integers."""
        return tl.dot(left.to(tl.float32), right.to(tl.float32), addend)

    def loop_bound(x: Any) -> int:
        """With numpy 2.4, Triton 3.6 cannot turn a run-time scalar into a bound of `range`."""
        return int(x.handle.data.item())

else:

    @triton.jit
    def round_to(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
        return x.to(dtype)

    @triton.jit
    def dot(left: tl.tensor, right: tl.tensor, addend: tl.tensor) -> tl.tensor:
        return tl.dot(left, right, addend)

    @triton.jit
    def loop_bound(x: tl.tensor) -> tl.tensor:
        return x
