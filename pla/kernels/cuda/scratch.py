"""Device memory for one launch, from PyTorch's allocator. A tensor around it would triple the cost on the host.

These are the calls behind `torch.cuda.caching_allocator_alloc` and its `delete`, without their slow device guard.
"""

import torch


def allocate(size: int, device: int) -> int:
    """Returns an address for work on the device's current stream, which may be under capture."""
    if torch._C._cuda_getDevice() != device:
        with torch.cuda.device(device):
            return allocate(size, device)
    return torch._C._cuda_cudaCachingAllocator_raw_alloc(size, torch._C._cuda_getCurrentRawStream(device))


def release(address: int) -> None:
    """As soon as that work is queued: the allocator gives the memory only to later work on the same stream."""
    torch._C._cuda_cudaCachingAllocator_raw_delete(address)
