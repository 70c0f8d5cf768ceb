"""Which tokens and pool rows belong to each sequence.

This reads the contract apart from `pla`, so that a mistake in the check that all back ends share still shows.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pla._options import CHECKPOINT_INTERVAL
from validation.harness.arguments import Arguments, named_tensors


class Destination(NamedTuple):
    """Entry `entries[i]` goes to row `rows[i]` of the argument `pool`."""

    pool: str
    entries: Tensor  # n for a final state, n * C + c for a checkpoint
    rows: Tensor


class Routing(NamedTuple):
    offsets: Tensor  # [N + 1]
    slots: Tensor  # [N]
    live: Tensor  # [N] bool: not padding
    continues: Tensor  # [N] bool: starts from its row of `state`
    final: Destination | None
    checkpoints: Destination | None


def route(arguments: Arguments) -> Routing:
    tensors = named_tensors(arguments)
    if "cu_seqlens" in tensors:
        offsets = tensors["cu_seqlens"].long().clamp(0, len(tensors["q"]))
    else:
        offsets = torch.tensor([0, len(tensors["q"])], device=tensors["q"].device)
    slots = tensors.get("slots", torch.arange(len(offsets) - 1, device=offsets.device)).long()
    state = tensors.get("state")
    indexed = tensors.get("final_state") if state is None and "final_slots" not in tensors else state

    def in_pool(rows: Tensor, pool: Tensor | None, indexed_by_slots: bool = False) -> Tensor:
        # Only a pool that `slots` indexes has a reserved row 0.
        is_state = pool is not None and indexed is not None and pool.data_ptr() == indexed.data_ptr()
        first = int(arguments.get("slot_zero_is_padding", False) and (indexed_by_slots or is_state))
        return rows >= first if pool is None else (rows >= first) & (rows < len(pool))

    def destination(pool: str, used: Tensor, rows: Tensor) -> Destination:
        entries = used.flatten().nonzero()[:, 0]
        return Destination(pool, entries, rows.flatten()[entries])

    live = in_pool(slots, indexed, indexed_by_slots=True)
    continues = live & tensors.get("has_initial_state", True) & (state is not None)

    final = checkpoints = None
    written = "final_state" if "final_state" in tensors else "state"
    if written in tensors:
        rows = tensors.get("final_slots", slots).long()
        final = destination(written, live & in_pool(rows, tensors[written]), rows)
    if "checkpoints.pool" in tensors:
        positions, rows = tensors["checkpoints.positions"], tensors["checkpoints.slots"].long()
        used = (positions > 0) & (positions <= offsets.diff()[:, None]) & (positions % CHECKPOINT_INTERVAL == 0)
        used &= live[:, None] & in_pool(rows, tensors["checkpoints.pool"])
        checkpoints = destination("checkpoints.pool", used, rows)
    return Routing(offsets, slots, live, continues, final, checkpoints)
