"""The original PLA's import paths: signatures, routing, copies, errors. The harness cases have their results."""

import dataclasses
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pla._contract import CommitCall, DecodeCall, PrefillCall, VerifyCall
from pla.cli import main as cli
from pla.cli.build import NAMESPACES
from pla.kernels import cuda, operators, use_backend
from validation.harness.arguments import bits, map_tensors, named_tensors
from validation.harness.definitions import Random
from validation.harness.targets import Target
from validation.namespaces import namespace_operators

ROOT = Path(__file__).parents[1]
OPERATORS = namespace_operators()
K_LAST, PACKED, RECURRENT, MEGA, V_LAST, V_FORWARD, VERIFY, COMMIT, QLA, QLA_PACKED, FLASHKDA = OPERATORS
PATHS = sorted({operator.aliases[0] for operator in OPERATORS})
every_operator = pytest.mark.parametrize("operator", OPERATORS, ids=lambda operator: operator.name)
call = Target("reference").call

HINTS = "auto_cp=True overlap_warmup_threshold=None force_tc01_cp_candidate=False"
# The original's parameters after those that the harness passes by position.
TAILS = {
    K_LAST.name: "lower_bound=None is_sglang=None out=None",
    PACKED.name: "is_sglang=None",
    RECURRENT.name: "num_accepted_tokens=None out=None fuse_gate=None is_sglang=False",
    MEGA.name: "lower_bound=None output_gate=None norm_weight=None norm_eps=1e-05",
    V_LAST.name: "softplus_beta=1.0 softplus_threshold=20.0 scale=1.0 T=1 B=1 H=1 HV=1 K=1 V=1 use_initial_state=False "
    "use_qk_l2norm_in_kernel=False is_varlen=False",
    V_FORWARD.name: "",
    VERIFY.name: "x_q x_k x_v w_q w_k w_v cs_q cs_k cs_v g beta A_log dt_bias recurrent_state intermediate_ssm=None "
    "intermediate_state_indices intermediate_conv_q intermediate_conv_k intermediate_conv_v ssm_state_indices "
    "cu_seqlens lower_bound scale=None replayssm_rawv=None replayssm_rawk=None replayssm_g=None replayssm_beta=None "
    "onorm_gate=None onorm_weight=None onorm_eps=None out=None",
    COMMIT.name: "spec_state state_batch_indices accept_lens last_correct_step_indices mamba_track_indices=None "
    "mamba_steps_to_track=None null_block_id=-1 conv_state_layout=dim_width",
    QLA.name: "scale=None initial_state=None initial_state_indices=None cu_seqlens=None output_final_state=True "
    f"{HINTS} normalize_qk=False raw_cu_seqlens=None raw_gate_a=None raw_beta_b=None A_log=None dt_bias=None "
    "final_state_dtype=None",
    QLA_PACKED.name: "num_qk_heads num_v_heads scale=None initial_state=None initial_state_indices=None "
    f"output_final_state=True {HINTS} raw_cu_seqlens=None final_state_dtype=None",
    FLASHKDA.name: "scale=None lower_bound=-5.0 initial_state=None final_state=None cu_seqlens=None state_pool=None "
    "state_indices=None raw_cu_seqlens=None",
}


def build(operator, name):
    (case,) = (case for case in operator.cases if case.name == name)
    return case.inputs[0](Random(name, torch.device("cpu")))


def copied(arguments):
    return map_tensors(arguments, lambda _, x: x.clone())


def same_bits(a, b):
    return all(torch.equal(bits(x), bits(named_tensors(b)[name])) for name, x in named_tensors(a).items())


@pytest.fixture
def calls(monkeypatch):
    """The checked calls, which are not run."""
    seen = []
    monkeypatch.setattr(operators, "run_call", lambda checked, kind: seen.append(checked))
    return seen


