"""The two axes of a grid, heads and batch, and how they are spelled."""

import re
from dataclasses import dataclass
from itertools import accumulate

HEAD_DIM = 128

_NAMED_LENGTHS = {"ragged8k": (1300, 547, 2048, 963, 271, 3063)}
_SLOW_SUFFIX, _COLLINEAR_SUFFIX = "-slow", "-collinear"
_COUNT = r"([1-9][0-9]*)"


@dataclass(frozen=True)
class Heads:
    qk: int
    value: int

    @classmethod
    def parse(cls, text: str) -> "Heads":
        match = re.fullmatch(f"{_COUNT}(?:/{_COUNT})?", text)
        if match is None or int(match[2] or match[1]) % int(match[1]):
            raise ValueError(f"heads: expected H or H/HV, where H divides HV, such as 16/32; got {text!r}")
        return cls(int(match[1]), int(match[2] or match[1]))

    @property
    def channels(self) -> int:
        """Of packed q, k and v."""
        return (2 * self.qk + self.value) * HEAD_DIM

    def __str__(self) -> str:
        return f"{self.qk}/{self.value}"


@dataclass(frozen=True)
class Batch:
    name: str
    lengths: tuple[int, ...]
    slow_decay: bool
    collinear_keys: bool = False

    @classmethod
    def parse(cls, text: str) -> "Batch":
        lengths: list[int] = []
        stem = text.removesuffix(_COLLINEAR_SUFFIX)
        for part in stem.removesuffix(_SLOW_SUFFIX).split("+"):
            if match := re.fullmatch(f"{_COUNT}(?:x{_COUNT})?", part):
                lengths += [int(match[2] or 1)] * int(match[1])
            elif part in _NAMED_LENGTHS:
                lengths += _NAMED_LENGTHS[part]
            else:
                raise ValueError(
                    f"batch: expected NxL (N sequences of L tokens), N (for Nx1) or {' or '.join(_NAMED_LENGTHS)}, "
                    f"optionally joined by + and followed by {_SLOW_SUFFIX} and {_COLLINEAR_SUFFIX}; got {text!r}"
                )
        return cls(text, tuple(lengths), stem.endswith(_SLOW_SUFFIX), stem != text)

    @property
    def offsets(self) -> list[int]:
        return [0, *accumulate(self.lengths)]

    @property
    def tokens(self) -> int:
        return sum(self.lengths)
