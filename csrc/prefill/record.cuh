// What KDA has in place of the prepare role: eight warps make the Record of a chunk, up to the inverse.
//
// With the symbols of kernel.cu, G now has a value for each key channel, and the decays move into the tiles:
//
//   readout = K' 2^G and Q' 2^G                                       [64, K] each
//   update  = K' 2^(G[last] - G), as a high and a low part            [64, K]
//   A, P    = as for GDN, with D inside the dot products              halves.cuh, or pivots.cuh for the strongest decays
//
// With one part of `update`, near-collinear keys under slow decay lose 2%: nothing corrects what is written off a key.
#pragma once

#include "prefill/halves.cuh"
#include "prefill/pivots.cuh"

namespace pla::prefill {

// The squared norms of a strip's keys and queries are the diagonal of their products with themselves.
template <typename Element>
struct StripNorms {
  float products[2][4] = {};

  __device__ __forceinline__ StripNorms(KeysAndQueries& tiles, int warp) {
    const uint32_t keys = ptx::shared_address(key_strip(tiles, warp));
#pragma unroll
    for (int tile = 0; tile < kHeadTiles; ++tile) {
      const Fragment rows = load_stacked(keys + tile / 4 * KeysAndQueries::kPanelStride, sizeof(Panel), tile % 4);
      ptx::mma<Element>(products[0], rows, rows.quarter[0], rows.quarter[2]);
      ptx::mma<Element>(products[1], rows, rows.quarter[1], rows.quarter[3]);
    }
  }

  // Eight lanes take the keys, and eight the queries.
  __device__ __forceinline__ void publish(RecordCoefficients& coefficients, RecordSpace& space, const Params& params,
                                          int warp) const {
    const uint32_t lane = ptx::opaque(lane_index()), token = warp * kStrip + lane % kStrip;
    const float squared = gather_diagonal({products[0][0], products[0][1]}, {products[1][2], products[1][3]}, lane);
    const RowScale<Element> row(squared, params.call.normalize_qk);
    const float value = space.terms.beta[token] * row.factor;
    if (lane < 2 * kStrip) space.shrinks[warp][lane / kStrip][lane % kStrip] = row.shrink();
    if (lane < kStrip) {
      coefficients.value[token] = value;
      coefficients.prediction[token] = value * row.factor;
    } else if (lane < 2 * kStrip) {
      coefficients.output[token] = params.scale * row.factor;
    }
  }
};

// By the time that a warp calls `coupled`, all have finished the readout tiles and the coefficients, and have no more
// use for the gates. Without kOutputs, all that comes from Q is rubbish.
template <typename Element, bool kOutputs>
__device__ __forceinline__ void make_record(const RecordParts& record, const Params& params, RecordSpace& space,
                                            int warp, auto coupled) {
  const StripNorms<Element> norms(record.readout, warp);
  const StripGates gates(params, space, warp);
  space.strip_sums[warp][lane_index()] = gates.sum();
  norms.publish(record.coefficients, space, params, warp);
  meet_other_strips();

  const TileSums sums(space);
  if (sums.fit_halves()) [[likely]] {
    make_by_halves<Element, kOutputs>(record, space, gates, sums, warp, coupled);
  } else {
    make_by_pivots<Element>(record, space, gates, warp);
    coupled();
  }
  ptx::fence_async_proxy();
}

}  // namespace pla::prefill