class Work(TorchDispatchMode):
    """PyTorch's operators, apart from views and allocations."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view and function.overloadpacket.__name__ not in ("new_empty", "_unsafe_view"):
            self.names.append(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


def work_of(operator, arguments):
    with Work() as work:
        call(operator, arguments)
    return work.names


@every_operator
def test_the_signature_is_the_originals(operator):
    parameters = list(inspect.signature(operator.function).parameters.values())
    head, tail = parameters[: len(operator.positional)], parameters[len(operator.positional) :]
    assert tuple(x.name for x in head) == operator.positional
    assert " ".join(x.name if x.default is x.empty else f"{x.name}={x.default}" for x in tail) == TAILS[operator.name]
    assert all((x.kind is x.KEYWORD_ONLY) == (operator in (VERIFY, COMMIT, QLA_PACKED)) for x in tail)


def test_each_path_imports_alone():
    # Forks share the cost of importing PyTorch.
    program = f"""
import importlib, os, sys, torch
for path in {PATHS}:
    if not os.fork():
        importlib.import_module(path)
        others = {{*{PATHS}, "triton", "validation", "pla.integrations"}} & set(sys.modules)
        print([name for name in others if not (path + ".").startswith(name + ".")], flush=True)
        os._exit(0)
    os.wait()
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.stdout.split() == ["[]"] * len(PATHS), done.stderr


