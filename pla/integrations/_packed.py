"""Views of an engine's packed projection, and the limits of the heads in it."""

from torch import Tensor


def split_qkv(packed: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`[T, 2 H K + HV V]` as q, k and v. The pool, `[slots, HV, V, K]`, gives the sizes."""
    _, value_heads, value_dim, key_dim = state.shape
    value_width = value_heads * value_dim
    key_width = (packed.shape[1] - value_width) // 2
    q, k, v = packed.split([key_width, key_width, value_width], dim=1)
    return q.unflatten(1, (-1, key_dim)), k.unflatten(1, (-1, key_dim)), v.unflatten(1, (value_heads, value_dim))


def reason_against_heads(value_dim: int, key_dim: int) -> str | None:
    if all(size % 16 == 0 and size <= 256 for size in (value_dim, key_dim)):
        return None
    return f"PLA needs head sizes that are multiples of 16 up to 256, and K, V are {key_dim}, {value_dim}"
