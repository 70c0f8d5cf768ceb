"""The file of one call: safetensors, with each tensor dense and all else as JSON in the metadata.

    format     "pla-dump"
    version    "1"
    call       {"operator", "failure", "pla", "torch", "values", "layouts"}
    checksum   CRC-32 of `call` and then of each tensor's name, type, shape and bytes, in the order of their names

`values` has the arguments that are not tensors. A layout is {"strides", "misalignment"}, the latter in elements past
a 16-byte boundary, or {"same_as"} for an argument that was the very view that an earlier one was.
"""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from pla import __version__, _signatures
from pla._arguments import Flat, Parameters, same_view

FORMAT = "pla-dump"
FORMAT_VERSION = 1
_ALIGNMENT = 16


@dataclass(frozen=True)
class Dump:
    operator: str  # the public function's name
    arguments: dict[str, Any]  # its keyword arguments
    failure: str | None = None  # what the sanity check said, if it refused the call


def write_dump(path: Path, operator: str, flat: Flat, compacted: Flat, failure: str | None) -> None:
    """Stores the values of `compacted` in place of those of `flat`, with the layouts of `flat`."""
    tensors: dict[str, Tensor] = {}
    values, layouts = {}, dict[str, dict[str, Any]]()
    for name, value in flat.items():
        if not isinstance(value, Tensor):
            values[name] = value
        elif twin := next((other for other in tensors if same_view(flat[other], value)), None):
            layouts[name] = {"same_as": twin}
        else:
            stored = compacted.get(name, value).detach()
            tensors[name] = torch.empty(stored.shape, dtype=stored.dtype, device="cpu").copy_(stored)
            misalignment = value.data_ptr() % _ALIGNMENT // value.element_size()
            layouts[name] = {"strides": value.stride(), "misalignment": misalignment}

    header = {"operator": operator, "failure": failure, "pla": __version__, "torch": torch.__version__}
    call = json.dumps(header | {"values": values, "layouts": layouts}, default=float)
    metadata = {"format": FORMAT, "version": str(FORMAT_VERSION), "call": call, "checksum": _checksum(call, tensors)}
    partial = path.with_name(f".{path.name}.partial")
    try:
        save_file(tensors, partial, metadata)
        partial.replace(path)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    finally:
        partial.unlink(missing_ok=True)


def read_dump(path: str | Path, device: torch.device | str = "cpu") -> Dump:
    """Raises `ValueError` for a file that is damaged, of another kind or too new, and `OSError` for a missing one."""
    call, tensors = _read_verified(path)
    signature = getattr(_signatures, call["operator"], None)
    if signature is None:
        raise ValueError(f"{path}: this PLA has no operator {call['operator']}; PLA {call['pla']} wrote the file")
    parameters = Parameters(signature)
    flat = call["values"]
    for name, layout in call["layouts"].items():
        flat[name] = flat[layout["same_as"]] if "same_as" in layout else _restore(tensors[name], device, **layout)
    if unknown := [name for name, value in flat.items() if value is not None and name not in parameters.types]:
        raise ValueError(f"{path}: this PLA has no argument {unknown[0]}; PLA {call['pla']} wrote the file")
    return Dump(call["operator"], parameters.unflatten(flat), call["failure"])


def _read_verified(path: str | Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    Path(path).open("rb").close()  # for Python's own error, which names the file
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            version = metadata.get("version", "")
            if metadata.get("format") != FORMAT or not version.isdecimal():
                raise ValueError(f"{path}: expected a call saved by PLA_DUMP, got another safetensors file")
            if int(version) > FORMAT_VERSION:
                raise ValueError(
                    f"{path}: expected a dump of format version {FORMAT_VERSION} or older, got version {version}. "
                    "Upgrade PLA to read it"
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(f"{path}: the file is damaged, or is no dump: {error}") from error
    if metadata.get("checksum") != _checksum(metadata.get("call", ""), tensors):
        raise ValueError(f"{path}: the file is damaged: its checksum does not match")
    return json.loads(metadata["call"]), tensors


def _checksum(call: str, tensors: dict[str, Tensor]) -> str:
    checksum = zlib.crc32(call.encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        if tensor.numel():
            checksum = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def _restore(dense: Tensor, device: torch.device | str, strides: list[int], misalignment: int) -> Tensor:
    extent = 1 + sum(stride * max(size - 1, 0) for stride, size in zip(strides, dense.shape, strict=True))
    storage = torch.empty(misalignment + extent, dtype=dense.dtype, device=device)
    view = storage.as_strided(dense.shape, strides, misalignment)
    unexpanded = tuple(slice(None if stride else 1) for stride in strides)
    view[unexpanded].copy_(dense[unexpanded])
    return view