@pytest.mark.parametrize("path", PATHS)
def test_the_manual_and_the_harness_have_each_public_function(path):
    (listed,) = re.findall(rf"^\| `{path}` \|(.*)\|$", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    checked = {operator.name for operator in OPERATORS if operator.aliases == (path,)}
    assert set(re.findall(r"`(\w+)`", listed)) == set(importlib.import_module(path).__all__) == checked


def test_the_example_in_the_manual_runs():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/original-pla.md").read_text(), re.DOTALL)
    names = {}
    exec(example, names)
    assert names["out"].isfinite().all()
    assert names["pool"].flatten(1).any(1).nonzero().flatten().tolist() == sorted(names["slots"].tolist())


@pytest.mark.parametrize("path", PATHS)
def test_building_a_path_covers_the_kernels_that_it_reaches(path, calls, monkeypatch):
    for operator in OPERATORS:
        for case in operator.cases if operator.aliases == (path,) else ():
            call(operator, build(operator, case.name))
    built = []
    monkeypatch.setattr(cli, "build_families", lambda names: built.extend(names) or True)
    assert cli.main(["build", "--namespace", path]) == 0
    assert {cuda._BY_CALL[type(checked)] for checked in calls} <= {cuda.FAMILIES[name] for name in built}
    assert built == list(NAMESPACES[path])


@pytest.mark.parametrize(
    "operator", [K_LAST, PACKED, RECURRENT, MEGA, V_LAST, V_FORWARD, VERIFY, COMMIT], ids=lambda x: x.name
)
def test_decode_adds_no_work_to_the_operators(operator, calls):
    for case in operator.cases:
        if "long" not in case.name and case.name != "commit/null-block-2":  # these make an index tensor
            assert work_of(operator, build(operator, case.name)) == [], case.name
    assert calls


@pytest.mark.parametrize(
    ("operator", "name", "expected"),
    [
        (K_LAST, "step/flat-pool", [DecodeCall]),
        (K_LAST, "offsets/one-each", [VerifyCall]),
        (K_LAST, "tokens/long-batch", [PrefillCall]),
        (PACKED, "step/sglang-padding", [DecodeCall]),
        (V_LAST, "step/default-scale", [DecodeCall]),
        (COMMIT, "commit/tracked", [CommitCall]),
        (COMMIT, "commit/shared-keys", [CommitCall]),
        (COMMIT, "commit/null-block-0", [CommitCall] * 2),
    ],
)
def test_the_operator_that_serves_a_call(operator, name, expected, calls):
    call(operator, build(operator, name))
    assert list(map(type, calls)) == expected


@pytest.mark.parametrize("operator", [QLA, QLA_PACKED], ids=lambda operator: operator.name)
def test_without_auto_cp_no_sequence_is_split(operator, calls):
    for hint in ({}, {"auto_cp": True}, {"auto_cp": False}):
        call(operator, build(operator, "pool/gathered") | hint)
    assert [checked.batch_invariant for checked in calls] == [False, False, True]


def test_a_step_that_must_not_write_does_not_go_to_decode(calls):
    call(K_LAST, build(K_LAST, "step/sglang-padding") | {"disable_state_update": True})
    assert [(checked.window, checked.update_state) for checked in calls] == [(1, False)]


def test_a_large_batch_of_single_tokens_does_not_go_to_prefill(calls):
    (case,) = (case for case in K_LAST.cases if case.name == "offsets/one-each")
    recipe = case.inputs[0].but(lengths=(1,) * 40, slots=(-1,) * 40)
    call(K_LAST, recipe(Random("", torch.device("cpu"))))
    assert [checked.window for checked in calls] == [1]


def test_the_fused_step_takes_keywords_without_a_bias_and_pools_of_unequal_length():
    arguments = build(MEGA, "step/bare")
    other = copied(arguments)
    call(MEGA, arguments)
    del other["bias"]
    with use_backend("reference"):
        MEGA.function(**other | {"conv_state": other["conv_state"][:3]})
    assert same_bits(arguments, other)


@pytest.mark.parametrize(
    ("operator", "name"),
    [(K_LAST, "table/accepted"), (MEGA, "step/bounded"), (VERIFY, "chain/norm"), (QLA_PACKED, "pool/gathered")],
    ids=lambda x: getattr(x, "name", x),
)
def test_it_traces_whole(operator, name):
    arguments = copied(build(operator, name))
    other = copied(arguments)
    compiled = dataclasses.replace(operator, function=torch.compile(operator.function, backend="eager", fullgraph=True))
    torch.testing.assert_close(call(compiled, other), call(operator, arguments), rtol=0, atol=0)
    assert same_bits(arguments, other)


@pytest.mark.parametrize("layout", ["dim_width", "width_dim"])
@pytest.mark.parametrize("taps", [1, 2, 3, 4, 6, 7])
def test_commit_restores_conv_windows_of_any_width(taps, layout):
    layers, rows, requests, steps, channels = 2, 5, 2, 4, 32
    window_shape = (channels, taps) if layout == "dim_width" else (taps, channels)
    conv, windows = torch.randn(layers, rows, *window_shape), torch.randn(layers, requests, steps, *window_shape)
    expected = conv.clone()
    expected[:, 3], expected[:, 1], expected[:, 4] = windows[:, 0, 2], windows[:, 1, 0], windows[:, 0, 1]

    ring = torch.zeros(layers, rows, 1, steps, 16)
    spec_state = SimpleNamespace(
        temporal=torch.zeros(layers, rows, 1, 16, 16), conv=[conv], intermediate_conv_window=[windows],
        replayssm_rawk=ring, replayssm_rawv=ring, replayssm_g=ring, replayssm_beta=ring[..., 0],
    )  # fmt: skip
    importlib.import_module("pla.decode.kda_mtp_sglang").commit_kda_replayssm_after_verify(
        spec_state=spec_state,
        state_batch_indices=torch.tensor([3, 1]),
        accept_lens=torch.tensor([3, 1]),
        last_correct_step_indices=torch.tensor([2, 0]),
        mamba_track_indices=torch.tensor([4, -1]),
        mamba_steps_to_track=torch.tensor([1, -1]),
        conv_state_layout=layout,
    )
    assert torch.equal(conv, expected)


def narrow_second_conv(spec_state):
    return dataclasses.replace(spec_state, conv=[spec_state.conv[0], spec_state.conv[1][..., :64]])


@pytest.mark.parametrize(
    ("operator", "name", "changes", "error", "message"),
    [
        (K_LAST, "step/sglang-padding", {"a": lambda a: a.T}, ValueError, r"^a: expected shape \[3, 2\]"),
        (K_LAST, "step/sglang-padding", {"k": lambda k: k.transpose(0, 1)}, ValueError, "^k: expected the"),
        (K_LAST, "step/sglang-padding", {"initial_state_source": None}, TypeError, "^initial_state_source"),
        (K_LAST, "step/sglang-padding", {"initial_state_indices": lambda x: x[:2]}, ValueError, "each of the 3"),
        (K_LAST, "step/flat-pool", {"initial_state_source": lambda x: x[:, :999]}, ValueError, "rows that hold"),
        (K_LAST, "tokens/batch", {"out": torch.zeros(3, 3, 2, 128).transpose(0, 1)}, ValueError, "^out: .* view"),
        (K_LAST, "table/accepted", {"is_sglang": None}, ValueError, "^is_sglang"),
        (K_LAST, "table/accepted", {"cache_steps_or_num_accept": 3}, TypeError, "^cache_steps"),
        (K_LAST, "snapshots/spare-steps", {"cache_steps_or_num_accept": None}, ValueError, "evenly"),
        (K_LAST, "snapshots/flat", {"cache_steps_or_num_accept": None}, ValueError, "steps of a row"),
        (K_LAST, "tokens/long-batch", {"retrieve_parent_token": torch.zeros(3, 32).int()}, ValueError, "33 tokens"),
        (PACKED, "step/sglang-padding", {"mixed_qkv": lambda x: x[:, :-128]}, ValueError, "^mixed_qkv"),
        (RECURRENT, "slots/vllm-padding", {"fuse_gate": False}, NotImplementedError, "^fuse_gate"),
        (RECURRENT, "slots/vllm-padding", {"dt_bias": None}, TypeError, "^dt_bias"),
        (MEGA, "step/bounded", {"norm_weight": None}, TypeError, "^norm_weight"),
        (MEGA, "step/bounded", {"state_indices": None}, TypeError, "^state_indices"),
        (MEGA, "step/bounded", {"weight": lambda x: x.mT}, ValueError, "^weight"),
        (V_LAST, "step/default-scale", {"use_initial_state": False}, ValueError, "^use_initial_state"),
        (V_LAST, "step/default-scale", {"is_varlen": True}, TypeError, "^cu_seqlens"),
        (VERIFY, "chain/padding", {"replayssm_g": None}, ValueError, "all four"),
        (VERIFY, "chain/padding", {"cu_seqlens": torch.arange(6)}, ValueError, "equally many"),
        (COMMIT, "commit/tracked", {"mamba_steps_to_track": None}, ValueError, "both or neither"),
        (COMMIT, "commit/plain", {"conv_state_layout": "dim"}, ValueError, "^conv_state_layout"),
        (COMMIT, "commit/two-convs-width-dim", {"spec_state": narrow_second_conv}, ValueError, "^conv_windows"),
        (QLA, "pool/gathered", {"A_log": None}, ValueError, "^A_log"),
        (QLA, "pool/gathered", {"initial_state": None}, ValueError, "^initial_state"),
        (QLA, "pool/gathered", {"final_state_dtype": torch.int32}, TypeError, "^final_state_dtype"),
        (QLA, "pool/gathered", {"q": lambda q: q.expand(2, -1, -1, -1)}, ValueError, "batch of 1"),
        (QLA_PACKED, "pool/gathered", {"num_v_heads": 3}, ValueError, "^packed_qkv"),
        (FLASHKDA, "pool/in-place", {"state_indices": None}, ValueError, "^state_indices"),
        (FLASHKDA, "pool/in-place", {"final_state": torch.zeros(2, 2, 128, 128)}, ValueError, "^state_pool"),
    ],
)
def test_a_bad_call_is_refused_before_anything_runs(operator, name, changes, error, message, calls):
    arguments = build(operator, name)
    arguments |= {key: new(arguments[key]) if callable(new) else new for key, new in changes.items()}
    with pytest.raises(error, match=message):
        call(operator, arguments)
    assert not calls
