"""Compiles the Triton kernels for a GPU that is not there, and prints what came out as JSON.

It is a program of its own because the tests' process has the interpreter on.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from pla._contract import check_prefill
from pla.kernels import Checkpoints, Gate, gdn_prefill
from pla.kernels.triton.launch import prefill_launches


class AbsentGpu:
    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self.target


def compile_call(key_dim, value_dim, dtype, tokens=128, sequences=2, every_option=False):
    q = torch.empty(tokens, 2, key_dim, dtype=getattr(torch, dtype))
    v = q.new_empty(tokens, 4, value_dim)
    g = torch.empty(4, tokens).T
    pool = torch.empty(sequences, 4, value_dim, key_dim)
    indices = torch.empty(sequences + 1, dtype=torch.int32)
    options = gdn_prefill.__kwdefaults__ | {"cu_seqlens": indices}
    if every_option:
        entries = torch.empty(sequences, sequences, dtype=torch.int64)
        options |= {
            "slots": torch.empty(2 * sequences, dtype=torch.int32)[sequences:],
            "has_initial_state": torch.empty(sequences, dtype=torch.bool),
            "checkpoints": Checkpoints(pool, entries, entries),
            "gate": Gate(torch.empty(4), torch.empty(4)),
            "normalize_qk": True,
        }
    call = check_prefill("gdn", q, q, v, g, g, pool, **options)
    kernels = [
        launch.kernel.warmup(*launch.arguments, grid=(1,), num_warps=launch.warps) for launch in prefill_launches(call)
    ]
    return [{"name": kernel.name, "hash": kernel.hash, "shared": kernel.metadata.shared} for kernel in kernels]


if __name__ == "__main__":
    triton.runtime.driver.set_active(AbsentGpu(int(sys.argv[1])))
    print(json.dumps([compile_call(**call) for call in json.loads(sys.argv[2])]))
