"""The signatures of MLA's operators. `pla._signatures` says what a signature is, and has these too."""

from torch import Tensor

from pla._contract import MlaCall, ReduceCall, check_mla_decode, check_splitk_reduce
from pla._options import LatentCache


def mla_decode(
    q: Tensor,
    q_rotary: Tensor,
    cache: LatentCache,
    page_table: Tensor,
    lengths: Tensor,
    *,
    scale: float,
    window: int = 1,
    cu_seqlens: Tensor | None = None,
    partitions: int | None = None,
    out: Tensor | None = None,
) -> MlaCall:
    """Multi-head latent attention of each request's newest tokens over its paged cache. Returns `[T, H, 512]`.

        o = softmax(scale * (q . content + q_rotary . rotary)) content

    A request's query tokens are the last of its cached ones, and each sees those up to itself.

    Args:
        q, q_rotary: `[T, H, 512]`, with the key's up-projection absorbed, and `[T, H, 64]`.
        page_table: `[N, any]`: each request's pages, in order. The tokens of a page outside the cache are left out.
        lengths: `[N]` cached tokens, the query tokens included. A query that sees none gets zeros.
        scale: the model's softmax scale. The shapes do not imply it, since q is wider than the model's heads.
        window: the most query tokens of a request, 1 to 8. Without `cu_seqlens`, every request has as many.
        cu_seqlens: `[N + 1]` offsets of the query tokens, on the device.
        partitions: splits every request this many ways, so that its bits do not depend on the batch. By default the
            GPU is shared out by the requests' lengths.
    """
    return check_mla_decode(
        q, q_rotary, cache, page_table, lengths,
        scale=scale, window=window, cu_seqlens=cu_seqlens, partitions=partitions, out=out,
    )  # fmt: skip


def mla_splitk_reduce(
    partials: Tensor,
    maxima: Tensor,
    sums: Tensor,
    *,
    base2: bool = False,
    normalized: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
) -> ReduceCall:
    """Merges the attention over several partitions of the keys, in a fixed order. Returns `[batch, rows, depth]`.

        w = exp(maxima - max(maxima));  o = sum(w * partials) / sum(w * sums)

    A partition whose sum is 0 or whose maximum is -inf adds nothing, whatever it holds. A row of only such gets zeros.

    Args:
        partials: `[partitions, batch, rows, depth]`, each the sum of `exp(score - maximum) * value`.
        maxima, sums: `[partitions, batch, rows]`; a sum is that of `exp(score - maximum)`.
        base2: the exponentials are powers of 2.
        normalized: each partial is already divided by its sum.
        cu_seqlens: `[batch + 1]` token offsets. Then `out` is required and is `[T, H, depth]`, and row `i * H + h` of
            request n goes to `out[cu_seqlens[n] + i, h]`.
        out: of any float type. The default has that of `partials`.
    """
    return check_splitk_reduce(
        partials, maxima, sums, base2=base2, normalized=normalized, cu_seqlens=cu_seqlens, out=out
    )
