"""What verify and commit share: the records, and which of them were accepted."""

from typing import NamedTuple

import torch
from torch import Tensor

from pla._checks import FLOAT_DTYPES, INDEX_DTYPES, check_flag, check_tensor
from pla._contract.shared import Rows, Rule, check_stored_key_heads
from pla._options import MAX_RECORDS, Records


class Accepted(NamedTuple):
    """The entries of the last window that request n keeps, in order.

    They are `path[n, j]` (j itself without a path) for `j < clamp(counts[n], 0, limit)`, up to the first one that is
    outside `[0, limit)`.
    """

    counts: Tensor  # [N]
    path: Tensor | None  # [N, P]; the count is clamped to P too
    limit: int


def check_indices(name: str, indices: Tensor | None, requests: int, device: torch.device) -> None:
    if indices is not None:
        check_tensor(name, indices, (requests,), INDEX_DTYPES, device)


def check_rows(
    name: str, indices: Tensor | None, pool_name: str, rows: int, requests: int, device: torch.device
) -> None:
    check_indices(name, indices, requests, device)
    if indices is None and rows < requests:
        raise ValueError(f"{pool_name}: expected a row for each of the {requests} requests, got {rows} rows")


def check_accepted(counts: Tensor, path: Tensor | None, limit: int, requests: int, device: torch.device) -> Accepted:
    check_tensor("accepted", counts, (requests,), INDEX_DTYPES, device)
    if path is not None and check_tensor("path", path, (requests, "P"), INDEX_DTYPES, device).shape[1] == 0:
        raise ValueError("path: expected at least one column, got P = 0")
    return Accepted(counts, path, limit)


def check_records(
    records: Records, state: Tensor, slots: Tensor | None, requests: int, rule: Rule | None, key_heads: int | None
) -> Rows:
    """Returns the requests' rows of the records, which have a layer axis if `state` has.

    A commit knows neither the rule nor the key heads.
    """
    if not isinstance(records, Records):
        raise TypeError(f"records: expected a Records, got {type(records).__name__}")
    *layers, state_rows, heads, value_dim, key_dim = state.shape
    device = state.device
    keys = check_tensor("records.keys", records.keys, (*layers, "rows", "H or HV", "L", key_dim), FLOAT_DTYPES, device)
    *_, rows, stored, capacity, _ = keys.shape
    check_stored_key_heads("records.keys", stored, key_heads, heads)
    if not 1 <= capacity <= MAX_RECORDS:
        raise ValueError(f"records.keys: expected 1 to {MAX_RECORDS} entries, got L = {capacity}")
    entries = (*layers, rows, heads, capacity)
    check_tensor("records.values", records.values, (*entries, value_dim), FLOAT_DTYPES, device)
    width = "K or 1" if rule is None else key_dim if rule == "kda" else 1
    decays = check_tensor("records.decays", records.decays, (*entries, width), FLOAT_DTYPES, device)
    if decays.shape[-1] not in (1, key_dim):
        raise ValueError(f"records.decays: expected a last axis of {key_dim} or 1, got shape {list(decays.shape)}")

    check_flag("records.normalize_keys", records.normalize_keys)
    if records.betas is not None:
        if rule == "lightning":
            raise ValueError("records.betas: expected None, since Lightning has no beta, got a tensor")
        check_tensor("records.betas", records.betas, entries, FLOAT_DTYPES, device)
    elif records.normalize_keys:
        raise ValueError("records.normalize_keys: expected False without betas, where keys are stored as they are used")

    check_indices("records.rows", records.rows, requests, device)
    if records.rows is None and rows < state_rows:
        raise ValueError(
            f"records.keys: expected the {state_rows} rows of state, since slots indexes both, got {rows} rows. "
            "Pass records.rows to index them separately"
        )
    return Rows(None, slots if records.rows is None else records.rows, 0, rows)
