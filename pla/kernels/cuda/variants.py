"""The head size and the types that the Hopper kernels are built for."""

import torch

HEAD_DIM = 128

# Each type's name in a library's name, and in C++.
ACTIVATION_TYPES = {torch.bfloat16: ("bf16", "nv_bfloat16"), torch.float16: ("fp16", "half")}
POOL_TYPES = {torch.float32: ("fp32", "float"), **ACTIVATION_TYPES}


def head_size_refusal(key_dim: int, value_dim: int) -> str | None:
    if key_dim == value_dim == HEAD_DIM:
        return None
    return f"it takes K = V = {HEAD_DIM}, got K = {key_dim} and V = {value_dim}"
