"""What an operator gives the harness: its cases, its oracle and its judge."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from validation.harness.arguments import Arguments

if TYPE_CHECKING:
    from validation.harness.trial import Trial

Procedure = Literal["call", "rewrite", "alternate", "graph", "side_stream", "races", "recompiles"]


@dataclass(frozen=True)
class Script:
    """A procedure that an operator brings, because it has to know what the arguments mean."""

    run: Callable[["Trial"], None]
    captures: bool = False  # a graph
    backend: str | None = None  # the only target that it applies to


class Size(IntEnum):
    """What a case costs, which decides where it runs."""

    TINY = 0  # both suites, everywhere
    SMALL = 1  # both suites; in Triton's interpreter, only the full one
    LONG = 2  # the full suite
    LARGE = 3  # the full suite, on a GPU


class Random:
    """Seeded fp32 draws. Unless `on_device`, they are made on the host, so that every device sees the same numbers."""

    def __init__(self, seed: str, device: torch.device, on_device: bool = False) -> None:
        self.device = device
        self._source = device if on_device else torch.device("cpu")
        self._generator = torch.Generator(self._source).manual_seed(zlib.crc32(seed.encode()))

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._source).to(self.device)

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return low + (high - low) * torch.rand(shape, generator=self._generator, device=self._source).to(self.device)


Builder = Callable[[Random], Arguments]
Edit = Callable[[Arguments, Random], None]  # changes built arguments in place
_Recipe = TypeVar("_Recipe", bound="BaseRecipe")


@dataclass(frozen=True, kw_only=True)
class BaseRecipe(ABC):
    """A builder of ordinary arguments, which edits then make hard."""

    edits: tuple[Edit, ...] = ()

    @abstractmethod
    def ordinary(self, random: Random) -> Arguments: ...

    def but(self: _Recipe, *edits: Edit, **changes: Any) -> _Recipe:
        return replace(self, edits=self.edits + edits, **changes)

    def __call__(self, random: Random) -> Arguments:
        arguments = self.ordinary(random)
        for edit in self.edits:
            edit(arguments, random)
        return arguments


@dataclass(frozen=True)
class Case:
    name: str  # group/detail
    inputs: tuple[Builder, ...]  # one for each call that the procedure tells apart
    limits: Mapping[str, float]  # RMS error, for each result
    size: Size = Size.SMALL
    procedure: Procedure | Script = "call"
    memory_gib: int = 0
    sick: tuple[int, ...] = ()  # sequences that are given NaN, whose own results mean nothing
    golden: bool = False  # inputs and results are read from `golden/`; only the writer runs the builder
    by_chunk: bool = False  # prefill: the limit also holds for each 64 tokens of the output on their own


class Region(NamedTuple):
    """Memory that a call may write: these rows of an argument, or all of it."""

    name: str
    rows: Tensor | tuple[Tensor, ...] | None = None  # a tuple indexes several leading axes


@dataclass
class Verdict:
    errors: dict[str, float] = field(default_factory=dict)  # the worst RMS error, for each result
    failures: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Operator:
    name: str  # in `pla.kernels` and `pla.reference`
    positional: tuple[str, ...]  # the other arguments are passed by keyword
    cases: tuple[Case, ...]
    limits: Mapping[str, float]  # for a call that is none of the cases
    # The reference's results. It must leave the arguments as they are.
    solve: Callable[[Arguments], dict[str, Tensor]]
    writes: Callable[[Arguments], list[Region]]
    # (case, the arguments after the call, what it returned, what `solve` gave)
    judge: Callable[[Case, Arguments, object, Mapping[str, Tensor]], Verdict]
    cuda_may_decline: Callable[[Arguments], bool]
    aliases: tuple[str, ...] = ()
    function: Callable[..., object] | None = None  # an adapter, which is not in those modules
    triton_may_decline: Callable[[Arguments], bool] = lambda arguments: False
    has_cuda_kernel: bool = True


class CannotRunError(Exception):
    """The run cannot be made as asked. The message is for the user."""
