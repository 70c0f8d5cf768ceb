// Rewrites GDN's and Lightning's K and Q as fp16, in place, once their products have been formed.
//
// Each row is only multiplied by a power of two. For bf16 that includes the difference between the two types' exponent
// biases, which leaves the bits of an fp16 three places too far to the right. Subnormals are then multiples of 2^-21.
#pragma once

#include "prefill/rescale.cuh"

namespace pla::prefill {

template <typename Element>
constexpr uint32_t kOnes = std::is_same_v<Element, half> ? 0x3c003c00 : 0x3f803f80;

// Keeps a row's power of two as the product of two Elements. The second is 1, unless the first cannot hold it all.
template <typename Element>
__device__ __forceinline__ uint32_t conversion_factors(int exponent) {
  constexpr bool kHalf = std::is_same_v<Element, half>;
  constexpr int kLeastFloat = -126;
  if constexpr (!kHalf) exponent -= 127 - 15;
  const int first = kHalf ? min(max(exponent, kLeastHalfExponent), 15) : max(exponent, kLeastFloat);
  return pack<Element>(power_of_two(first), power_of_two(max(exponent - first, kLeastFloat)));
}

template <typename Element>
__device__ __forceinline__ uint32_t converted(uint32_t raw, Pair<Element> factor) {
  const uint32_t scaled = bit_cast<uint32_t>(__hmul2(bit_cast<Pair<Element>>(raw), factor));
  if constexpr (std::is_same_v<Element, half>) return scaled;
  else return scaled + 7 * (scaled & 0x7fff7fff);  // the signs stay where they are
}

// A step is 8 rows of K or, from the ninth on, of Q. A lane takes a piece of two of them in each panel, and the warps
// with fewer tiles of the triangles take more steps.
template <typename Element>
__device__ __forceinline__ void convert_rows(KeysAndQueries& tiles, const Coefficients& coefficients, int warp,
                                             uint32_t lane, bool queries) {
  constexpr int kRows = 8, kPieces = 2 * kHeadPanels;
  const uint32_t stops = queries ? 0x10'0a'05'02 : 0x08'04'01'00, starts = stops << 8;  // a byte for each warp
  const uint32_t start = starts >> 8 * warp & 0xff;
  int left = (stops - starts) >> 8 * warp & 0xff;
  if (!left) return;

  const uint32_t row = start * kRows + lane / 8 * 2;
  uint8_t* first = reinterpret_cast<uint8_t*>(&tiles) + row * kRowBytes + lane % 8 * sizeof(uint4);
  const uint32_t* factors = coefficients.factors + row;
  const auto piece = [&](int i, int steps_ahead) -> uint4& {
    return *reinterpret_cast<uint4*>(first + i / 2 * KeysAndQueries::kPanelStride +
                                     (steps_ahead * kRows + i % 2) * kRowBytes);
  };

  // Each piece is read a step ahead.
  uint2 next_factors = *reinterpret_cast<const uint2*>(factors);
  uint4 pieces[kPieces];
#pragma unroll
  for (int i = 0; i < kPieces; ++i) pieces[i] = piece(i, 0);
#pragma unroll 1
  do {
    const Pair<Element> own[] = {bit_cast<Pair<Element>>(next_factors.x), bit_cast<Pair<Element>>(next_factors.y)};
    const uint32_t second_factors = __byte_perm(next_factors.x, next_factors.y, 0x7632);
    if (__any_sync(kAllLanes, second_factors != kOnes<Element>)) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        for (uint32_t* raw : {&pieces[i].x, &pieces[i].y, &pieces[i].z, &pieces[i].w})
          *raw = multiply_pairs<Element>(*raw, bit_cast<uint32_t>(Pair<Element>{own[i % 2].y, own[i % 2].y}));
      }
    }
    factors += kRows;
    if (--left) next_factors = *reinterpret_cast<const uint2*>(factors);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const auto convert = [&](uint32_t raw) { return converted<Element>(raw, {own[i % 2].x, own[i % 2].x}); };
      piece(i, 0) = {convert(pieces[i].x), convert(pieces[i].y), convert(pieces[i].z), convert(pieces[i].w)};
      if (left) pieces[i] = piece(i, 1);
    }
    first += kRows * kRowBytes;
  } while (left);
}

}  // namespace pla::prefill
