// The driver's functions. The libraries do not link to it, so that they load without one.
#pragma once

#include <cuda_runtime.h>

namespace pla {

// Null if the driver has none of that name.
template <typename Function>
Function* driver_function(const char* name) {
  void* found = nullptr;
  cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableDefault);
  return reinterpret_cast<Function*>(found);
}

}  // namespace pla
