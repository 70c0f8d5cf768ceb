// Register tiles. A warp's 16 x 16 tile of fp32 is eight floats a lane: floats 2q and 2q + 1 are its pair in
// quarter q of a ptx::Fragment. A wider accumulator is such tiles side by side.
#pragma once

#include "ptx/warp_mma.cuh"

namespace pla {

using ptx::Fragment;

constexpr uint32_t kAllLanes = 0xffffffff;

__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }

// Tells the compiler that x is the same in every lane.
template <typename Integer>
__device__ __forceinline__ Integer uniform(Integer x) {
  return __shfl_sync(kAllLanes, x, 0);
}

__device__ __forceinline__ int warp_index() { return uniform(threadIdx.x / 32); }

// The row and column of a lane's float `i` of a tile.
__device__ __forceinline__ int tile_row(int i, uint32_t lane = lane_index()) { return lane / 4 + i / 2 % 2 * 8; }
__device__ __forceinline__ int tile_column(int i, uint32_t lane = lane_index()) {
  return lane % 4 * 2 + i % 2 + i / 4 * 8;
}

template <typename To, typename From>
__device__ __forceinline__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <typename Element>
using Pair = std::conditional_t<std::is_same_v<Element, half>, half2, nv_bfloat162>;

template <typename Element>
__device__ __forceinline__ uint32_t pack(float first, float second) {
  if constexpr (std::is_same_v<Element, half>) return bit_cast<uint32_t>(__floats2half2_rn(first, second));
  else return bit_cast<uint32_t>(__floats2bfloat162_rn(first, second));
}

template <typename Element>
__device__ __forceinline__ float2 unpack(uint32_t pair) {
  if constexpr (std::is_same_v<Element, half>) return __half22float2(bit_cast<half2>(pair));
  else return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

template <typename Element = half>
__device__ __forceinline__ Fragment round_tile(const float* tile) {
  Fragment f;
#pragma unroll
  for (int q = 0; q < 4; ++q) f.quarter[q] = pack<Element>(tile[2 * q], tile[2 * q + 1]);
  return f;
}

// Two floats, or a tile, as the sum of two parts, which keeps 22 bits in fp16 and 16 in bf16.
struct SplitPair {
  uint32_t high, low;
};

struct SplitFragment {
  Fragment high, low;
};

template <typename Element = half>
__device__ __forceinline__ SplitPair split_pair(float2 x) {
  const uint32_t high = pack<Element>(x.x, x.y);
  return {high, pack<Element>(x.x - unpack<Element>(high).x, x.y - unpack<Element>(high).y)};
}

template <typename Element = half>
__device__ __forceinline__ SplitFragment split_tile(const float* tile) {
  SplitFragment f;
#pragma unroll
  for (int q = 0; q < 4; ++q) {
    const SplitPair pair = split_pair<Element>({tile[2 * q], tile[2 * q + 1]});
    f.high.quarter[q] = pair.high;
    f.low.quarter[q] = pair.low;
  }
  return f;
}

// sum += left right, where `right` has the quarters of a tile that was loaded transposed. Unless kLow, the low parts
// are left out.
template <typename Element, bool kLow = true>
__device__ __forceinline__ void multiply_add(float (&sum)[8], const SplitFragment& left, const SplitFragment& right) {
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int q = 2 * side;
    ptx::mma<Element>(sum + 4 * side, left.high, right.high.quarter[q], right.high.quarter[q + 1]);
    if constexpr (kLow) {
      ptx::mma<Element>(sum + 4 * side, left.high, right.low.quarter[q], right.low.quarter[q + 1]);
      ptx::mma<Element>(sum + 4 * side, left.low, right.high.quarter[q], right.high.quarter[q + 1]);
    }
  }
}

// 2^exponent, for exponents of normal fp32 numbers.
__device__ __forceinline__ float power_of_two(int exponent) { return __int_as_float((exponent + 127) << 23); }

// floor(log2(x)) of a non-negative x; -127 for zero.
__device__ __forceinline__ int exponent_of(float x) { return (__float_as_int(x) >> 23 & 0xff) - 127; }

// The sum of the lanes' values, up to and including this lane's.
template <typename Number>
__device__ __forceinline__ Number running_sum(Number sum) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const Number earlier = __shfl_up_sync(kAllLanes, sum, distance);
    if (lane_index() >= distance) sum += earlier;
  }
  return sum;
}

// The largest of the lanes' non-negative values, whose bits order as they do.
__device__ __forceinline__ float warp_max(float x) {
  return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(x)));
}

}  // namespace pla
