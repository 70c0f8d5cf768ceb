"""Slots and padding."""

import torch
from torch import Tensor

from pla._contract import Rows


def find_rows(rows: Rows, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The row of each of `count` sequences, and whether it is in range."""
    index = torch.arange(count, device=device) if rows.slots is None else rows.slots.long()
    return index, (index >= rows.first) & (index < rows.stop)


def find_row(rows: Rows, n: int, *column: int) -> int | None:
    """The row of sequence n, or None if it is out of range."""
    row = n if rows.slots is None else int(rows.slots[(n, *column)])
    return row if rows.first <= row < rows.stop else None
