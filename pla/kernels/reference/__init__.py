"""`pla.reference` as a back end. It serves every call on every device, and reads offsets and slots on the host."""

import torch

from pla._contract import PrefillCall
from pla.reference.prefill import prefill

__all__ = ["declines", "load", "prefill", "require"]


def require(device: torch.device) -> None:
    return None


def load(call: PrefillCall) -> None:
    return None


def declines(call: PrefillCall) -> str | None:
    return None
