// A kernel must be allowed more than 48 KiB of shared memory before it is launched with that much.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cstdint>

namespace pla {

// For the current device, and only once for each, since it takes as long as a launch. A later call may thus leave
// its thread without a current context.
template <int kDynamicBytes, auto... kKernels>
cudaError_t raise_shared_memory_limit() {
  static std::atomic<uint64_t> raised_on;
  int device;
  if (const cudaError_t error = cudaGetDevice(&device)) return error;
  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  if (raised_on & bit) return cudaSuccess;
  for (const auto kernel : {kKernels...}) {
    const cudaError_t error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kDynamicBytes);
    if (error) return error;
  }
  raised_on |= bit;
  return cudaSuccess;
}

}  // namespace pla
