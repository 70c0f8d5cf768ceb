"""Which tokens, entries and rows belong to each request of a verify or a commit.

This reads the contract apart from `pla`, so that a mistake in the check that all back ends share still shows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pla._options import MAX_RECORDS
from validation.harness.arguments import Arguments, named_tensors

RECORDS = ("records.keys", "records.values", "records.decays", "records.betas")
CONV_STATES = ("conv.state", "conv_state", *(f"split_conv.state_{part}" for part in "qkv"))
CONV_WINDOWS = ("conv_windows", *(f"split_conv.windows_{part}" for part in "qkv"))

# The arguments that each kind of write goes to.
_BUFFERS = {
    "state": ("state",),
    "snapshots": ("snapshots",),
    "records": RECORDS,
    "conv_state": CONV_STATES,
    "conv_windows": CONV_WINDOWS,
}


@dataclass
class Request:
    """One that is not padding. A row is None if it lies outside its buffer."""

    number: int
    slot: int
    record_row: int | None
    window_row: int | None
    entries: list[int]  # accepted
    tokens: range = range(0)
    parents: list[int] = field(default_factory=list)
    # For each kind of buffer, the step that each row, or row and step, is left with. A step is a token of this call,
    # except that a committed state's is a position in `entries`, and a conv state's is a step of the windows.
    writes: dict[str, dict[tuple[int, ...], int]] = field(default_factory=lambda: {kind: {} for kind in _BUFFERS})


class Destination(NamedTuple):
    """`tensor[where]` is what the call writes to one argument, in the order of `places`."""

    where: tuple[Tensor, ...]
    places: list[tuple[int, ...]]
    requests: list[int]


def accepted_entries(count: int, path: Sequence[int] | None, limit: int) -> list[int]:
    candidates = (range(limit) if path is None else path)[: max(0, min(count, limit))]
    return list(takewhile(lambda entry: 0 <= entry < limit, candidates))


def route(arguments: Arguments) -> list[Request]:
    indices = _Indices(arguments)
    return _route_verify(arguments, indices) if "q" in arguments else _route_commit(indices)


def destinations(arguments: Arguments, requests: Sequence[Request]) -> dict[str, Destination]:
    tensors, found = named_tensors(arguments), {}
    for kind, names in _BUFFERS.items():
        written = [(place, request.number) for request in requests for place in request.writes[kind]]
        if not written:
            continue
        places, owners = map(list, zip(*written, strict=True))
        for name in filter(tensors.__contains__, names):
            x = tensors[name]
            row, *step = torch.tensor(places, device=x.device).T[:, :, None]
            if kind == "records":
                step.insert(0, torch.arange(x.shape[1], device=x.device))
            layer = [torch.arange(len(x), device=x.device)] if is_layered(arguments) else []
            index = tuple(axis.flatten() for axis in torch.broadcast_tensors(*layer, row, *step))
            found[name] = Destination(index, places, owners)
    return found


def is_layered(arguments: Arguments) -> bool:
    state = arguments["state"]
    return bool(arguments["conv_state"].dim() == 4 if state is None else state.dim() == 5)


def present(tensors: Mapping[str, Tensor], names: Sequence[str]) -> list[Tensor]:
    return [tensors[name] for name in names if name in tensors]


class _Indices:
    """A call's index tensors on the host, and the sizes that bound them."""

    def __init__(self, arguments: Arguments) -> None:
        tensors = named_tensors(arguments)
        self.lists: dict[str, Any] = {name: x.tolist() for name, x in tensors.items() if not x.is_floating_point()}
        axis = int(is_layered(arguments))
        self._first = int(arguments.get("slot_zero_is_padding", False))
        self._slots = present(tensors, ("state", "conv_state"))[0].shape[axis]
        keys, windows = tensors.get("records.keys"), present(tensors, CONV_WINDOWS)
        self._record_rows, self.capacity = (0, 0) if keys is None else (keys.shape[axis], keys.shape[-2])
        self._window_rows, self.steps = windows[0].shape[-4:-2] if windows else (0, 0)

    def get(self, name: str, n: int, default: Any = None) -> Any:
        return self.lists[name][n] if name in self.lists else default

    def in_pool(self, slot: int) -> bool:
        return self._first <= slot < self._slots

    def request(self, n: int, slot: int, limit: int) -> Request:
        record_row, window_row = self.get("records.rows", n, slot), self.get("scratch_rows", n, n)
        return Request(
            n,
            slot,
            record_row if 0 <= record_row < self._record_rows else None,
            window_row if 0 <= window_row < self._window_rows else None,
            accepted_entries(self.get("accepted", n, 0), self.get("path", n), limit),
        )


def _route_commit(indices: _Indices) -> list[Request]:
    requests = []
    for n in range(len(indices.lists["accepted"])):
        if indices.in_pool(slot := indices.get("slots", n, n)):
            requests.append(indices.request(n, slot, indices.capacity or min(indices.steps, MAX_RECORDS)))
            _note_commit(requests[-1], indices)
    return requests


def _note_commit(request: Request, indices: _Indices) -> None:
    n, entries = request.number, request.entries
    track_slot = indices.get("track_slots", n, -1)
    track_step = indices.get("track_steps", n) if indices.in_pool(track_slot) else -1
    if request.record_row is not None and entries:
        for position, entry in enumerate(entries):
            if entry == track_step:
                request.writes["state"][track_slot,] = position
        request.writes["state"][request.slot,] = len(entries) - 1
    if request.window_row is not None:
        if (last := indices.get("window_steps", n)) is None:
            last, track_step = entries[-1] if entries else -1, track_step if track_step in entries else -1
        copies = ((track_slot, track_step), (request.slot, last))
        request.writes["conv_state"] = {(slot,): step for slot, step in copies if 0 <= step < indices.steps}


def _route_verify(arguments: Arguments, indices: _Indices) -> list[Request]:
    tokens, window, requests = len(arguments["q"]), arguments["window"], []
    offsets = [min(max(offset, 0), tokens) for offset in indices.lists.get("cu_seqlens", range(0, tokens + 1, window))]
    snapshot_rows = 0 if arguments.get("snapshots") is None else len(arguments["snapshots"])
    for n, (begin, end) in enumerate(pairwise(offsets)):
        slot, table = indices.get("slots", n, n), []
        if isinstance(slot, list):
            slot, table = slot[min(max(indices.get("accepted", n, 1), 1), len(slot)) - 1], slot
        if not indices.in_pool(slot):
            continue
        requests.append(request := indices.request(n, slot, indices.capacity))
        _note_commit(request, indices)

        request.tokens = range(begin, min(end, begin + window))
        steps, given = range(len(request.tokens)), indices.get("parents", n, [-1] * window)
        request.parents = [given[t] if 0 <= given[t] < t else t - 1 for t in steps]
        if table:
            request.writes["state"] = {(table[t],): t for t in steps if indices.in_pool(table[t])}
        if arguments.get("update_state") and steps:
            request.writes["state"][slot,] = steps[-1]
        scratch_row = indices.get("scratch_rows", n, n)
        rows = {
            "snapshots": scratch_row if 0 <= scratch_row < snapshot_rows else None,
            "records": request.record_row,
            "conv_windows": request.window_row,
        }
        request.writes |= {kind: {(row, t): t for t in steps} for kind, row in rows.items() if row is not None}
    return requests
