"""The harness cases of the original PLA's import paths: the adapters pass, and planted faults do not."""

import dataclasses
import inspect
import re

import pytest
import torch

from validation import e2e
from validation.harness.definitions import Size
from validation.harness.golden_store import GoldenStore
from validation.harness.runner import Runner
from validation.harness.targets import Target, backend_target
from validation.namespaces import namespace_operators

CPU = torch.device("cpu")
OPERATORS = namespace_operators()
K_LAST, PACKED, RECURRENT, MEGA, V_LAST, V_FORWARD, VERIFY, COMMIT, QLA, QLA_PACKED, FLASHKDA = OPERATORS


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def run(operator, case, target):
    (result,) = Runner([target], CPU, "quick", GoldenStore()).run(operator, case)
    return result


@pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.name)
def test_the_adapter_passes_on_the_reference(operator):
    assert len({case.name for case in operator.cases}) == len(operator.cases)
    for case in operator.cases:
        # One call for each input, and new contents in the same tensors as in a graph's replay.
        result = run(operator, dataclasses.replace(case, procedure="rewrite"), Target("reference"))
        assert result.status == "passed", (case.name, result.messages)
        assert max(case.limits.values()) <= (0.005 if "prefill" in operator.aliases[0] or "long" in case.name else 1e-5)


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the tests leave Triton's interpreter off")
def test_the_adapters_pass_in_the_interpreter():
    pytest.importorskip("triton")
    tiny = [(operator, case) for operator in OPERATORS for case in operator.cases if case.size is Size.TINY]
    assert {operator.aliases for operator, _ in tiny} == {operator.aliases for operator in OPERATORS}
    for operator, case in tiny:
        result = run(operator, case, backend_target("triton", CPU))
        assert result.status == "passed", (operator.name, case.name, result.messages)


def test_an_import_path_selects_its_functions(capsys):
    assert e2e.main(["--kernel", "pla.decode.kda", "--list"]) == 0
    assert {line.split()[0] for line in capsys.readouterr().out.splitlines()} == {RECURRENT.name, MEGA.name}


def passing(**changes):
    """The adapter gets these arguments instead. A function computes one from the argument that was given."""

    def fault(right, given):
        return right(given | {name: new(given[name]) if callable(new) else new for name, new in changes.items()})

    return fault


def returning(change):
    return lambda right, given: change(right(given))


def then(spoil):
    def fault(right, given):
        returned = right(given)
        spoil(given)
        return returned

    return fault


def tight_pitch(buffer):
    return buffer.flatten(0, 1)[:9].unflatten(0, (3, 3))


def windows_by_scratch_row(spec_state):
    return dataclasses.replace(spec_state, intermediate_conv_window=[spec_state.intermediate_conv_window[0].flip(1)])


def first_conv_only(spec_state):
    windows = spec_state.intermediate_conv_window[:1]
    return dataclasses.replace(spec_state, conv=spec_state.conv[:1], intermediate_conv_window=windows)


def transposed_final(returned):
    return *returned[:4], returned[4].mT.contiguous()


