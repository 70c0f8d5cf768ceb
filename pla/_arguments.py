"""An operator's arguments as one flat dict, in which a bundle's fields have names such as `gate.A_log`."""

import inspect
from collections.abc import Callable, Container, Mapping
from dataclasses import is_dataclass
from types import NoneType
from typing import Any, Literal, get_args, get_origin, get_type_hints

from torch import Tensor

Flat = dict[str, Any]

# The arguments that an operator may write, by the names that all operators give them.
_WRITABLE = (
    "out", "state", "final_state", "checkpoints.pool", "snapshots", "conv.state", "conv_state",
    "split_conv.state_q", "split_conv.state_k", "split_conv.state_v",
    "ring.keys", "ring.updates", "ring.decays", "ring.fill",
)  # fmt: skip
RECORD_BUFFERS = ("records.keys", "records.values", "records.decays", "records.betas")
WINDOW_BUFFERS = ("conv_windows", "split_conv.windows_q", "split_conv.windows_k", "split_conv.windows_v")


def is_writable(name: str, names: Container[str]) -> bool:
    """`names` are all of the operator's. Verify, which has a `window`, writes the buffers that commit only reads."""
    return name in _WRITABLE or ("window" in names and name in RECORD_BUFFERS + WINDOW_BUFFERS)


def is_written(name: str, flat: Flat) -> bool:
    return is_writable(name, flat) and (name != "state" or flat.get("final_state") is None)


def same_view(a: Tensor, b: Tensor) -> bool:
    return (a.data_ptr(), a.dtype, a.shape, a.stride()) == (b.data_ptr(), b.dtype, b.shape, b.stride())


class Parameters:
    """What a signature says about an operator's arguments. `torch.compile` traces `flatten`."""

    def __init__(self, signature: Callable[..., Any]) -> None:
        parameters = inspect.signature(signature).parameters.values()
        self.operator = signature.__name__
        self.types: dict[str, type] = {}  # of the flat arguments, in order
        self._names = tuple(p.name for p in parameters)
        self._positional = sum(p.kind is not p.KEYWORD_ONLY for p in parameters)
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._bundles: dict[str, type] = {}
        self._fields: dict[str, tuple[str, ...]] = {}
        for parameter in parameters:
            kind = _plain_type(parameter.annotation)
            if is_dataclass(kind):
                hints = get_type_hints(kind)
                self._bundles[parameter.name], self._fields[parameter.name] = kind, tuple(hints)
                self.types |= {f"{parameter.name}.{field}": _plain_type(hint) for field, hint in hints.items()}
            else:
                self.types[parameter.name] = kind

    def flatten(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Flat:
        """Every name of `types`, with the defaults filled in. The fields of an absent bundle are None."""
        flat = {}
        for name, value in self._bind(args, kwargs).items():
            if name not in self._bundles:
                flat[name] = value
                continue
            if value is not None and not isinstance(value, self._bundles[name]):
                raise TypeError(f"{name}: expected a {self._bundles[name].__name__}, got {type(value).__name__}")
            for field in self._fields[name]:
                flat[f"{name}.{field}"] = None if value is None else getattr(value, field)
        return flat

    def unflatten(self, flat: Flat) -> dict[str, Any]:
        """Keyword arguments. A name that `flat` lacks, as an older dump may, is left to its default."""
        arguments = {name: flat[name] for name in self._names if name in flat}
        for name, bundle in self._bundles.items():
            fields = {field: flat[key] for field in self._fields[name] if (key := f"{name}.{field}") in flat}
            arguments[name] = bundle(**fields) if any(value is not None for value in fields.values()) else None
        return arguments

    def _bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if len(args) > self._positional:
            raise TypeError(f"{self.operator}() takes {self._positional} positional arguments, got {len(args)}")
        for name in kwargs:
            if name not in self._names[len(args) :]:
                raise TypeError(f"{self.operator}() got an unexpected or repeated argument '{name}'")
        given = {**self._defaults, **dict(zip(self._names, args, strict=False)), **kwargs}
        for name in self._names:
            if name not in given:
                raise TypeError(f"{self.operator}() is missing the argument '{name}'")
        return {name: given[name] for name in self._names}


def _plain_type(annotation: Any) -> type:
    """`Tensor` for `Tensor | None`, and `str` for a choice of strings."""
    if get_origin(annotation) is Literal:
        return str
    options: list[type] = [option for option in get_args(annotation) if option is not NoneType] or [annotation]
    (kind,) = options
    return kind
