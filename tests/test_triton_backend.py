import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from pla.kernels.triton import numerics  # noqa: E402
from pla.kernels.triton.interpreter import loop_bound, round_to  # noqa: E402
from pla.kernels.triton.states import next_stop  # noqa: E402

ROOT = Path(__file__).parents[1]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@cache
def offline_compiler():
    """One process for all tests, since importing PyTorch takes longer than most of them. It ends with its input."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = str(ROOT)
    command = [sys.executable, ROOT / "tests/compile_offline.py"]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def compile_offline(capability, calls, family="prefill"):
    compiler = offline_compiler()
    print(json.dumps([capability, family, calls]), file=compiler.stdin, flush=True)
    if not (answer := compiler.stdout.readline()).startswith("["):
        offline_compiler.cache_clear()
        pytest.fail(f"the compiler failed; see the captured stderr. {answer}{compiler.communicate()[0]}")
    return json.loads(answer)


@pytest.fixture(scope="module", autouse=True)
def _end_the_offline_compiler():
    yield
    if offline_compiler.cache_info().currsize:
        offline_compiler().communicate()
        offline_compiler.cache_clear()


@pytest.mark.parametrize("rule", ["gdn", "kda", "lightning"])
@pytest.mark.parametrize("capability", [80, 89, 90])
def test_the_kernels_compile_within_99_kib(capability, rule):
    # The largest member of each tiling, and the smallest of all.
    shapes = [(128, 128, "bfloat16"), (128, 128, "float32"), (256, 256, "float16"), (256, 256, "float32")]
    calls = [{"key_dim": key, "value_dim": value, "dtype": dtype} for key, value, dtype in shapes]
    calls[0] |= {"every_option": True}
    calls += [{"key_dim": 16, "value_dim": 16, "dtype": "float16", "batch_invariant": True}]
    if capability == 90 or (capability == 89 and rule != "gdn"):
        calls = calls[:1]  # 8.9 has the instructions and the pipelining of 8.0, and 9.0 over twice the shared memory
    for call, kernels in zip(
        calls, compile_offline(capability, [call | {"rule": rule} for call in calls]), strict=True
    ):
        assert len(kernels) == (4 if rule == "gdn" else 3)
        assert 0 < max(kernel["shared"] for kernel in kernels) <= 99 * 1024, (call, kernels)


@pytest.mark.parametrize("rule", ["gdn", "kda", "lightning"])
def test_a_new_length_or_batch_size_compiles_nothing(rule):
    call = {"key_dim": 16, "value_dim": 16, "dtype": "bfloat16", "every_option": True, "rule": rule}
    sizes = [(1, 1), (2, 3), (16, 16), (17, 2), (4096, 64)]
    first, *others = compile_offline(80, [call | {"tokens": tokens, "sequences": n} for tokens, n in sizes])
    assert others == [first] * len(others)


@pytest.mark.parametrize("capability", [80, 89])
def test_the_step_kernels_compile_within_99_kib_and_store_16_bytes_at_once(capability):
    usual = {"key_dim": 128, "value_dim": 128}
    calls = [
        usual | {"rule": "gdn", "raw_gate": False},
        usual | {"rule": "lightning", "values_last": True, "state_dtype": "bfloat16"},
        {"rule": "kda", "key_dim": 256, "value_dim": 256, "layer": True, "capacity": 16, "dtype": "float32"},
        {"rule": "gdn", "key_dim": 96, "value_dim": 192, "layer": True, "capacity": 1, "dtype": "float16"},
        usual | {"rule": "kda", "capacity": 7, "flush": True},
        usual | {"rule": "gdn", "capacity": 7, "flush": True, "values_last": True},
    ]
    convolutions = [{"lengths": [5, 3]}, {"lengths": [5, 3], "dtype": "float32"}]
    compiled = compile_offline(capability, calls, "step") + compile_offline(capability, convolutions, "conv")
    for call, kernels in zip(calls + convolutions, compiled, strict=True):
        assert len(kernels) == (2 if call.get("layer") else 1)
        assert max(kernel["shared"] for kernel in kernels) <= 99 * 1024, (call, kernels)
        assert kernels[-1]["wide_stores"], call


def test_a_new_batch_size_compiles_no_step_kernel():
    calls = [
        {"rule": "gdn"},
        {"rule": "kda", "layer": True, "capacity": 7},
        {"rule": "gdn", "flush": True, "capacity": 7},
    ]
    sizes = [1, 3, 16, 129]
    compiled = compile_offline(80, [call | {"requests": n} for n in sizes for call in calls], "step")
    assert compiled == compiled[: len(calls)] * len(sizes)


@pytest.mark.parametrize("channel_major", [False, True])
def test_new_lengths_compile_no_convolution(channel_major):
    batches = [[1], [16], [3, 14], [256] * 16]
    first, *others = compile_offline(80, [{"lengths": b, "channel_major": channel_major} for b in batches], "conv")
    assert others == [first] * len(others)


@pytest.mark.parametrize("capability", [80, 89])
def test_verify_and_commit_compile_within_99_kib_and_store_states_16_bytes_at_once(capability):
    usual, largest = {"key_dim": 128, "value_dim": 128}, {"key_dim": 256, "value_dim": 256}
    calls = [
        largest | {"rule": "kda", "form": "folded", "tree": True, "layer": True, "raw": True},
        usual | {"rule": "gdn", "form": "table"},
        usual | {"rule": "lightning", "form": "snapshots", "tree": True, "state_dtype": "bfloat16"},
        usual | {"rule": "gdn", "form": "commit"},
    ][: 4 if capability == 80 else 1]
    for call, kernels in zip(calls, compile_offline(capability, calls, "drafts"), strict=True):
        assert max(kernel["shared"] for kernel in kernels) <= 99 * 1024, (call, kernels)
        assert kernels[0]["wide_stores"], call


def test_new_batch_sizes_and_lengths_compile_no_verify_or_commit():
    calls = [
        {"rule": "gdn", "form": "folded", "tree": True, "layer": True},
        {"rule": "gdn", "form": "commit", "raw": True},
    ]
    batches = [[1], [0, 5, 2], [1] * 16, [4] * 129]
    compiled = compile_offline(80, [call | {"lengths": lengths} for lengths in batches for call in calls], "drafts")
    assert compiled == compiled[: len(calls)] * len(batches)


@pytest.mark.parametrize(
    ("capability", "call"),
    [(80, {}), (80, {"fp8": True, "page_size": 16}), (89, {"window": 4}), (90, {"fp8": True, "native_fp8": True})],
)
def test_mla_compiles_within_99_kib_and_copies_its_cache_asynchronously(capability, call):
    ((attention, reduction),) = compile_offline(capability, [call], "mla")
    assert max(attention["shared"], reduction["shared"]) <= 99 * 1024
    assert attention["wide_async_copies"] >= 20  # a thread's share of two tiles, or more


def test_new_batch_sizes_and_lengths_compile_no_mla_kernel():
    batches = [[1], [7000], [3] * 16, [70] * 17]
    first, *others = compile_offline(80, [{"lengths": lengths} for lengths in batches], "mla")
    assert others == [first] * len(others)


def test_a_ring_does_not_change_the_order_of_any_sum():
    """The interpreter cannot show this, since its sums have one order whatever the layout."""
    calls = [
        {"rule": "gdn", "key_dim": 128, "value_dim": 128},
        {"rule": "kda", "key_dim": 128, "value_dim": 128, "values_last": True},
        {"rule": "kda", "key_dim": 256, "value_dim": 64, "layer": True},
    ]
    compiled = compile_offline(80, calls + [call | {"capacity": 7} for call in calls], "step")
    sums = [kernels[-1]["sums"] for kernels in compiled]
    assert all(len(each) >= 4 for each in sums)
    assert sums[: len(calls)] == sums[len(calls) :]


@pytest.mark.parametrize("word", ["inline_asm", "descriptor", "num_ctas", "autotune", "libdevice"])
def test_the_kernels_are_plain_triton(word):
    sources = list((ROOT / "pla/kernels/triton").glob("*.py"))
    assert sources
    assert [path.name for path in sources if word in path.read_text()] == []


@triton.jit
def round_kernel(x, out, count):
    for start in tl.range(0, loop_bound(count), 8):
        index = start + tl.arange(0, 8)
        tl.store(out + index, round_to(tl.load(x + index), out.dtype.element_ty))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_is_to_nearest_even_in_the_interpreter_too(dtype):
    ties_and_edges = [1 + 2**-8, 1 + 3 * 2**-8, 2 - 2**-12, -0.0, 1e-30, float("inf"), -float("inf"), float("nan")]
    x = torch.cat([torch.tensor(ties_and_edges), torch.randn(56, generator=torch.Generator().manual_seed(0))]).to(
        DEVICE
    )
    out = torch.empty_like(x, dtype=dtype)
    round_kernel[(1,)](x, out, len(x))
    torch.testing.assert_close(out, x.to(dtype), rtol=0, atol=0, equal_nan=True)


@triton.jit
def softplus_kernel(x, out):
    index = tl.arange(0, 256)
    tl.store(out + index, numerics.activate_decay(tl.load(x + index), 1.0, 0.0, 1.0, 20.0, numerics.SOFTPLUS))


def test_a_slow_decay_keeps_its_relative_precision():
    x = torch.linspace(-30, 30, 256, device=DEVICE)
    out = torch.empty_like(x)
    softplus_kernel[(1,)](x, out)
    torch.testing.assert_close(out.double(), -torch.nn.functional.softplus(x.double()), rtol=3e-6, atol=0)


@triton.jit
def first_stop_kernel(positions, slots, entries, length, found):
    zero = tl.zeros((), tl.int64)
    _, _, stop, row = next_stop(positions, slots, entries, 0, entries, zero, zero, length)
    tl.store(found, stop)
    tl.store(found + 1, row)


@pytest.mark.parametrize("earliest", [0, 63, 64, 191])
def test_the_earliest_checkpoint_is_found_among_any_number_in_use(earliest):
    slots = torch.arange(192, device=DEVICE)
    positions = (64 * (slots + 1)).roll(earliest)
    found = torch.empty(2, dtype=torch.int32, device=DEVICE)
    first_stop_kernel[(1,)](positions, slots, 192, 64 * 192, found)
    assert found.tolist() == [64, earliest]
