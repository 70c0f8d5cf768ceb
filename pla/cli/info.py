"""`python -m pla info`: what would run here, and why. It builds and launches no kernel of ours."""

import platform
import subprocess
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import pla
from pla import _signatures
from pla._contract import Call, check_conv_prefill, check_decode, check_flush, check_layer_step, check_prefill
from pla._environment import backend_name
from pla._options import CONTENT_DIM, CONV_WIDTH, ROTARY_DIM, Conv, LatentCache, Records, UpdateRing
from pla.kernels.cuda.build import cache_dir, find_nvcc, source_dir
from pla.kernels.cuda.tuning import table_paths
from pla.kernels.cuda.tuning_table import read_table
from pla.kernels.devices import describe
from pla.kernels.dispatch import BACKENDS
from pla.kernels.errors import BackendUnavailableError, MissingCompilerError

_HEAD_DIM = 128


def print_info() -> None:
    has_gpu = torch.cuda.is_available()
    device = torch.device("cuda", torch.cuda.current_device()) if has_gpu else torch.device("cpu")
    facts = [
        ("pla", f"{pla.__version__}, on Python {platform.python_version()}"),
        ("torch", str(torch.__version__)),
        ("triton", _triton()),
        ("device", _device(device)),
        ("nvcc", _compiler()),
        ("cache", f"{cache_dir()} ({len(list(cache_dir().glob('*.so')))} libraries)"),
        *(("tuning", line) for line in _tables(device)),
    ]
    for label, fact in facts:
        print(f"{label:8}{fact}")

    print(f"\nBack ends for bf16 activations, K = V = {_HEAD_DIM} and an fp32 state:")
    calls = typical_calls(device)
    width = max(map(len, calls))
    for operator, call in calls.items():
        backend, reason = _backend(call)
        print(f"{operator:{width}}  {backend:9}  {reason}")


def typical_calls(device: torch.device) -> dict[str, Call]:
    """A checked call of each operator, with one token and one head."""

    def tensor(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    def check(contract: Callable[..., Call], *arguments: Any, **options: Any) -> Call:
        return contract(*arguments, slots=None, slot_zero_is_padding=False, **options)

    channels = 3 * _HEAD_DIM
    qkv, x = [tensor(1, 1, _HEAD_DIM) for _ in "qkv"], tensor(1, channels)
    q, k, v = qkv
    gdn, kda, lightning = (tensor(1, 1), tensor(1, 1)), (tensor(1, 1, _HEAD_DIM), tensor(1, 1)), (tensor(1), None)
    state = tensor(1, 1, _HEAD_DIM, _HEAD_DIM, dtype=torch.float32)
    conv = Conv(tensor(channels, CONV_WIDTH), tensor(1, channels, CONV_WIDTH - 1))

    latent, first = (tensor(1, 1, CONTENT_DIM), tensor(1, 1, ROTARY_DIM)), tensor(1, dtype=torch.int32)

    packed = dict.fromkeys(("cu_seqlens", "has_initial_state"))
    recurrent = dict.fromkeys(("gate", "scale", "out")) | {"normalize_qk": False}
    elsewhere = dict.fromkeys(("final_state", "final_slots"))
    step = recurrent | dict.fromkeys(("ring", "pdl"))
    prefill, decode, layer = recurrent | packed | elsewhere, step | elsewhere, step | {"norm": None}
    return {
        "gdn_prefill": check(check_prefill, "gdn", *qkv, *gdn, state, checkpoints=None, **prefill),
        "kda_prefill": check(check_prefill, "kda", *qkv, *kda, state, checkpoints=None, **prefill),
        "lightning_prefill": check(check_prefill, "lightning", *qkv, *lightning, state, checkpoints=None, **prefill),
        "gdn_decode": check(check_decode, "gdn", *qkv, *gdn, state, **decode),
        "kda_decode": check(check_decode, "kda", *qkv, *kda, state, **decode),
        "lightning_decode": check(check_decode, "lightning", *qkv, *lightning, state, **decode),
        "gdn_layer_step": check(check_layer_step, "gdn", x, *gdn, state, conv, **layer),
        "kda_layer_step": check(check_layer_step, "kda", x, *kda, state, conv, **layer),
        "flush_ring": check(check_flush, state, UpdateRing.for_pool(state, "gdn")),
        "causal_conv_prefill": check(check_conv_prefill, x, conv, out=None, **packed),
        "gdn_verify": _signatures.gdn_verify(q, k, v, *gdn, state, window=1),
        "kda_verify": _signatures.kda_verify(q, k, v, *kda, state, window=1),
        "lightning_verify": _signatures.lightning_verify(q, k, v, tensor(1), state, window=1),
        "commit_drafts": _signatures.commit_drafts(
            state, Records.for_pool(state, "gdn", 1), tensor(1, dtype=torch.int32)
        ),
        "mla_decode": _signatures.mla_decode(*latent, LatentCache(*latent), first[None], first, scale=1.0),
        "mla_splitk_reduce": _signatures.mla_splitk_reduce(latent[0][None], tensor(1, 1, 1), tensor(1, 1, 1)),
    }


def _backend(call: Call) -> tuple[str, str]:
    if forced := backend_name():
        if forced not in BACKENDS:
            return "none", f"PLA_BACKEND: expected one of {', '.join(BACKENDS)}, got {forced!r}"
        obstacle = _obstacle(forced, call)
        return ("none", f"PLA_BACKEND is {forced}, but {obstacle}") if obstacle else (forced, "forced by PLA_BACKEND")
    obstacles: list[str] = []
    for name in BACKENDS:
        if not (obstacle := _obstacle(name, call)):
            return name, ", and ".join(obstacles) or "the best back end, and it serves this call"
        obstacles.append(obstacle)
    raise AssertionError("the reference back end serves every call")


def _obstacle(name: str, call: Call) -> str | None:
    try:
        BACKENDS[name].require(call.device)
        if reason := BACKENDS[name].declines(call):
            return f"the {name} back end declines it: {reason}"
        if name == "cuda":  # in place of `load`, which would compile
            find_nvcc()
            source_dir()
    except BackendUnavailableError as error:
        return str(error).partition("; the tensors are on")[0]
    return None


def _triton() -> str:
    try:
        import triton
    except ImportError as error:
        return f"none ({error})"
    return str(triton.__version__)


def _device(device: torch.device) -> str:
    if device.type != "cuda":
        return "cpu (PyTorch sees no GPU)"
    chip = describe(device)
    kind = "Hopper" if chip.is_hopper else "T-Head PPU" if chip.is_ppu else "not Hopper"
    return f"{device}, {chip.name} ({kind}, {chip.multiprocessors} multiprocessors)"


def _compiler() -> str:
    try:
        nvcc = find_nvcc()
        report = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=True).stdout
    except (MissingCompilerError, OSError, subprocess.CalledProcessError) as error:
        return f"none ({error})"
    release = next((line for line in report.splitlines() if "release" in line), "unknown release")
    return f"{nvcc} ({release})"


def _tables(device: torch.device) -> Iterator[str]:
    if device.type != "cuda" or not (chip := describe(device)).is_hopper:
        yield "none (only the cuda back end is tuned)"
        return
    for origin, path in table_paths(chip).items():
        try:
            entries = len(read_table(path, chip))
        except ValueError as error:
            yield f"{origin}: ignored ({error})"
        else:
            yield f"{origin}: {path} ({entries} entries)" if entries else f"{origin}: none"
