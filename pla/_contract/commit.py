"""The contract of commit."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pla._checks import FLOAT_DTYPES, INDEX_DTYPES, Shape, check_flag, check_tensor, check_writable
from pla._contract.decode import check_state
from pla._contract.drafts import Accepted, check_accepted, check_indices, check_records, check_rows
from pla._contract.shared import NO_ROWS, Rows
from pla._options import CONV_WIDTH, MAX_RECORDS, Records


@dataclass(slots=True)
class CommitCall:
    """The accepted tokens of N requests. Every pool and buffer has a layer axis here, and no `Rows` has a pool."""

    state: Tensor | None  # [layers, slots, HV, V, K]; None, with `records`, if only windows are restored
    records: Records | None
    record_rows: Rows
    sequences: int
    rows: Rows  # of `state` and `conv_state`
    accepted: Accepted
    track_steps: Tensor | None  # [N]: the entry after which the state also goes to `tracked`, before the final write
    tracked: Rows
    conv_state: Tensor | None  # [layers, slots, C, 3]
    conv_windows: Tensor | None  # [layers, rows, steps, C, 3]; a step outside it is not copied
    window_rows: Rows
    # [N]: the window to restore, instead of the last accepted one. With it, neither copy depends on `accepted`.
    window_steps: Tensor | None
    layered: bool  # whether the caller's tensors had the layer axis

    @property
    def out(self) -> None:
        return None

    @property
    def device(self) -> torch.device:
        return self.accepted.counts.device


def check_commit(
    state: Tensor | None,
    records: Records | None,
    accepted: Tensor,
    *,
    slots: Tensor | None,
    path: Tensor | None,
    track_steps: Tensor | None,
    track_slots: Tensor | None,
    conv_state: Tensor | None,
    conv_windows: Tensor | None,
    scratch_rows: Tensor | None,
    window_steps: Tensor | None,
    slot_zero_is_padding: bool,
) -> CommitCall:
    (requests,), device = check_tensor("accepted", accepted, ("N",), INDEX_DTYPES, None).shape, accepted.device
    check_flag("slot_zero_is_padding", slot_zero_is_padding)
    _check_pair("state", state, "records", records)
    _check_pair("conv_state", conv_state, "conv_windows", conv_windows)
    _check_pair("track_steps", track_steps, "track_slots", track_slots)
    for name, indices in (("track_steps", track_steps), ("track_slots", track_slots), ("window_steps", window_steps)):
        check_indices(name, indices, requests, device)

    record_rows = window_rows = NO_ROWS
    if state is not None and records is not None:
        pool_name, leading = "state", _check_pool("state", state, ("HV", "V", "K"), device)
        check_state(state[0] if len(leading) == 2 else state, device)
        record_rows = check_records(records, state, slots, requests, None, None)
        limit = records.keys.shape[-2]
    elif conv_state is not None:
        pool_name, leading = "conv_state", _check_pool("conv_state", conv_state, ("C", CONV_WIDTH - 1), device)
        limit = MAX_RECORDS
    else:
        raise ValueError("state: expected state or conv_state to commit to, got neither")
    check_rows("slots", slots, pool_name, leading[-1], requests, device)

    if conv_state is not None and conv_windows is not None:
        check_tensor("conv_state", conv_state, (*leading, "C", CONV_WIDTH - 1), FLOAT_DTYPES, device)
        check_writable("conv_state", conv_state)
        shape: Shape = (*leading[:-1], "rows", "steps", *conv_state.shape[-2:])
        rows, steps = check_tensor("conv_windows", conv_windows, shape, FLOAT_DTYPES, device).shape[-4:-2]
        check_rows("scratch_rows", scratch_rows, "conv_windows", rows, requests, device)
        window_rows = Rows(None, scratch_rows, 0, rows)
        limit = min(limit, steps) if state is None else limit
    elif scratch_rows is not None or window_steps is not None:
        name = "window_steps" if scratch_rows is None else "scratch_rows"
        raise ValueError(f"{name}: expected conv_windows for it to index, got None")

    layered = len(leading) == 2
    if not layered:
        state, conv_state, conv_windows = (_one_layer(x) for x in (state, conv_state, conv_windows))
        if records is not None:
            keys, values, decays = records.keys[None], records.values[None], records.decays[None]
            records = replace(records, keys=keys, values=values, decays=decays, betas=_one_layer(records.betas))
    own = Rows(None, slots, int(slot_zero_is_padding), leading[-1])
    return CommitCall(
        state, records, record_rows, requests, own, check_accepted(accepted, path, limit, requests, device),
        track_steps, NO_ROWS if track_slots is None else own._replace(slots=track_slots),
        conv_state, conv_windows, window_rows, window_steps, layered,
    )  # fmt: skip


def _check_pair(name: str, value: object, other_name: str, other: object) -> None:
    if (value is None) != (other is None):
        missing, given = (name, other_name) if value is None else (other_name, name)
        raise ValueError(f"{missing}: expected it together with {given}, got None")


def _check_pool(name: str, pool: Tensor, row_shape: Shape, device: torch.device) -> tuple[int, ...]:
    """Returns the sizes of its layer axis, if it has one, and of its slots."""
    layered = isinstance(pool, Tensor) and pool.ndim != len(row_shape) + 1
    leading = ("layers", "slots") if layered else ("slots",)
    check_writable(name, check_tensor(name, pool, (*leading, *row_shape), FLOAT_DTYPES, device))
    if layered and len(pool) == 0:
        raise ValueError(f"{name}: expected at least one layer, got shape {list(pool.shape)}")
    return tuple(pool.shape[: len(leading)])


def _one_layer(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor[None]
