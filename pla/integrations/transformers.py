"""Switches the linear-attention layers of transformers' models to the kernels, for the calls that need no gradient.

Each model's module has its own two functions for the recurrence, which its layers look up at every call. Rebinding
those names therefore reaches the models that already exist, and leaves their weights and caches alone.
"""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from torch import Tensor

from pla._contract.shared import Rule
from pla.compat._batched import BatchedCall, Result
from pla.integrations._host import import_host, reason_to_stand_aside

__all__ = ["disable", "enable"]

_MODELS: dict[str, Rule] = {
    "qwen3_next": "gdn",
    "qwen3_5": "gdn",
    "qwen3_5_moe": "gdn",
    "olmo_hybrid": "gdn",
    "kimi_linear": "kda",
}
_FUNCTIONS: dict[Rule, tuple[str, str]] = {
    "gdn": ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"),
    "kda": ("chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"),
}

_originals: dict[tuple[ModuleType, str], Callable[..., Result]] = {}


def enable() -> None:
    """From now on Qwen3-Next, Qwen3.5, OLMo Hybrid and Kimi Linear run their prefill and decode on PLA.

    Raises:
        ImportError: if transformers is missing, or of a release that PLA does not know. Nothing is switched then.
    """
    version = import_host("transformers", "transformers", oldest=(5, 17), before=(6,)).__version__
    found: dict[tuple[ModuleType, str], Rule] = {}
    for model, rule in _MODELS.items():
        module = import_module(f"transformers.models.{model}.modeling_{model}")
        for name in _FUNCTIONS[rule]:
            if not hasattr(module, name):
                raise ImportError(f"PLA does not know transformers {version}: {module.__name__} has no {name}")
            found[module, name] = rule
    for (module, name), rule in found.items():
        if (module, name) not in _originals:
            original = _originals[module, name] = getattr(module, name)
            setattr(module, name, _switched(rule, original))


def disable() -> None:
    """Puts back the functions that `enable` found."""
    while _originals:
        (module, name), original = _originals.popitem()
        setattr(module, name, original)


def _switched(rule: Rule, original: Callable[..., Result]) -> Callable[..., Result]:
    def recurrence(*args: Any, **kwargs: Any) -> Result:
        try:
            call = _translate(rule, *args, **kwargs)
        except (TypeError, ValueError):  # it needs a gradient, say, or has a head size that the kernels lack
            call = None
        if call is None or reason_to_stand_aside(call.q):
            return original(*args, **kwargs)
        return call.run()

    return recurrence


def _translate(
    rule: Rule,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None,
    **model_keywords: object,  # a layer passes on all that the model was called with, and the original drops it too
) -> BatchedCall:
    if seq_idx is not None and cu_seqlens is None:
        raise ValueError("cu_seqlens: expected the offsets of the sequences that seq_idx marks, got None")
    return BatchedCall(
        rule, query, key, value, g, beta, initial_state, output_final_state,
        cu_seqlens=cu_seqlens, normalize_qk=use_qk_l2norm_in_kernel,
    )  # fmt: skip
