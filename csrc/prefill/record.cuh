// What KDA has in place of the prepare role: eight warps make the Record of a chunk, up to the inverse.
//
// With the symbols of kernel.cu, G now has a value for each key channel, and the decays move into the tiles:
//
//   readout = K' 2^G and Q' 2^G                                       [64, K] each
//   update  = K' 2^(G[last] - G), as a high and a low part            [64, K]
//   A, P    = as for GDN, with D inside the dot products              half_chunks.cuh, or else pivots.cuh
//
// With one part of `update`, near-collinear keys under slow decay lose 2%: nothing corrects what is written off a key.
#pragma once

#include "prefill/half_chunks.cuh"
#include "prefill/pivots.cuh"

namespace pla::prefill {

// Squared, for a strip's keys in eight lanes and its queries in the next eight. They are the diagonal of a product.
template <typename Element>
__device__ __forceinline__ float strip_norms(KeysAndQueries& tiles, int warp) {
  const uint32_t keys = ptx::shared_address(key_strip(tiles, warp));
  float products[2][4] = {};
  Fragment rows[kHeadTiles];
#pragma unroll
  for (int tile = 0; tile < kHeadTiles; ++tile)
    rows[tile] = load_stacked(keys + tile / 4 * KeysAndQueries::kPanelStride, sizeof(Panel), tile % 4);
#pragma unroll
  for (int i = 0; i < 4 * kHeadTiles; ++i) {
    const uint32_t* const side = rows[i / 4].quarter + i / 2 % 2 * 2;
    ptx::mma<Element>(products[i % 2], side[0], side[1], side[i % 2]);
  }
  return gather_diagonal({products[0][0], products[0][1]}, {products[1][2], products[1][3]}, ptx::opaque(lane_index()));
}

template <typename Element>
__device__ __forceinline__ void publish_norms(RecordCoefficients& coefficients, RecordSpace& space,
                                              const Params& params, float squared_norm, int warp) {
  const uint32_t lane = ptx::opaque(lane_index()), token = warp * kStrip + lane % kStrip;
  const RowScale<Element> row(squared_norm, params.call.normalize_qk);
  const float value = space.terms.beta[token] * row.factor;
  if (lane < 2 * kStrip) space.shrinks[warp][lane / kStrip][lane % kStrip] = row.shrink();
  if (lane < kStrip) {
    coefficients.value[token] = value;
    coefficients.prediction[token] = value * row.factor * power_of_two(-kReadoutLift);
  } else if (lane < 2 * kStrip) {
    coefficients.output[token] = params.scale * row.factor * power_of_two(-kReadoutLift);
  }
}

// All that a warp can do alone, which it may do while the previous chunk is still scanned.
template <typename Element>
__device__ __forceinline__ StripGates begin_record(KeysAndQueries& tiles, RecordCoefficients& coefficients,
                                                   GateTiles& g, const Params& params, RecordSpace& space, int warp) {
  const uint32_t lane = ptx::opaque(lane_index());
  StripGates gates(params.call.g.dtype, [&]<typename Four>(int t, Four) {
    return four_channels<Four, sizeof(Panel)>(g[0].bytes + warp * sizeof(Strip), t, lane);
  });
  // The two warps of a scheduler go in opposite orders, since one step is bound by tensor cores and one by
  // exponentials.
#pragma unroll 1
  for (int step = 0; step < 2; ++step) {
    if (step == warp / kGroupWarps)
      publish_norms<Element>(coefficients, space, params, strip_norms<Element>(tiles, warp), warp);
    else gates.activate(params.activation, space.terms.rate, reinterpret_cast<const Quad*>(space.terms.dt_bias)[lane]);
  }
  const int present = space.terms.tokens - warp * kStrip;
  if (present < kStrip) [[unlikely]]
    gates.replace([&](float g, int t, int) { return t < present ? g : 0.0f; });
  space.strip_sums[warp][lane] = gates.log_decay();
  return gates;
}

// By the time that a warp calls `coupled`, all have finished the readout tiles and the coefficients, and have no more
// use for the gates.
template <typename Element>
__device__ __forceinline__ void finish_record(const RecordParts& record, RecordSpace& space, const StripGates& gates,
                                              int warp, auto coupled) {
  meet_other_strips();

  const TileSums sums(space);
  if (sums.fit_halves()) [[likely]] {
    make_by_halves<Element>(record, space, gates, sums, warp, coupled);
  } else {
    make_by_pivots<Element>(record, space, gates, warp);
    coupled();
  }
  ptx::fence_async_proxy();
}

}  // namespace pla::prefill
