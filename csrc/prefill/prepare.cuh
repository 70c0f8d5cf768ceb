// The prepare role, a warpgroup: all of a chunk that needs neither the state nor the values, up to the inverse.
// Warp w owns tokens 16 w to 16 w + 15.
#pragma once

#include "prefill/pipeline.cuh"
#include "prefill/rescale.cuh"

namespace pla::prefill {

__device__ __forceinline__ void publish_coefficients(Coefficients& coefficients, int warp, float key_factor,
                                                     float output_factor) {
  const uint32_t lane = ptx::opaque(lane_index());
  if (lane % 4 >= 2) return;
  const int token = warp * kTile + tile_row(2 * lane, lane);
  const float log_decay = coefficients.log_decay[token];
  const float from_start = ptx::exp2(log_decay);
  const float value = coefficients.value[token] * key_factor;
  coefficients.value[token] = value;
  coefficients.strength[token] = -value * key_factor;
  coefficients.prediction[token] = value * key_factor * from_start;
  coefficients.from_start[token] = from_start;
  coefficients.to_end[token] = ptx::exp2(coefficients.log_decay[kChunk - 1] - log_decay);
  coefficients.output[token] = output_factor;
}

// Writes P, and for the delta rule -A, from the products K K^T and K Q^T, or K Q^T alone.
// These are transposed: a row is the earlier token.
template <bool kDelta>
__device__ __forceinline__ void publish_scores(float (&products)[kDelta ? 64 : 32], Coefficients& coefficients,
                                               Triangles& triangles, int warp) {
  const uint32_t lane = ptx::opaque(lane_index());
  const float earlier[2] = {coefficients.log_decay[warp * kTile + tile_row(0, lane)],
                            coefficients.log_decay[warp * kTile + tile_row(2, lane)]};
  const uint32_t column = triangles.fragment_address<true>(lane) + Triangles::tile_offset(0, warp);
  // A loop cannot index registers, so the tiles move up to the last place in turn.
  float* const couplings = products + 8 * (kChunkTiles - 1);
  float* const scores = couplings + (kDelta ? 8 * kChunkTiles : 0);
#pragma unroll 1
  for (int tile = kChunkTiles - 1;; --tile) {
    const PerToken::Columns later = coefficients.log_decay.columns(tile, lane);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float decay = ptx::exp2(later[i] - earlier[i / 2 % 2]);
      scores[i] *= decay;
      if constexpr (kDelta) couplings[i] *= decay;
    }
    if constexpr (kDelta) {
      const PerToken::Columns strengths = coefficients.strength.columns(tile, lane);
#pragma unroll
      for (int i = 0; i < 8; ++i) couplings[i] *= strengths[i];
    }

    const uint32_t address = column + tile * Triangles::kTileBytes;
    if (tile == warp) {
      float* diagonal = triangles.diagonal_row(tile, tile_column(0, lane)) + tile_row(0, lane);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (tile_column(i, lane) < tile_row(i, lane)) scores[i] = 0.0f;
        // Only the part below the diagonal is read.
        const int offset = i / 4 * Triangles::kStripBytes / sizeof(float) + i % 2 * kTile + i / 2 % 2 * 8;
        if constexpr (kDelta) diagonal[offset] = couplings[i];
      }
      ptx::store_fragment<true>(address + Triangles::kScores, round_tile(scores));
      return;
    }
    ptx::store_fragment<true>(address + Triangles::kScores, round_tile(scores));
    if constexpr (kDelta) {
      const SplitFragment split = split_tile(couplings);
      ptx::store_fragment<true>(address + Triangles::kInverseHigh, split.high);
      ptx::store_fragment<true>(address + Triangles::kInverseLow, split.low);
    }
#pragma unroll
    for (int i = 7; i >= -8 * (kChunkTiles - 2); --i) {
      if constexpr (kDelta) couplings[i] = couplings[i - 8];
      scores[i] = scores[i - 8];
    }
  }
}

template <typename Config>
__device__ __forceinline__ void run_prepare(const Params& params, Shared<Config>& shared, uint32_t group, int warp) {
  using Element = typename Config::Element;
  constexpr bool kDelta = Config::kRule != kLightning;
  for (Turn<Config> turn = {group};; turn.count += Config::kPrepareGroups) {
    const uint32_t stage = turn.stage();
    shared.loaded[stage].wait(turn.phase());
    if (shared.chunk[stage].flags & Chunk::kEnd) {
      shared.prepared[stage].arrive_as_warp();
      return;
    }

    KeysAndQueries& tiles = shared.ring.readout(turn);
    float key_factor, query_factor = 0.0f;
#pragma unroll 1
    for (Panel* rows = &tiles.panel[0].k; rows <= &tiles.panel[0].q; ++rows) {
      key_factor = query_factor;
      query_factor = rescale_rows<Element>(*rows, warp, params.call.normalize_qk);
    }
    publish_coefficients(shared.ring.coefficients(turn), warp, key_factor, params.scale * query_factor);
    ptx::fence_async_proxy();
    ptx::sync_threads(kFirstPrepareBarrier + group, kGroupThreads);

    float products[kDelta ? 64 : 32];
    const auto keys = ptx::Descriptor::swizzled(ptx::shared_address(&tiles));
    const auto columns = keys + (kDelta ? 0 : sizeof(Panel));
    ptx::wgmma_fence();
    ptx::wgmma<false>(products, keys, columns);
#pragma unroll
    for (int tile = 1; tile < kHeadTiles; ++tile) {
      ptx::wgmma(products, keys + KeysAndQueries::tile_offset(tile), columns + KeysAndQueries::tile_offset(tile));
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(products);

    if (Config::kTriangleStages < Config::kStages && turn.count >= Config::kTriangleStages) {
      const Turn<Config> previous = {turn.count - Config::kTriangleStages};
      shared.scanned[previous.stage()].wait(previous.phase());
    }
    publish_scores<kDelta>(products, shared.ring.coefficients(turn), shared.ring.triangles(turn), warp);
    ptx::fence_async_proxy();
    shared.prepared[stage].arrive_as_warp();
  }
}

}  // namespace pla::prefill
