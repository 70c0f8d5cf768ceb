"""The file in which `python -m pla tune` keeps a device's best decode configurations."""

import json
import math
import re
from pathlib import Path
from typing import Any, get_type_hints

import torch

from pla._files import replace_file
from pla.kernels.cuda.decode_configs import DecodeConfig, DecodeShape, candidates
from pla.kernels.devices import Chip

FORMAT = "pla-tuning"
FORMAT_VERSION = 2

HEAD_BUCKETS = tuple(1 << power for power in range(3, 16))
STATE_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_DTYPE_NAMES = {dtype: name for name, dtype in STATE_DTYPES.items()}
_FIELD_TYPES = get_type_hints(DecodeShape) | get_type_hints(DecodeConfig) | {"state_dtype": str}
# For each version that can be read, the fields that came after it. They take their defaults.
_LATER_FIELDS: dict[int, tuple[str, ...]] = {1: ("bands",), FORMAT_VERSION: ()}

Table = dict[DecodeShape, DecodeConfig]


def nearest_bucket(heads: int) -> int:
    return min(HEAD_BUCKETS, key=lambda bucket: abs(math.log(max(heads, 1) / bucket)))


def table_key(shape: DecodeShape) -> DecodeShape:
    """An fp16 state moves the same bytes as a bf16 one, and shares its entries."""
    dtype = torch.bfloat16 if shape.state_dtype is torch.float16 else shape.state_dtype
    return shape._replace(state_dtype=dtype, heads=nearest_bucket(shape.heads))


def file_name(chip: Chip) -> str:
    """With the count of multiprocessors, since a partition of a card may have the card's name."""
    return "-".join([*re.findall("[a-z0-9]+", chip.name.lower()), f"{chip.multiprocessors}sm.json"])


def read_table(path: Path, chip: Chip) -> Table:
    """A missing file is an empty table. Any other fault raises `ValueError`."""
    try:
        fields = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"{path}: expected a tuning table in JSON, got an unreadable file ({error})") from error
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise ValueError(f"{path}: expected a tuning table, got other JSON")
    if not isinstance(version := fields.get("version"), int) or version not in _LATER_FIELDS:
        raise ValueError(
            f"{path}: expected format version 1 to {FORMAT_VERSION}, got {version}; a newer PLA may read it"
        )
    if (device := fields.get("device")) != _device_fields(chip):
        raise ValueError(f"{path}: expected a table for {_device_fields(chip)}, got one for {device}")
    if not isinstance(entries := fields.get("entries"), list):
        raise ValueError(f"{path}: expected a list of entries, got {entries!r}")
    types = {name: kind for name, kind in _FIELD_TYPES.items() if name not in _LATER_FIELDS[version]}
    return dict(_parse_entry(entry, types, f"{path}, entry {index}") for index, entry in enumerate(entries, 1))


def write_table(path: Path, chip: Chip, table: Table) -> None:
    header = json.dumps({"format": FORMAT, "version": FORMAT_VERSION, "device": _device_fields(chip)})
    entries = [
        shape._asdict() | {"state_dtype": _DTYPE_NAMES[shape.state_dtype]} | config._asdict()
        for shape, config in table.items()
    ]
    # In order and one to a line, so that two tables can be compared.
    lines = ",\n".join(json.dumps(entry) for entry in sorted(entries, key=lambda entry: tuple(entry.values())))
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, f'{header[:-1]}, "entries": [\n{lines}\n]}}\n'.encode())


def _device_fields(chip: Chip) -> dict[str, str | int]:
    return {"name": chip.name, "multiprocessors": chip.multiprocessors}


def _parse_entry(entry: Any, types: dict[str, Any], place: str) -> tuple[DecodeShape, DecodeConfig]:
    if not isinstance(entry, dict) or {name: type(value) for name, value in entry.items()} != types:
        expected = ", ".join(f"{name} ({kind.__name__})" for name, kind in types.items())
        raise ValueError(f"{place}: expected {expected}, got {entry}")
    if entry["state_dtype"] not in STATE_DTYPES or entry["heads"] not in HEAD_BUCKETS or entry["group"] < 1:
        raise ValueError(f"{place}: expected a shape that can be tuned, got {entry}")
    fields = DecodeConfig._field_defaults | entry | {"state_dtype": STATE_DTYPES[entry["state_dtype"]]}
    shape = DecodeShape._make(fields[name] for name in DecodeShape._fields)
    config = DecodeConfig._make(fields[name] for name in DecodeConfig._fields)
    if config not in candidates(shape):
        raise ValueError(f"{place}: expected a configuration that serves its shape, got {entry}")
    return shape, config