FAULTS = {
    "slot 0 taken for padding": (K_LAST, "step/sglang-padding", passing(is_sglang=False), "tokens 1 to 1"),
    "slot 0 computed": (K_LAST, "step/vllm-padding", passing(is_sglang=True), r"stray write: initial_state_source\[0"),
    "softplus beta lost": (K_LAST, "step/softplus-and-scale", passing(softplus_beta=1.0), "RMS error"),
    "softplus threshold lost": (K_LAST, "step/softplus-and-scale", passing(softplus_threshold=20.0), "RMS error"),
    "norm always on": (K_LAST, "step/no-norm", passing(use_qk_l2norm_in_kernel=True), "RMS error"),
    "lower bound lost": (RECURRENT, "table/bounded", passing(lower_bound=None), "RMS error"),
    "read-only pool written": (K_LAST, "tokens/long-read-only", passing(disable_state_update=False), "stray write"),
    "counts lost": (K_LAST, "table/accepted", passing(cache_steps_or_num_accept=None), "tokens 0 to 2"),
    "no final write": (K_LAST, "table/final-write-wins", passing(disable_state_update=True), "state: initial_state_s"),
    "pitch from cache_steps": (K_LAST, "snapshots/spare-steps", passing(intermediate_states_buffer=tight_pitch), "NaN"),
    "snapshots for vLLM": (K_LAST, "snapshots/unused-by-vllm", passing(is_sglang=True), "write: intermediate_states"),
    "tree run as a chain": (K_LAST, "snapshots/tree", passing(retrieve_parent_token=None), "tokens 0 to 2"),
    "output flattened": (K_LAST, "offsets/one-each", returning(lambda out: out[0]), r"expected out as .* \[1, 3,"),
    "offsets ignored": (PACKED, "offsets/empty-request", passing(cu_seqlens=None), "stray write"),
    "a copy of out": (PACKED, "step/sglang-padding", returning(torch.clone), "expected its argument `out`"),
    "SGLang's padding by default": (RECURRENT, "slots/vllm-padding", passing(is_sglang=True), "stray write"),
    "no pool returned": (RECURRENT, "table/bounded", returning(lambda pair: pair[0]), "expected a tuple of 2"),
    "taps reversed": (MEGA, "step/bounded", passing(weight=lambda weight: weight.flip(1)), "RMS error"),
    "conv state on a copy": (MEGA, "step/bounded", passing(conv_state=torch.clone), "conv_state: .* differ"),
    "another epsilon": (MEGA, "step/bounded", passing(norm_eps=1e-6), "out: .* RMS error"),
    "usual default scale": (V_LAST, "step/default-scale", passing(scale=128**-0.5), "out: .* RMS error"),
    "pool read as k-last": (V_FORWARD, "step/softplus-and-scale", passing(h0_source=lambda pool: pool.mT), "h0_source"),
    "windows by position": (VERIFY, "chain/padding", passing(intermediate_state_indices=lambda x: x.flip(0)), "conv_q"),
    "ring left empty": (VERIFY, "chain/padding", passing(replayssm_beta=torch.clone), "ring: replayssm_beta"),
    "verify commits": (VERIFY, "chain/padding", then(lambda x: x["recurrent_state"][2].mul_(2)), "write: recurrent"),
    "one token short": (COMMIT, "commit/plain", passing(accept_lens=lambda x: x - 1), "state: spec_state.temporal"),
    "another window row": (COMMIT, "commit/plain", passing(spec_state=windows_by_scratch_row), "spec_state.conv.0"),
    "null block committed": (COMMIT, "commit/null-block-2", passing(null_block_id=0), "write: spec_state.temporal"),
    "second conv skipped": (COMMIT, "commit/two-convs-width-dim", passing(spec_state=first_conv_only), "conv.1"),
    "start read as k-last": (QLA, "states/v-last", passing(initial_state=lambda x: x.mT), "out: .* RMS error"),
    "result as k-last": (QLA, "states/v-last", returning(transposed_final), "state: final_state"),
    "result in fp32": (QLA, "states/bf16", passing(final_state_dtype=None), "final_state as torch.bfloat16"),
    "pool not updated": (QLA_PACKED, "pool/no-final-state", passing(initial_state=torch.clone), "state: initial_state"),
    "another default bound": (FLASHKDA, "states/both", passing(lower_bound=-4.0), "RMS error"),
    "tail not cleared": (FLASHKDA, "pool/in-place", then(lambda x: x["out"][-1].fill_(1)), "tokens 53 to 55"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name):
    operator, case_name, fault, pattern = FAULTS[name]
    (case,) = (case for case in operator.cases if case.name == case_name)

    def faulty(*args, **kwargs):
        given = dict(inspect.signature(operator.function).bind(*args, **kwargs).arguments)
        return fault(lambda arguments: Target("reference").call(operator, arguments), given)

    result = run(operator, case, Target("planted", faulty))
    messages = "\n".join(result.messages)
    assert result.status == "failed"
    assert not messages.startswith("raised"), messages
    assert re.search(pattern, messages), messages
