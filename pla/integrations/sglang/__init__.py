"""The SGLang plug-in. SGLang calls `register` in each of its processes, through the group `sglang.srt.plugins`."""

from pla._environment import sglang_plugin_is_on
from pla.integrations._engine import is_known_release


def register() -> None:
    if sglang_plugin_is_on() and is_known_release("sglang", "1.0.1"):
        from pla.integrations.sglang.hooks import register_hooks

        register_hooks()
