"""Packed arguments in which only a few fields change from call to call."""

import struct
from collections.abc import Collection, Sequence
from itertools import pairwise

from pla.kernels.cuda.abi import Layout


def address_fields(fields: Layout) -> list[str]:
    return [name for name in fields if name.endswith(".data")]


class Template:
    """Keeps `packed`, but for the address fields in `changing`."""

    def __init__(self, fields: Layout, packed: bytes, changing: Collection[str]) -> None:
        gaps = [index for index, name in enumerate(fields) if name in changing]
        runs = (8 * (following - gap - 1) for gap, following in pairwise([-1, *gaps, len(fields)]))
        runs_and_gaps = struct.Struct("=" + "Q".join(f"{size}s" for size in runs))
        self._pack, self._parts = runs_and_gaps.pack, runs_and_gaps.unpack(packed)

    def fill(self, addresses: Sequence[int]) -> bytes:
        """Takes them in the order of the layout."""
        parts = list(self._parts)
        parts[1::2] = addresses
        return self._pack(*parts)
