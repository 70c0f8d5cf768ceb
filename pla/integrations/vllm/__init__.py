"""The vLLM plug-in. vLLM calls `register` in each of its processes, through the group `vllm.general_plugins`."""

from pla._environment import vllm_plugin_is_on
from pla.integrations._engine import engine_logger, is_known_release


def register() -> None:
    if not (vllm_plugin_is_on() and is_known_release("vllm", "0.35.0")):
        return
    from vllm.platforms import current_platform as platform

    # These platforms have other code under the same class names, or never reach the methods that PLA overrides.
    if platform.is_rocm() or platform.is_xpu() or platform.is_cpu() or platform.is_tpu():
        engine_logger("vllm").warning(
            "PLA_VLLM=1 has no effect on %s. vLLM keeps its own kernels.", platform.device_name
        )
        return
    from pla.integrations.vllm.layers import register_layers

    register_layers()
