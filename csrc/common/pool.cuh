// A head's 128 x 128 state in a pool.
#pragma once

#include "common/scalars.cuh"
#include "ptx/memory.cuh"

namespace pla {

constexpr int kHeadDim = 128;  // K and V

// Starts one of `parts` equal parts of a head on its way to L2. A head with gaps in it is left alone.
__device__ __forceinline__ void prefetch_state(const View<4>& pool, int row, int head, int part = 0, int parts = 1) {
  if (pool.stride[2] * pool.stride[3] != kHeadDim) return;
  const int element_bytes = float_bytes(pool.dtype), part_bytes = kHeadDim * kHeadDim * element_bytes / parts;
  const char* first =
      static_cast<const char*>(pool.data) + (row * pool.stride[0] + head * pool.stride[1]) * element_bytes;
  ptx::prefetch_l2(first + part * part_bytes, part_bytes);
}

}  // namespace pla
