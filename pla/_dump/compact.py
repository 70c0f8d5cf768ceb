"""Shrinks a call's pools to the rows that it names, without changing what the call does."""

from itertools import combinations

import torch
from torch import Tensor

from pla._arguments import RECORD_BUFFERS, WINDOW_BUFFERS, Flat, same_view

_INDICES = ("slots", "final_slots", "checkpoints.slots", "track_slots", "records.rows", "scratch_rows", "page_table")
_POOLS_OF_SLOTS = (
    "state", "conv.state", "conv_state", "split_conv.state_q", "split_conv.state_k", "split_conv.state_v",
    "ring.keys", "ring.updates", "ring.decays", "ring.fill",
)  # fmt: skip


def compact_pools(flat: Flat, sequences: int) -> Flat:
    """The values to store in place of the pools and their index tensors.

    A slot becomes its rank among the slots in use. That keeps their order, so equal slots stay equal, slots past the
    end stay past the end, and the default slots 0 to `sequences - 1` stay as they are.
    """
    compacted, axis = {}, _row_axis(flat)
    for group in _groups(flat):
        indices = {name: flat[name].long() for name in group if name in _INDICES and flat.get(name) is not None}
        pools = {name: flat[name] for name in group if name not in _INDICES}
        if not pools:
            continue
        used = {slot for index in indices.values() for slot in index.flatten().tolist() if slot >= 0}
        if any(name in group and name not in indices for name in ("slots", "scratch_rows")):
            used.update(range(sequences))
        fewest_rows = min(pool.shape[axis] for pool in pools.values())
        if flat.get("slot_zero_is_padding") or not any(slot < fewest_rows for slot in used):
            used.add(0)  # the reserved row stays reserved, and no pool becomes empty
        rows = torch.tensor(sorted(used), device=next(iter(pools.values())).device)
        for name, pool in pools.items():
            compacted[name] = pool.index_select(axis, rows[rows < pool.shape[axis]])
        for name, index in indices.items():
            rank = torch.searchsorted(rows, index.contiguous())
            compacted[name] = torch.where(index < 0, index, rank).to(flat[name].dtype)
    return compacted


def _row_axis(flat: Flat) -> int:
    """1 if the pools have a layer axis, as those of a commit may."""
    return int(any(getattr(flat.get(name), "ndim", 0) == axes for name, axes in (("state", 5), ("conv_state", 4))))


def _groups(flat: Flat) -> list[set[str]]:
    """The sets of pools and index tensors that must be renumbered together."""
    written = "state" if flat.get("final_state") is None else "final_state"
    links = [(pool, "slots") for pool in _POOLS_OF_SLOTS] + [
        (written, "slots" if flat.get("final_slots") is None else "final_slots"),
        ("checkpoints.pool", "checkpoints.slots"),
        ("track_slots", "slots"),
        *((buffer, "slots" if flat.get("records.rows") is None else "records.rows") for buffer in RECORD_BUFFERS),
        *((buffer, "scratch_rows") for buffer in ("snapshots", *WINDOW_BUFFERS)),
        *((f"cache.{part}", "page_table") for part in ("content", "rotary", "scales")),
    ]
    links = [link for link in links if flat.get(link[0]) is not None]
    tensors = sorted({name for link in links for name in link if isinstance(flat.get(name), Tensor)})
    links += [(a, b) for a, b in combinations(tensors, 2) if same_view(flat[a], flat[b])]

    groups: list[set[str]] = []
    for link in links:
        joined = set(link).union(*(group for group in groups if not group.isdisjoint(link)))
        groups = [group for group in groups if group.isdisjoint(link)] + [joined]
    return groups
