"""The operators that the harness knows."""

from validation.conv import conv_operator
from validation.decode import flush_operator, step_operator
from validation.mla import mla_operator, reduce_operator
from validation.prefill import prefill_operator
from validation.speculative import commit_operator, verify_operator

OPERATORS = (
    prefill_operator("gdn", aliases=("flashqla",)),
    prefill_operator("kda", aliases=("flashkdapro",)),
    prefill_operator("lightning"),
    step_operator("gdn"),
    step_operator("kda"),
    step_operator("lightning"),
    step_operator("gdn", layer=True),
    step_operator("kda", layer=True),
    flush_operator(),
    conv_operator(),
    verify_operator("gdn"),
    verify_operator("kda"),
    verify_operator("lightning"),
    commit_operator(),
    mla_operator(),
    reduce_operator(),
)
