"""SGLang's (u, k, g) tuples, which GDN's verify of a chain keeps in place of snapshots, as PLA's `Records`.

SGLang stores the logarithm of the decay where PLA stores the factor. So whoever writes a pool's tuples must also
replay them, and a pool is claimed for both at once.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

from pla import kernels
from pla._options import MAX_WINDOW, Records

# By the storage of a claimed pool's decays: the tracking arguments that wait for the commit of this step.
_claimed: WeakKeyDictionary[UntypedStorage, dict[str, Any]] = WeakKeyDictionary()


def claim(decays: Tensor | None) -> bool:
    """`decays` is `[layers, rows, steps, HV]`, or None if the pool has no tuples."""
    if decays is None or decays.shape[2] > MAX_WINDOW:
        return False
    _claimed[decays.untyped_storage()] = {}
    return True


def as_records(u: Tensor, k: Tensor, g: Tensor, rows: Tensor) -> Records:
    """The buffers are `[..., rows, steps, HV]` followed by V, by K and by nothing."""
    return Records(k.transpose(-2, -3), u.transpose(-2, -3), g.transpose(-1, -2)[..., None], rows=rows)


def commit(
    original: Callable[..., None],
    ssm_states: Tensor,
    u_cache: Tensor,
    k_cache: Tensor,
    g_cache: Tensor,
    pool_indices: Tensor,
    cache_indices: Tensor,
    step_indices: Tensor,
    dest_indices: Tensor | None = None,
) -> None:
    """SGLang replays to the prefix cache's slots if it tracks any, and then in place. PLA does both in one pass."""
    storage = g_cache.untyped_storage()
    if storage not in _claimed:
        original(ssm_states, u_cache, k_cache, g_cache, pool_indices, cache_indices, step_indices, dest_indices)
    elif dest_indices is not None:
        _claimed[storage] = {"track_steps": step_indices, "track_slots": dest_indices}
    else:
        tracking, _claimed[storage] = _claimed[storage], {}
        records = as_records(u_cache, k_cache, g_cache, cache_indices[: len(pool_indices)])
        kernels.commit_drafts(ssm_states, records, step_indices + 1, slots=pool_indices, **tracking)
