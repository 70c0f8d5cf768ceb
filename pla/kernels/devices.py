"""What kind of chip a device is."""

from functools import cache
from typing import NamedTuple

import torch


class Chip(NamedTuple):
    name: str
    is_ppu: bool
    is_hopper: bool
    multiprocessors: int


@cache
def describe(device: torch.device) -> Chip:
    """Describes a `cuda` device."""
    properties = torch.cuda.get_device_properties(device)
    # T-Head's PPU and AMD's GPUs appear as `cuda` devices and report capabilities that are not NVIDIA's.
    is_ppu = "ZW" in properties.name or getattr(torch.version, "sail", None) is not None
    is_nvidia = not is_ppu and torch.version.hip is None
    is_hopper = is_nvidia and (properties.major, properties.minor) == (9, 0)
    return Chip(properties.name, is_ppu, is_hopper, properties.multi_processor_count)
