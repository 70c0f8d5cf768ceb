// The prepare role, a warpgroup: all of a chunk that needs neither the state nor the values, up to the inverse.
// Warp w owns tokens 16 w to 16 w + 15.
#pragma once

#include "prefill/pipeline.cuh"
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

__device__ __forceinline__ void publish_coefficients(Coefficients& coefficients, int warp,
                                                     float key_factor, float output_factor) {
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

// Writes P and -A from the products K K^T and K Q^T. These are transposed: a row is the earlier token.
__device__ __forceinline__ void publish_scores(float (&products)[64], Coefficients& coefficients,
                                               Triangles& triangles, int warp) {
  const uint32_t lane = ptx::opaque(lane_index());
  const float earlier[2] = {coefficients.log_decay[warp * kTile + tile_row(0, lane)],
                            coefficients.log_decay[warp * kTile + tile_row(2, lane)]};
  const uint32_t column = triangles.fragment_address<true>(lane) + Triangles::tile_offset(0, warp);
  // A loop cannot index registers, so the tiles move up to the last place in turn.
  float* const couplings = products + 8 * (kChunkTiles - 1);
  float* const scores = couplings + 8 * kChunkTiles;
#pragma unroll 1
  for (int tile = kChunkTiles - 1;; --tile) {
    const PerToken::Columns later = coefficients.log_decay.columns(tile, lane);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float decay = ptx::exp2(later[i] - earlier[i / 2 % 2]);
      scores[i] *= decay;
      couplings[i] *= decay;
    }
    const PerToken::Columns strengths = coefficients.strength.columns(tile, lane);
#pragma unroll
    for (int i = 0; i < 8; ++i) couplings[i] *= strengths[i];

    const uint32_t address = column + tile * Triangles::kTileBytes;
    if (tile == warp) {
      float* diagonal = triangles.diagonal_row(tile, tile_column(0, lane)) + tile_row(0, lane);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (tile_column(i, lane) < tile_row(i, lane)) scores[i] = 0.0f;
        // Only the part below the diagonal is read.
        diagonal[i / 4 * Triangles::kStripBytes / sizeof(float) + i % 2 * kTile + i / 2 % 2 * 8] = couplings[i];
      }
      ptx::store_fragment<true>(address + Triangles::kScores, round_tile(scores));
      return;
    }
    ptx::store_fragment<true>(address + Triangles::kScores, round_tile(scores));
    const SplitFragment split = split_tile(couplings);
    ptx::store_fragment<true>(address + Triangles::kInverseHigh, split.high);
    ptx::store_fragment<true>(address + Triangles::kInverseLow, split.low);
#pragma unroll
    for (int i = 7; i >= -8 * (kChunkTiles - 2); --i) {
      couplings[i] = couplings[i - 8];
      scores[i] = scores[i - 8];
    }
  }
}

template <typename Config>
__device__ __forceinline__ void run_prepare(const Params& params, Shared<Config>& shared, uint32_t group, int warp) {
  using Element = typename Config::Element;
  for (Turn turn = {group};; turn.count += Config::kPrepareGroups) {
    const uint32_t stage = turn.stage();
    shared.loaded[stage].wait(turn.phase());
    if (shared.chunk[stage].flags & Chunk::kEnd) {
      shared.prepared[stage].arrive_as_warp();
      return;
    }

    KeysAndQueries& tiles = shared.keys_and_queries[stage];
    float key_factor, query_factor = 0.0f;
#pragma unroll 1
    for (Panel* rows = &tiles.panel[0].k; rows <= &tiles.panel[0].q; ++rows) {
      key_factor = query_factor;
      query_factor = rescale_rows<Element>(*rows, warp, params.call.normalize_qk);
    }
    publish_coefficients(shared.coefficients[stage], warp, key_factor, params.scale * query_factor);
    ptx::fence_async_proxy();
    ptx::sync_threads(kFirstPrepareBarrier + group, kGroupThreads);

    float products[64];
    const auto keys = ptx::Descriptor::swizzled(ptx::shared_address(&tiles));
    ptx::wgmma_fence();
    ptx::wgmma<false>(products, keys, keys);
#pragma unroll
    for (int tile = 1; tile < kHeadTiles; ++tile) {
      ptx::wgmma(products, keys + KeysAndQueries::tile_offset(tile), keys + KeysAndQueries::tile_offset(tile));
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(products);

    if (Config::kTriangleStages < kStages && turn.count >= Config::kTriangleStages) {
      const Turn previous = {turn.count - Config::kTriangleStages};
      shared.scanned[previous.stage()].wait(previous.phase());
    }
    publish_scores(products, shared.coefficients[stage], shared.triangles(turn), warp);
    ptx::fence_async_proxy();
    shared.prepared[stage].arrive_as_warp();
  }
}

}  // namespace pla::prefill
