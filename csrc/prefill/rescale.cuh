// The powers of two that bring the rows of q and k into fp16's range.
#pragma once

#include "common/gates.cuh"
#include "prefill/operands.cuh"
#include "ptx/math.cuh"

namespace pla::prefill {

// A row is divided by the power of two that brings its norm into [1/2, 1). Nothing is rounded, so a repeated key
// stays one direction.
template <typename Element>
struct RowScale {
  int exponent;
  float factor;  // what the shrunk row is to be multiplied by
  bool is_tiny;  // not zero, but so small that its norm may stay below 1/2

  __device__ __forceinline__ RowScale(float squared_norm, bool normalize) {
    // So that shrink() is an Element, and the product of two is a float with room to spare.
    constexpr int kLeastExponent = std::is_same_v<Element, half> ? -15 : -50;
    exponent = max((exponent_of(squared_norm) >> 1) + 1, kLeastExponent);
    factor = power_of_two(exponent) * (normalize ? ptx::rsqrt(squared_norm + kNormEpsilon) : 1.0f);
    is_tiny = exponent == kLeastExponent && squared_norm > 0.0f;
  }

  // A pair of Elements.
  __device__ __forceinline__ uint32_t shrink() const {
    return pack<Element>(power_of_two(-exponent), power_of_two(-exponent));
  }
};

template <typename Element>
__device__ __forceinline__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return bit_cast<uint32_t>(__hmul2(bit_cast<Pair<Element>>(a), bit_cast<Pair<Element>>(b)));
}

template <typename Element>
__device__ __forceinline__ uint32_t shrunk_to_half(uint32_t pair, uint32_t shrink) {
  pair = multiply_pairs<Element>(pair, shrink);
  if constexpr (std::is_same_v<Element, half>) return pair;
  else return pack<half>(unpack<Element>(pair).x, unpack<Element>(pair).y);
}

// Of a 16 x 16 tile's diagonal, from floats 0 and 1, and 6 and 7 of each lane. Lane l gets row l % 16.
__device__ __forceinline__ float gather_diagonal(float2 upper, float2 lower, uint32_t lane) {
  // Row r of each half lies in lane 4 r + r / 2.
  const uint32_t row = lane % 8, holder = 4 * row + row / 2;
  const float top = __shfl_sync(kAllLanes, lane & 4 ? upper.y : upper.x, holder);
  const float bottom = __shfl_sync(kAllLanes, lane & 4 ? lower.y : lower.x, holder);
  return lane & 8 ? bottom : top;
}

}  // namespace pla::prefill
