"""The golden tensors on disk: one safetensors file for each case, and a manifest of their checksums."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

import pla.reference
import validation
from pla._files import replace_file
from validation.harness.arguments import Arguments, map_tensors, named_tensors
from validation.harness.definitions import CannotRunError, Case, Operator, Random

FORMAT_VERSION = 1
MANIFEST = "manifest.json"

_REMEDY = "Restore it from git, or reinstall the package"


class GoldenError(CannotRunError):
    """A golden file is missing, damaged or of another format."""


def default_directory() -> Path:
    """Inside the package in a wheel; beside it in a checkout or an editable install."""
    package = Path(validation.__file__).parent
    in_checkout = (package.parent / "pyproject.toml").is_file() and not (package / "golden").is_dir()
    return (package.parent if in_checkout else package) / "golden"


def file_name(operator: Operator, case: Case) -> str:
    return f"{operator.name}.{case.name.rpartition('/')[2]}.safetensors"


class GoldenStore:
    def __init__(self, directory: Path | None = None) -> None:
        self.directory = directory or default_directory()

    def load(self, operator: Operator, case: Case, device: torch.device) -> tuple[Arguments, dict[str, Tensor]]:
        """The case's arguments and its right results."""
        name = file_name(operator, case)
        entry = self._entries.get(name)
        if not isinstance(entry, dict) or set(entry) != {"arguments", "sha256"}:
            raise GoldenError(f"{self.directory / MANIFEST} has no valid entry for {name}. {_REMEDY}")
        content = self._read(name)
        if _checksum(content, entry["arguments"]) != entry["sha256"]:
            raise GoldenError(f"{self.directory / name} or its manifest entry is damaged: wrong checksum. {_REMEDY}")
        tensors = {key: tensor.to(device, copy=True) for key, tensor in safetensors.torch.load(content).items()}
        expected = {key.removeprefix("expected."): x for key, x in tensors.items() if key.startswith("expected.")}
        return _decode(entry["arguments"], tensors), expected

    def write(self, operators: Iterable[Operator]) -> dict[str, int]:
        """Writes every golden case from the token recurrence. Returns the size of each file."""
        self._refuse_foreign_manifest()
        files, entries = {}, {}
        for operator in operators:
            for case in filter(lambda case: case.golden, operator.cases):
                name = file_name(operator, case)
                files[name], arguments = _serialize(operator, case)
                entries[name] = {"sha256": _checksum(files[name], arguments), "arguments": arguments}
        files[MANIFEST] = (json.dumps({"format_version": FORMAT_VERSION, "files": entries}, indent=1) + "\n").encode()
        self.directory.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            replace_file(self.directory / name, content)
        vars(self).pop("_entries", None)
        return {name: len(content) for name, content in files.items()}

    def _refuse_foreign_manifest(self) -> None:
        if (self.directory / MANIFEST).exists():
            try:
                self._read_manifest()
            except GoldenError as error:
                raise GoldenError(f"{error}. To overwrite it, delete it first") from error

    @cached_property
    def _entries(self) -> dict[str, Any]:
        return self._read_manifest()

    def _read_manifest(self) -> dict[str, Any]:
        path = self.directory / MANIFEST
        try:
            manifest = json.loads(self._read(MANIFEST))
            if (version := manifest["format_version"]) != FORMAT_VERSION:
                raise GoldenError(
                    f"{path} has format version {version}, and this release reads version {FORMAT_VERSION}. "
                    "Use the release that wrote it"
                )
            return dict(manifest["files"])
        except (ValueError, KeyError, TypeError) as error:
            raise GoldenError(f"{path} is damaged: it is not a golden manifest. {_REMEDY}") from error

    def _read(self, name: str) -> bytes:
        try:
            return (self.directory / name).read_bytes()
        except OSError as error:
            raise GoldenError(f"cannot read {self.directory / name}: {error.strerror}. {_REMEDY}") from error


def _serialize(operator: Operator, case: Case) -> tuple[bytes, Arguments]:
    (build,) = case.inputs
    arguments = build(Random(f"{operator.name}/{case.name}", torch.device("cpu")))
    with pla.reference.token_by_token():
        expected = operator.solve(arguments)
    # fp32 halves the size, and its rounding is far below every limit.
    tensors = named_tensors(arguments) | {f"expected.{name}": x.float().contiguous() for name, x in expected.items()}
    return safetensors.torch.save(tensors), _encode(map_tensors(arguments, lambda name, _: {"tensor": name}))


def _encode(arguments: Arguments) -> Arguments:
    return {
        name: {"bundle": type(value).__name__, "fields": vars(value)} if dataclasses.is_dataclass(value) else value
        for name, value in arguments.items()
    }


def _decode(encoded: Arguments, tensors: dict[str, Tensor]) -> Arguments:
    def decode(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if "tensor" in value:
            return tensors[value["tensor"]]
        return getattr(pla.reference, value["bundle"])(**_decode(value["fields"], tensors))

    return {name: decode(value) for name, value in encoded.items()}


def _checksum(content: bytes, arguments: object) -> str:
    """Covers the arguments in the manifest too, since a changed option is as bad as a changed tensor."""
    return hashlib.sha256(content + json.dumps(arguments, sort_keys=True).encode()).hexdigest()
