"""Host overhead and the CPU reference, under pytest-benchmark. Each also checks the result that it timed."""

from contextlib import nullcontext

import pytest
import torch
from random_calls import REFERENCES, random_call, run_reference

from pla.kernels import Gate, dispatch, gdn_prefill, use_backend
from pla.reference import token_by_token


def serving_call(device):
    call = random_call("gdn", [40, 24], value_heads=8, key_dim=128, value_dim=128, dtype=torch.bfloat16)
    call["state"] = call["state"].float()
    call |= {"slots": torch.tensor([1, 0]), "final_state": call["state"].clone(), "out": call["v"].clone()}
    call = {name: tensor.to(device) for name, tensor in call.items()}
    return call | {"gate": Gate(*torch.zeros(2, 8, device=device)), "normalize_qk": True}


@pytest.mark.benchmark(group="host", max_time=0.2)
def test_the_contract_check_and_dispatch(benchmark, monkeypatch):
    call, served = serving_call("cpu"), set()
    monkeypatch.setattr(dispatch.BACKENDS["reference"], "run", lambda checked: served.add(checked.sequences))
    with use_backend("reference"):
        assert benchmark(gdn_prefill, **call) is call["out"]
    assert served == {2}


@pytest.mark.benchmark(group="host")
@pytest.mark.parametrize(
    "backend", [pytest.param("cuda", marks=pytest.mark.hopper), pytest.param("triton", marks=pytest.mark.gpu)]
)
def test_an_eager_call(benchmark, backend):
    call = serving_call("cuda")
    with use_backend(backend):
        first = gdn_prefill(**call).clone()
        # Waiting between rounds keeps the launch queue from filling, which would time the GPU instead.
        last = benchmark.pedantic(lambda: gdn_prefill(**call), setup=torch.cuda.synchronize, rounds=200)
    assert torch.equal(first, last)


@pytest.mark.benchmark(group="reference", max_time=0.2, min_rounds=3)
@pytest.mark.parametrize(
    ("form", "other_form"), [(nullcontext, token_by_token), (token_by_token, nullcontext)], ids=["chunked", "tokens"]
)
@pytest.mark.parametrize("rule", REFERENCES)
def test_the_cpu_reference(benchmark, rule, form, other_form):
    call = random_call(rule, [256], key_dim=128, value_dim=128)
    with form():
        result = benchmark(run_reference, rule, call)
    with other_form():
        torch.testing.assert_close(result, run_reference(rule, call), rtol=0, atol=1e-10)
