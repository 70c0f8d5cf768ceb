"""The environment variables that switch something. Most are read at every call."""

import os

# `os.environ.get` raises and catches two exceptions for a variable that is not set, which takes a microsecond.
# The dict behind it sees the same changes, and answers in a twentieth of that.
_lookup = getattr(os.environ, "_data", os.environ).get
_encode = os.environ.encodekey if hasattr(os.environ, "_data") else str

_BACKEND = _encode("PLA_BACKEND")
_DUMP = _encode("PLA_DUMP")
_PDL = _encode("PLA_PDL")
_SANITY_CHECK = _encode("PLA_SANITY_CHECK")

DEFAULT_DUMP_LIMIT = 8


def backend_name() -> str | None:
    name = _lookup(_BACKEND)
    return os.fsdecode(name) if name else None


def pdl_by_default() -> bool:
    value = _lookup(_PDL)
    return value is not None and (value == b"1" or _is_on("PLA_PDL"))


def diagnostics_are_set() -> bool:
    """False if there is no need to ask `sanity_check_is_on` or `dump_directory`."""
    return _lookup(_SANITY_CHECK) is not None or _lookup(_DUMP) is not None


def sanity_check_is_on() -> bool:
    return _is_on("PLA_SANITY_CHECK")


def vllm_plugin_is_on() -> bool:
    return _is_on("PLA_VLLM")


def sglang_plugin_is_on() -> bool:
    return _is_on("PLA_SGLANG")


def dump_directory() -> str | None:
    return os.environ.get("PLA_DUMP") or None


def dump_limit() -> int:
    limit = os.environ.get("PLA_DUMP_LIMIT") or str(DEFAULT_DUMP_LIMIT)
    if not limit.isdecimal():
        raise ValueError(f"PLA_DUMP_LIMIT: expected a number of calls, 0 or more, got {limit!r}")
    return int(limit)


def _is_on(name: str) -> bool:
    value = os.fsdecode(_lookup(_encode(name)) or "0")
    if value not in ("0", "1"):
        raise ValueError(f"{name}: expected 0 or 1, got {value!r}")
    return value == "1"
