"""Hands a packed convolution to `csrc/conv/`."""

from pla._contract import ConvCall
from pla.kernels.cuda import abi
from pla.kernels.cuda.alignment import has_aligned_rows, misaligned
from pla.kernels.cuda.build import Library
from pla.kernels.cuda.launcher import Launcher
from pla.kernels.cuda.variants import ACTIVATION_TYPES
from pla.kernels.dtypes import float64_refusal, without_float64_gates

VECTOR = 8  # channels in 16 bytes

LAUNCHERS = {
    dtype: Launcher(Library(f"conv-{name}", "conv/kernel.cu", (f"PLA_ELEMENT={element}",)))
    for dtype, (name, element) in ACTIVATION_TYPES.items()
}

ARGUMENTS = abi.layout(
    **dict.fromkeys(("x", "out", "weight"), abi.view_layout(2)),
    **dict.fromkeys(("bias", "cu_seqlens", "has_initial_state"), abi.view_layout(1)),
    state=abi.ROWS,
    **dict.fromkeys(("tokens", "sequences", "channels", "out_is_aligned"), "q"),
)
_pack = abi.packer(ARGUMENTS).pack


def declines(call: ConvCall) -> str | None:
    x = call.x
    if x.dtype not in LAUNCHERS:
        return f"it takes bf16 or fp16 activations, got {x.dtype}"
    if x.shape[1] % VECTOR:
        return f"it takes a channel count that is a multiple of {VECTOR}, got {x.shape[1]}"
    if not has_aligned_rows(x):
        return misaligned("x", x)
    return float64_refusal(call)


def load(call: ConvCall) -> None:
    LAUNCHERS[call.x.dtype].load()


def run(call: ConvCall) -> None:
    x, out, conv = call.x, call.out, without_float64_gates(call.conv)
    if x.data_ptr() == out.data_ptr():
        x = x.clone()  # a warp reads three tokens that its neighbour would overwrite
    tokens, channels = x.shape
    arguments = _pack(
        *abi.view(x, 2),
        *abi.view(out, 2),
        *abi.view(conv.weight, 2),
        *abi.view(conv.bias, 1),
        *abi.view(call.cu_seqlens, 1),
        *abi.view(call.has_initial_state, 1),
        *abi.rows(call.rows),
        tokens,
        call.sequences,
        channels,
        has_aligned_rows(out),
    )
    LAUNCHERS[x.dtype](arguments, x.device.index)
