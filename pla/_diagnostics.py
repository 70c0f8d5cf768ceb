"""Runs the sanity check and the dump that the environment asks for, between the contract and the back end."""

import os
import secrets
import time
import warnings
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import torch

from pla import _environment
from pla._arguments import Flat
from pla._contract import Call, DecodeCall, FlushCall
from pla._dump import compact_pools, write_dump
from pla._sanity import check_aliasing, check_values

# Calls that fail the sanity check are counted apart, since the one that matters tends to come after the limit.
FAILED_CALL_LIMIT = 8

_counters: dict[tuple[int, str, str, bool], Iterator[int]] = {}


def diagnose(operator: str, flat: Flat, call: Call) -> None:
    checking, directory = _environment.sanity_check_is_on(), _environment.dump_directory()
    if call.device.type == "meta" or not (checking or directory):
        return
    readable = not _is_capturing(call.device)
    failure = None
    if checking:
        try:
            check_aliasing(flat)
            if readable:
                check_values(call)
        except ValueError as error:
            failure = str(error)
    path = _dump(directory, operator, flat, call, failure) if directory and readable else None
    if failure is not None:
        raise ValueError(failure if path is None else f"{failure}\nThe call is saved as {path}")


def _is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _dump(directory: str, operator: str, flat: Flat, call: Call, failure: str | None) -> Path | None:
    failed, process = failure is not None, os.getpid()
    limit = FAILED_CALL_LIMIT if failed else _environment.dump_limit()
    number = next(_counters.setdefault((process, directory, operator, failed), count()))
    if number >= limit:
        return None
    # The random part keeps apart the processes of two containers or hosts, whose ids may be equal.
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{process}-{number:03}-{secrets.token_hex(3)}"
    path = Path(directory) / f"{operator}-{'failed-' if failed else ''}{name}.safetensors"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_dump(path, operator, flat, compact_pools(flat, _sequences(call)), failure)
    except OSError as error:
        # A full disk should neither stop a server nor hide the sanity check's error.
        warnings.warn(f"PLA_DUMP: could not save a call in {directory}: {error}", RuntimeWarning, stacklevel=1)
        return None
    return path


def _sequences(call: Call) -> int:
    if isinstance(call, DecodeCall):
        return len(call.out)
    return call.count if isinstance(call, FlushCall) else call.sequences
