"""The operators that the harness knows."""

from validation.prefill import prefill_operator

OPERATORS = (prefill_operator("gdn", aliases=("flashqla",)),)

# These have no kernels. Their golden tensors pin the reference.
REFERENCE_ONLY = (prefill_operator("kda"), prefill_operator("lightning"))
