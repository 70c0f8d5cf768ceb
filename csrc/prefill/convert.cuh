// Rewrites GDN's and Lightning's K and Q as fp16, in place, once their products have been formed.
//
// Each row is only multiplied by a power of two. For bf16 that can include the difference between the two types'
// exponent biases, which leaves the bits of an fp16 three places too far to the right. That takes three instructions
// for a pair and the way through fp32 five, but its subnormals are eight times as coarse.
#pragma once

#include "prefill/rescale.cuh"

namespace pla::prefill {

constexpr int kBiasDifference = 127 - 15, kLeastFloatExponent = -126;

// Takes a row with a norm below 2^exponent to one below 2^lift, which must be in fp16's range.
struct Conversion {
  int lift, exponent;
  bool is_tiny;

  __device__ __forceinline__ float factor() const { return power_of_two(max(lift - exponent, kLeastFloatExponent)); }

  // If its entries come near the subnormals, or the shortcut's factor would be one.
  __device__ __forceinline__ bool needs_fp32() const {
    constexpr int kLeastLift = -3;
    return is_tiny || lift < kLeastLift || lift - exponent - kBiasDifference < kLeastFloatExponent;
  }
};

template <typename Element>
__device__ __forceinline__ uint32_t convert_through_fp32(uint32_t raw, float factor) {
  const float2 pair = unpack<Element>(raw);
  return pack<half>(pair.x * factor, pair.y * factor);
}

__device__ __forceinline__ uint32_t convert_by_shortcut(uint32_t raw, float factor) {
  const nv_bfloat16 rebiased = bit_cast<nv_bfloat162>(factor * power_of_two(-kBiasDifference)).y;
  const uint32_t scaled = multiply_pairs<nv_bfloat16>(raw, bit_cast<uint32_t>(nv_bfloat162{rebiased, rebiased}));
  return scaled + 7 * (scaled & 0x7fff7fff);  // the signs stay where they are
}

constexpr int kStepRows = 8;

// Some steps from a row on, where Q's rows follow K's. A lane takes a piece of two rows in each panel, a step ahead.
__device__ __forceinline__ void convert_steps(KeysAndQueries& tiles, const Coefficients& coefficients,
                                              uint32_t first_row, int steps, uint32_t lane, auto convert_pair) {
  constexpr int kPieces = 2 * kHeadPanels;
  const uint32_t row = first_row + lane / 8 * 2;
  uint8_t* first = reinterpret_cast<uint8_t*>(&tiles) + row * kRowBytes + lane % 8 * sizeof(uint4);
  const float* factors = coefficients.factors + row;
  const auto piece = [&](int i, int steps_ahead) -> uint4& {
    return *reinterpret_cast<uint4*>(first + i / 2 * KeysAndQueries::kPanelStride +
                                     (steps_ahead * kStepRows + i % 2) * kRowBytes);
  };

  float2 next_factors = *reinterpret_cast<const float2*>(factors);
  uint4 pieces[kPieces];
#pragma unroll
  for (int i = 0; i < kPieces; ++i) pieces[i] = piece(i, 0);
#pragma unroll 1
  do {
    const float own[] = {next_factors.x, next_factors.y};
    factors += kStepRows;
    if (--steps) next_factors = *reinterpret_cast<const float2*>(factors);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const auto convert = [&](uint32_t raw) { return convert_pair(raw, own[i % 2]); };
      piece(i, 0) = {convert(pieces[i].x), convert(pieces[i].y), convert(pieces[i].z), convert(pieces[i].w)};
      if (steps) pieces[i] = piece(i, 1);
    }
    first += kStepRows * kRowBytes;
  } while (steps);
}

// The warps with fewer tiles of the triangles take more steps.
template <typename Element>
__device__ __forceinline__ void convert_rows(KeysAndQueries& tiles, const Coefficients& coefficients, int warp,
                                             bool queries, bool through_fp32) {
  const uint32_t stops = queries ? 0x10'0a'05'02 : 0x08'04'01'00, starts = stops << 8;  // a byte for each warp
  const uint32_t first_row = (starts >> 8 * warp & 0xff) * kStepRows, lane = ptx::opaque(lane_index());
  const int steps = (stops - starts) >> 8 * warp & 0xff;
  if (!steps) return;
  if (through_fp32) convert_steps(tiles, coefficients, first_row, steps, lane, convert_through_fp32<Element>);
  else convert_steps(tiles, coefficients, first_row, steps, lane, convert_by_shortcut);
}

}  // namespace pla::prefill
