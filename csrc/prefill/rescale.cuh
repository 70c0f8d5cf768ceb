// Exact fp16 copies of q and k.
#pragma once

#include "common/gates.cuh"
#include "prefill/operands.cuh"
#include "ptx/math.cuh"

namespace pla::prefill {

// Rewrites the warp's rows of K or Q as fp16, each divided by the power of two that brings its norm into [1/2, 1).
// Nothing is rounded, so a repeated key stays one direction. Returns what to multiply row tile_row(2 * lane) by.
template <typename Element>
__device__ __forceinline__ float rescale_rows(Panel& first_panel, int warp, bool normalize) {
  const uint32_t lane = ptx::opaque(lane_index());
  const uint32_t base = ptx::shared_address(&first_panel);
  const auto address = [&](int tile) {
    return base + tile / 4 * KeysAndQueries::kPanelStride +
           Panel::offset(warp * kTile + lane % 16, tile % 4 * 2 + lane / 16);
  };

  // The squared norms are the diagonal of the rows' products with themselves.
  Fragment rows[kHeadTiles];
  float products[2][4] = {};
#pragma unroll
  for (int tile = 0; tile < kHeadTiles; ++tile) rows[tile] = ptx::load_fragment(address(tile));
#pragma unroll
  for (int tile = 0; tile < kHeadTiles; ++tile) {
    ptx::mma<Element>(products[0], rows[tile], rows[tile].quarter[0], rows[tile].quarter[2]);
    ptx::mma<Element>(products[1], rows[tile], rows[tile].quarter[1], rows[tile].quarter[3]);
  }

  constexpr int kLeastExponent = std::is_same_v<Element, half> ? -15 : -63;  // so that the factor is an Element
  const int row = lane / 4;
  Pair<Element> shrink[2];
  float factor[2];
#pragma unroll
  for (int strip = 0; strip < 2; ++strip) {
    const float own = row % 2 ? products[strip][2 * strip + 1] : products[strip][2 * strip];
    const float squared_norm = __shfl_sync(kAllLanes, own, 4 * row + row / 2);
    const int exponent = max((exponent_of(squared_norm) >> 1) + 1, kLeastExponent);
    shrink[strip] = bit_cast<Pair<Element>>(pack<Element>(power_of_two(-exponent), power_of_two(-exponent)));
    factor[strip] = power_of_two(exponent) * (normalize ? ptx::rsqrt(squared_norm + kNormEpsilon) : 1.0f);
  }

#pragma unroll
  for (int tile = 0; tile < kHeadTiles; ++tile) {
#pragma unroll
    for (int q = 0; q < 4; ++q) {
      uint32_t& pair = rows[tile].quarter[q];
      pair = bit_cast<uint32_t>(__hmul2(bit_cast<Pair<Element>>(pair), shrink[q % 2]));
      if constexpr (!std::is_same_v<Element, half>) pair = pack<half>(unpack<Element>(pair).x, unpack<Element>(pair).y);
    }
    ptx::store_fragment(address(tile), rows[tile]);
  }
  return lane % 2 ? factor[1] : factor[0];
}

}  // namespace pla::prefill
