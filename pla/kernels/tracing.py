"""The operators as `torch.compile` sees them: each is one opaque `torch.ops.pla` call that writes in place.

The graph allocates the output and passes the bundles' fields one by one. The contract, the diagnostics and the choice
of a back end come when it runs, on real tensors, so they add no guard and a graph serves every size.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from pla._arguments import Flat, Parameters, is_writable, is_written
from pla._checks import refuse_gradient

# Takes the public operator's positional and keyword arguments.
Runner = Callable[[tuple[Any, ...], dict[str, Any]], Any]
# Makes the output of a call that has no `out`.
Allocator = Callable[[Flat], Tensor | None]

_SCHEMA_TYPES = {Tensor: "Tensor", bool: "bool", int: "int", float: "float", str: "str"}
# A schema cannot say "written unless there is a final_state", so a `state` that is only read goes by this name.
_READ_ONLY_STATE = "read_only_state"

_library = torch.library.Library("pla", "DEF")


class TorchOperator:
    """Registers `torch.ops.pla.<name>`, whose kernel is `run`."""

    def __init__(self, parameters: Parameters, run: Runner, allocate: Allocator | None) -> None:
        self._parameters, self._run, self._allocate = parameters, run, allocate
        types = parameters.types | ({_READ_ONLY_STATE: Tensor} if "final_state" in parameters.types else {})
        self._names = tuple(types)
        name = parameters.operator
        # Inductor may not choose other strides: they decide which back end serves the call.
        _library.define(f"{name}({_declare(types)}) -> ()", tags=(torch.Tag.needs_exact_strides,))
        _library.impl(name, self._kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(f"pla::{name}", lambda *operands: None, lib=_library)
        self._overload = getattr(torch.ops.pla, name).default

    def trace(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensor | None:
        flat = self._parameters.flatten(args, kwargs)
        for name, value in flat.items():
            # This cannot wait: a compiled graph runs with autograd off.
            if isinstance(value, Tensor):
                refuse_gradient(name, value)
        if self._allocate is not None and flat["out"] is None:
            flat["out"] = self._allocate(flat)
        if "state" in flat and not is_written("state", flat):
            flat[_READ_ONLY_STATE], flat["state"] = flat["state"], None
        self._overload(*[flat.get(name) for name in self._names])
        return flat.get("out")

    def _kernel(self, *operands: Any) -> None:
        flat = dict(zip(self._names, operands, strict=True))
        if flat.get(_READ_ONLY_STATE) is not None:
            flat["state"] = flat[_READ_ONLY_STATE]
        self._run((), self._parameters.unflatten(flat))


def _declare(types: dict[str, type]) -> str:
    """All are optional, so that it is the contract that names a missing one."""
    return ", ".join(
        f"{_SCHEMA_TYPES[kind]}{f'(a{position}!)' if is_writable(name, types) else ''}? {name.replace('.', '_')}"
        for position, (name, kind) in enumerate(types.items())
    )
