"""A mend that only newer Triton releases need, held to its effect on whichever one is installed."""

import pytest
import torch

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from pla.kernels.triton.interpreter import INTERPRETED  # noqa: E402


@triton.jit
def masked_load_kernel(x, row):
    index = tl.arange(0, 8)
    tl.load(x + index, mask=(row != -1) & (index < 5))


@pytest.mark.skipif(not INTERPRETED, reason="needs Triton's interpreter")
def test_a_scalar_comparison_spreads_into_a_mask_of_bools(monkeypatch):
    from triton.runtime.interpreter import interpreter_builder

    load, masks = interpreter_builder.create_masked_load, []

    def watched(pointers, mask, *rest):
        masks.append(mask.data.dtype.name)
        return load(pointers, mask, *rest)

    monkeypatch.setattr(interpreter_builder, "create_masked_load", watched)
    masked_load_kernel[(1,)](torch.zeros(8), 3)
    assert masks == ["bool"]
