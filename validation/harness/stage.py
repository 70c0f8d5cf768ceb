"""A copy of a call's arguments in guarded memory, which shows every byte that a kernel changed."""

from collections.abc import Iterable

import torch
from torch import Tensor

from validation.harness.arguments import (
    POISON_BYTE,
    Arguments,
    bits,
    first_difference,
    map_tensors,
    named_tensors,
    storage_bytes,
)
from validation.harness.definitions import Region

# A guard grows with its storage, so that a whole stray row or tile lands in it. Its size keeps the alignment.
_GUARD_UNIT = 256 * 1024
_MAX_GUARD_UNITS = 16


class _Buffer:
    """One storage, between two guards."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.guard = _GUARD_UNIT * min(size // _GUARD_UNIT + 1, _MAX_GUARD_UNITS)
        self.memory = torch.empty(2 * self.guard + size + -size % 16, dtype=torch.uint8, device=device)
        self.before, self.body, self.after = self.memory.tensor_split([self.guard, self.guard + size])
        self.names: list[str] = []

    def view_like(self, tensor: Tensor) -> Tensor:
        offset = self.guard // tensor.element_size() + int(tensor.storage_offset())
        return self.memory.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), offset)


class Stage:
    """`arguments` has the shapes, strides, alignment and aliasing of the originals, which no kernel ever sees."""

    def __init__(self, originals: Arguments) -> None:
        buffers: dict[int, _Buffer] = {}

        def place(name: str, tensor: Tensor) -> Tensor:
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in buffers:
                buffers[storage.data_ptr()] = _Buffer(storage.nbytes(), tensor.device)
            buffers[storage.data_ptr()].names.append(name)
            return buffers[storage.data_ptr()].view_like(tensor)

        self.arguments = map_tensors(originals, place)
        self._buffers = list(buffers.values())
        self._tensors = named_tensors(self.arguments)
        self.load(originals)

    def load(self, originals: Arguments) -> None:
        """Overwrites the arguments in place with others of the same layout."""
        self._originals = named_tensors(originals)
        if _layout(self._originals) != _layout(self._tensors):
            raise ValueError("inputs that share a stage must have the same shapes, strides and dtypes")
        self.reset()

    def reset(self) -> None:
        for buffer in self._buffers:
            buffer.before.fill_(POISON_BYTE)
            buffer.body.copy_(self._original_bytes(buffer))
            buffer.after.fill_(POISON_BYTE)

    def read(self, region: Region) -> Tensor:
        """A copy of the region's bits."""
        tensor = bits(self._tensors[region.name])
        return tensor.clone() if region.rows is None else tensor[region.rows]

    def stray_writes(self, allowed: Iterable[Region]) -> list[str]:
        """Describes the changes outside `allowed`. It undoes those inside, so read the results first."""
        for name, rows in allowed:
            index = ... if rows is None else rows
            bits(self._tensors[name])[index] = bits(self._originals[name])[index]
        return [change for buffer in self._buffers if (change := self._describe_change(buffer))]

    def _describe_change(self, buffer: _Buffer) -> str | None:
        owners = " and ".join(buffer.names)
        if not torch.equal(buffer.body, self._original_bytes(buffer)):
            for name in buffer.names:
                if index := first_difference(self._tensors[name], self._originals[name]):
                    return f"stray write: {name}{index} changed"
            return f"stray write: into a gap between the elements of {owners}"
        if (changed := (buffer.before != POISON_BYTE).nonzero()).numel():
            return f"stray write: {buffer.guard - int(changed[0])} bytes before {owners}"
        if (changed := (buffer.after != POISON_BYTE).nonzero()).numel():
            return f"stray write: {int(changed[0])} bytes past the end of {owners}"
        return None

    def _original_bytes(self, buffer: _Buffer) -> Tensor:
        return storage_bytes(self._originals[buffer.names[0]])


def _layout(tensors: dict[str, Tensor]) -> dict[str, object]:
    return {name: (tensor.shape, tensor.stride(), tensor.dtype) for name, tensor in tensors.items()}
