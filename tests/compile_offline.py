"""Compiles the Triton kernels for a GPU that is not there, and prints what came out as JSON.

It is a program of its own because the tests' process has the interpreter on. Each line of its input is a request,
`[capability, family, calls]`, and gets one line in answer.
"""

import inspect
import json
import re
import sys
from unittest.mock import patch

import torch
import triton
from step_calls import conv_call, step_call
from triton.backends.compiler import GPUTarget
from verify_calls import commit_call, verify_call

import pla.kernels
from pla import _signatures
from pla._contract import (
    check_commit,
    check_conv_prefill,
    check_decode,
    check_flush,
    check_layer_step,
    check_prefill,
    check_verify,
)
from pla.kernels import Checkpoints, Gate
from pla.kernels.triton import mla_launch, step_launch
from pla.kernels.triton.launch import prefill_launches
from validation.harness.definitions import Random
from validation.mla.recipe import MlaRecipe


class AbsentGpu:
    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_device(self):
        return self.target.arch  # Triton keeps compiled kernels by device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self.target


def compile_prefill(key_dim, value_dim, dtype, tokens=128, sequences=2, every_option=False, rule="gdn", **flags):
    q = torch.empty(tokens, 2, key_dim, dtype=getattr(torch, dtype))
    v = q.new_empty(tokens, 4, value_dim)
    beta = torch.empty(4, tokens).T
    g = {"gdn": beta, "kda": torch.empty(tokens, 4, key_dim), "lightning": torch.empty(4)}[rule]
    pool = torch.empty(sequences, 4, value_dim, key_dim)
    indices = torch.empty(sequences + 1, dtype=torch.int32)
    options = keyword_defaults("gdn_prefill") | {"cu_seqlens": indices} | flags
    if every_option:
        entries = torch.empty(sequences, sequences, dtype=torch.int64)
        options |= {
            "slots": torch.empty(2 * sequences, dtype=torch.int32)[sequences:],
            "has_initial_state": torch.empty(sequences, dtype=torch.bool),
            "checkpoints": Checkpoints(pool, entries, entries),
        }
        if rule != "lightning":
            options |= {"gate": Gate(torch.empty(4), torch.empty(g.shape[1:])), "normalize_qk": True}
    call = check_prefill(rule, q, q, v, g, None if rule == "lightning" else beta, pool, **options)
    return compile_launches(prefill_launches(call))


def compile_step(rule, requests=2, flush=False, dtype="bfloat16", state_dtype="float32", **options):
    dtypes = {"dtype": getattr(torch, dtype), "state_dtype": getattr(torch, state_dtype)}
    operator, arguments = step_call(rule, [0] * requests, device="cpu", **dtypes, **options)
    if flush:
        call = check_flush(arguments["state"], arguments["ring"], slots=arguments["slots"], slot_zero_is_padding=False)
    else:
        defaults = {"beta": None, "gate": None, "normalize_qk": False} | keyword_defaults(operator)
        call = (check_layer_step if "conv" in arguments else check_decode)(rule, **defaults | arguments)
    return compile_launches(step_launch.LAUNCHES[type(call)](call), **step_launch.OPTIONS)


def compile_conv(lengths, channel_major=False, dtype="bfloat16"):
    arguments = conv_call(lengths, channels=256, dtype=getattr(torch, dtype), device="cpu")
    if channel_major:
        arguments["x"] = arguments["x"].new_empty(256, sum(lengths)).T
    call = check_conv_prefill(**arguments, slot_zero_is_padding=False)
    return compile_launches(step_launch.LAUNCHES[type(call)](call), **step_launch.OPTIONS)


def compile_drafts(rule, form, lengths=(5, 2), state_dtype="float32", **options):
    """`form` is one of verify's, or commit."""
    slots = [[0] * 5 if form == "table" else 0] * len(lengths)
    if form == "commit":
        arguments = commit_call(rule, lengths, slots, rows=len(lengths), device="cpu", **options)
        counts = arguments["accepted"]
        arguments |= {"path": counts.expand(len(counts), -1), "track_steps": counts, "track_slots": counts}
        call = check_commit(**keyword_defaults("commit_drafts") | arguments)
    else:
        options["state_dtype"] = getattr(torch, state_dtype)
        operator, arguments = verify_call(rule, form, lengths, slots, device="cpu", **options)
        call = check_verify(rule, **{"beta": None} | keyword_defaults(operator) | arguments)
    return compile_launches(step_launch.LAUNCHES[type(call)](call), **step_launch.OPTIONS)


def compile_mla(native_fp8=False, **recipe):
    arguments = MlaRecipe(**recipe)(Random("compile", torch.device("cpu")))
    with patch.object(mla_launch, "_chip", lambda device: (132, native_fp8)):
        return compile_launches(mla_launch.mla_launches(_signatures.mla_decode(**arguments)))


def keyword_defaults(operator):
    parameters = inspect.signature(getattr(pla.kernels, operator)).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}


def compile_launches(launches, **options):
    return [
        summarize(kernel.warmup(*arguments, grid=(1,), num_warps=warps, num_stages=stages, **options))
        for kernel, _, arguments, warps, stages in launches
    ]


def summarize(kernel):
    """`sums` has the shape and layout of each sum's operand, which together fix its order."""
    ir = kernel.asm["ttgir"]
    layouts = dict(re.findall(r"^(#\w+) = (#ttg\..*)$", ir, re.MULTILINE))
    sums = re.findall(r"tt\.reduce\.return.*\n.*: \((tensor<.*?>)\) ->", ir)
    return {
        "name": kernel.name,
        "hash": kernel.hash,
        "shared": kernel.metadata.shared,
        "sums": [re.sub(r"#\w+", lambda name: layouts.get(name[0], name[0]), operand) for operand in sums],
        "wide_stores": bool(re.search(r"st\.global\.v4", kernel.asm["ptx"])),
        "wide_async_copies": len(re.findall(r"cp\.async\.cg.*0x10", kernel.asm["ptx"])),
    }


FAMILIES = {"prefill": compile_prefill, "step": compile_step, "conv": compile_conv, "drafts": compile_drafts}
FAMILIES["mla"] = compile_mla

if __name__ == "__main__":
    for capability, family, calls in map(json.loads, sys.stdin):
        triton.runtime.driver.set_active(AbsentGpu(capability))
        print(json.dumps([FAMILIES[family](**call) for call in calls]), flush=True)
