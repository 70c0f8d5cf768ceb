"""The case lists themselves."""

import pytest
import torch

from pla import _signatures
from validation.harness.arguments import named_tensors
from validation.harness.definitions import Random, Size
from validation.harness.stage import Stage
from validation.registry import OPERATORS

CPU = torch.device("cpu")
every_operator = pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.name)


class Shapes(Random):
    """Draws tensors that have no memory, so that cases of many gigabytes can be built anywhere."""

    def __init__(self):
        self.device = torch.device("meta")

    def normal(self, *shape):
        return torch.empty(shape, device=self.device)

    def uniform(self, low, high, *shape):
        return self.normal(*shape)


def build(name, random, kernel="gdn_prefill"):
    (operator,) = (operator for operator in OPERATORS if operator.name == kernel)
    (case,) = (case for case in operator.cases if case.name == name)
    return [builder(random) for builder in case.inputs]


@every_operator
def test_names_are_unique_and_no_limit_is_loosened(operator):
    assert len({case.name for case in operator.cases}) == len(operator.cases)
    for case in operator.cases:
        if operator.name in ("gdn_prefill", "kda_prefill", "lightning_prefill") or case.name.startswith("hand-over/"):
            assert max(case.limits.values()) <= (0.01 if case.name.startswith("degenerate/") else 0.005)
        else:
            assert max(case.limits.values()) <= (0.005 if operator.name == "mla_decode" else 1e-5)


@every_operator
def test_large_cases_are_valid_calls_that_build_on_their_device(operator):
    for case in operator.cases:
        if case.size >= Size.LONG:
            tensors = named_tensors(arguments := case.inputs[-1](Shapes()))
            assert all(tensor.is_meta for tensor in tensors.values()), case.name
            assert not operator.cuda_may_decline(arguments), case.name
            getattr(_signatures, operator.name)(**arguments)


def test_limit_cases_reach_past_32_bits():
    (far,) = build("limits/slot-4096", Shapes())
    assert 4096 * far["state"].stride(0) >= 2**31
    (apart,) = build("limits/huge-row-stride", Shapes())
    assert all(63 * apart[name].stride(0) > 2**31 for name in ("q", "k", "v", "out"))


@pytest.mark.parametrize("kernel", ["gdn_decode", "gdn_layer_step", "flush_ring", "causal_conv_prefill"])
def test_limit_cases_of_the_pools_reach_past_32_bits(kernel):
    (far,) = map(named_tensors, build("limits/huge-slot-pitch", Shapes(), kernel))
    pools = [x for name, x in far.items() if name.endswith(("state", "keys", "updates", "decays"))]
    assert pools
    assert all(pool.stride(0) < 2**31 <= 8 * pool.stride(0) for pool in pools)


def test_recompile_sweep_has_200_lengths_and_every_batch_size():
    (case,) = (case for case in OPERATORS[0].cases if case.procedure == "recompiles")
    assert len({sum(recipe.lengths) for recipe in case.inputs[1:]}) == 200
    assert {len(recipe.lengths) for recipe in case.inputs} == set(range(1, 65))


@pytest.mark.parametrize("name", ["views/packed-qkv", "views/misaligned-qkv", "checkpoints/in-the-pool"])
def test_stage_keeps_layout_alignment_and_aliasing(name):
    (arguments,) = build(name, Random(name, CPU))

    def layout(arguments):
        tensors = named_tensors(arguments)
        storages = [tensor.untyped_storage().data_ptr() for tensor in tensors.values()]
        return [(x.stride(), x.data_ptr() % 64) for x in tensors.values()], [storages.index(x) for x in storages]

    staged = Stage(arguments).arguments
    assert layout(staged) == layout(arguments)
    assert torch.equal(staged["v"], arguments["v"])
    assert staged["v"].data_ptr() != arguments["v"].data_ptr()
