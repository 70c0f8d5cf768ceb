"""The original PLA's import paths, as the harness sees them. Each function is an operator; its module is its alias."""

import importlib
from collections.abc import Callable, Iterator

import torch

from validation.harness.arguments import Arguments
from validation.harness.definitions import Case, Operator
from validation.namespaces import cases, statements
from validation.namespaces.judge import Contract, New, Returned
from validation.namespaces.recipes import BF16
from validation.namespaces.statements import Results

_RULE = "fused_sigmoid_gating_delta_rule"


def namespace_operators() -> tuple[Operator, ...]:
    """The arguments that go by position are in the original's order, in which its callers pass them."""
    return (
        _operator(
            f"pla.decode.{_RULE}_forward_k_last", cases.k_last, statements.k_last, _out,
            "A_log a dt_bias softplus_beta softplus_threshold q k v b initial_state_source initial_state_indices scale "
            "use_qk_l2norm_in_kernel cu_seqlens is_kda disable_state_update intermediate_states_buffer "
            "intermediate_state_indices cache_steps_or_num_accept retrieve_parent_token",
        ),
        _operator(
            f"pla.decode.{_RULE}_forward_k_last_packed", cases.k_last_packed, statements.k_last_packed, _out,
            "mixed_qkv a b A_log dt_bias softplus_beta softplus_threshold scale initial_state_source "
            "initial_state_indices out use_qk_l2norm_in_kernel cu_seqlens is_kda",
        ),
        _operator(
            "pla.decode.kda.fused_recurrent_kda", cases.recurrent_kda, statements.recurrent_kda,
            lambda arguments: (_out(arguments), "initial_state"),
            "q k v raw_g raw_beta A_log dt_bias lower_bound initial_state cu_seqlens ssm_state_indices",
        ),
        _operator(
            "pla.decode.kda.fused_kda_decode_mega_forward", cases.mega, statements.mega, _nothing,
            "x weight bias conv_state raw_g raw_beta a_log dt_bias state_indices state out",
        ),
        _operator(
            f"pla.decode.gdn.v_last.{_RULE}", cases.v_last, statements.v_last, lambda _: "o",
            "A_log a dt_bias q k v b o h0_source h0_indices cu_seqlens",
        ),
        _operator(
            f"pla.decode.gdn.v_last.{_RULE}_forward", cases.v_last_forward, statements.v_last, lambda _: "o",
            "A_log a dt_bias softplus_beta softplus_threshold q k v b h0_source o h0_indices cu_seqlens scale "
            "T B H HV K V use_initial_state use_qk_l2norm_in_kernel is_varlen",
        ),
        _operator(
            "pla.decode.kda_mtp_sglang.fused_kda_decode_mtp_dspark", cases.mtp_verify, statements.mtp_verify, _out, ""
        ),
        _operator(
            "pla.decode.kda_mtp_sglang.commit_kda_replayssm_after_verify", cases.mtp_commit, statements.mtp_commit,
            _nothing, "",
        ),
        _operator(
            "pla.prefill.flashqla.chunk_gated_delta_rule_fwd", cases.flashqla, statements.flashqla, _flashqla_tuple,
            "q k v g beta",
        ),
        _operator(
            "pla.prefill.flashqla.gdn_prefill_packed_qkv_fwd", cases.flashqla_packed, statements.flashqla_packed,
            _flashqla_tuple, "packed_qkv raw_gate_a raw_beta_b A_log dt_bias cu_seqlens",
        ),
        _operator(
            "pla.prefill.flashkdapro.flashkda_fwd", cases.flashkda, statements.flashkda, _nothing,
            "q k v g beta A_log dt_bias out",
        ),
    )  # fmt: skip


def _operator(
    path: str,
    make_cases: Callable[[], Iterator[Case]],
    statement: Callable[[Arguments], Results],
    returns: Callable[[Arguments], Returned],
    positional: str,
) -> Operator:
    module, _, name = path.rpartition(".")
    contract = Contract(statement, returns)
    return Operator(
        name=name,
        positional=tuple(positional.split()),
        cases=tuple(make_cases()),
        limits={},  # a saved call is that of the operator beneath
        solve=contract.solve,
        writes=contract.writes,
        judge=contract.judge,
        cuda_may_decline=lambda arguments: False,
        aliases=(module,),
        function=getattr(importlib.import_module(module), name),
    )


def _nothing(arguments: Arguments) -> Returned:
    return None


def _out(arguments: Arguments) -> Returned:
    return "out" if "out" in arguments else New("out", BF16)


def _flashqla_tuple(arguments: Arguments) -> Returned:
    final = New("final_state", arguments.get("final_state_dtype", torch.float32))
    return None, None, New("out", BF16), None, final if arguments.get("output_final_state", True) else None
