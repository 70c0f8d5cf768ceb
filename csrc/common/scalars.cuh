// Single values whose dtype is known only at run time. Fetching and decoding are separate steps, so that
// several fetches are in flight before the first one is waited for.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/arguments.h"

namespace pla {

__host__ __device__ constexpr int float_bytes(DType dtype) { return dtype == kFloat32 ? 4 : 2; }

template <int kRank>
__device__ __forceinline__ uint32_t fetch_float(const View<kRank>& view, int64_t offset) {
  if (view.dtype == kFloat32) return __ldg(static_cast<const uint32_t*>(view.data) + offset);
  return __ldg(static_cast<const uint16_t*>(view.data) + offset);
}

__device__ __forceinline__ float decode_float(uint32_t bits, DType dtype) {
  if (dtype == kFloat16) return __half2float(__ushort_as_half(bits));
  return __uint_as_float(dtype == kBFloat16 ? bits << 16 : bits);
}

template <int kRank>
__device__ __forceinline__ int2 fetch_index(const View<kRank>& view, int64_t offset, int if_absent) {
  int2 words = {if_absent, 0};
  if (view.data && view.dtype == kInt64) words = __ldg(static_cast<const int2*>(view.data) + offset);
  if (view.data && view.dtype == kInt32) words.x = __ldg(static_cast<const int*>(view.data) + offset);
  return words;
}

// Indices that do not fit in [0, INT_MAX] become -1 or INT_MAX, so they stay out of every range.
__device__ __forceinline__ int decode_index(int2 words, DType dtype) {
  if (words.y < 0 || (dtype != kInt64 && words.x < 0)) return -1;
  return words.y > 0 || words.x < 0 ? INT32_MAX : words.x;
}

constexpr int kNoRow = -1;

__device__ __forceinline__ int2 fetch_row(const Rows& rows, int sequence, int entry = 0) {
  return fetch_index(rows.slots, sequence * rows.slots.stride[0] + entry * rows.slots.stride[1], sequence);
}

__device__ __forceinline__ int decode_row(int2 words, const Rows& rows) {
  const int row = decode_index(words, rows.slots.dtype);
  return row >= rows.first && row < rows.stop ? row : kNoRow;
}

}  // namespace pla
