"""The only code that differs under `TRITON_INTERPRET=1`, where it mends four faults of the interpreter.

It also spares the interpreter some work that changes no result. The interpreter's bf16 arithmetic is wrong too, but the
kernels have none: they upcast what they load.
"""

from dataclasses import replace
from typing import Any

import triton
import triton.language as tl

INTERPRETED: bool = triton.knobs.runtime.interpret

if INTERPRETED:
    from triton.runtime import interpreter
    from triton.runtime.interpreter import GridExecutor, TensorHandle, interpreter_builder

    _splat = interpreter_builder.create_splat

    def _splat_keeping_bools(block: Any, scalar: Any) -> Any:
        """A comparison keeps its operands' type, so a scalar one spreads into integers, which 3.9 refuses as a mask."""
        return _splat(block, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)

    interpreter_builder.create_splat = _splat_keeping_bools

    # It works out whether each integer operation overflows, and without `debug` drops the answer.
    _options = interpreter_builder.options
    interpreter_builder.options = replace(_options, sanitize_overflow=_options.debug)

    _patch_lang, _run_grid = interpreter._patch_lang, GridExecutor.__call__
    _patches: dict[int, Any] = {}

    def _patch_lang_once(function: Any) -> Any:
        """Every call of a jit function patches all of `triton.language`. Once for each module and launch will do."""
        module = id(function.__globals__)
        if module not in _patches:
            _patches[module] = _patch_lang(function)
        return _patches[module]

    def _run_grid_with_new_patches(*args: Any, **kwargs: Any) -> Any:
        _patches.clear()  # the previous launch undid them
        return _run_grid(*args, **kwargs)

    interpreter._patch_lang, GridExecutor.__call__ = _patch_lang_once, _run_grid_with_new_patches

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
