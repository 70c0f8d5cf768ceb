// The prepare role, a warpgroup: all of a chunk that needs neither the state nor the values, up to the inverse.
//
// The products are of q and k as they came. Their diagonals give the norms, and the fp16 copies are made last, while
// the invert role is at work. Warp w owns tokens 16 w to 16 w + 15 of the products.
#pragma once

#include "prefill/convert.cuh"
#include "prefill/pipeline.cuh"
#include "prefill/rescale.cuh"

namespace pla::prefill {

// A warp's 16 earlier tokens x 64 later ones, or 128 with the queries after the keys.
template <typename Element, int kFloats>
__device__ __forceinline__ void multiply(float (&products)[kFloats], ptx::Descriptor rows, ptx::Descriptor columns) {
  constexpr int kN = 2 * kFloats;
  ptx::wgmma_fence();
  ptx::wgmma<Element, kN, false>(products, rows, columns);
#pragma unroll
  for (int tile = 1; tile < kHeadTiles; ++tile) {
    const uint32_t offset = KeysAndQueries::tile_offset(tile);
    ptx::wgmma<Element, kN>(products, rows + offset, columns + offset);
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  ptx::pin(products);
}

// Of token 16 warp + lane % 16.
__device__ __forceinline__ float squared_norm(const float* products, int warp, uint32_t lane) {
  const auto own = [&](int i) {
    return ptx::select(warp & 2, ptx::select(warp & 1, products[24 + i], products[16 + i]),
                       ptx::select(warp & 1, products[8 + i], products[i]));
  };
  return gather_diagonal({own(0), own(1)}, {own(6), own(7)}, lane);
}

template <typename Element>
__device__ __forceinline__ void publish_coefficients(Coefficients& coefficients, const Params& params, int token,
                                                     float key_norm, float query_norm) {
  const RowScale<Element> key(key_norm, params.call.normalize_qk), query(query_norm, params.call.normalize_qk);
  const float log_decay = coefficients.log_decay[token], from_start = ptx::exp2(log_decay);
  const float to_end = ptx::exp2(coefficients.log_decay[kChunk - 1] - log_decay);
  const float value = coefficients.value[token] * key.factor;
  coefficients.value[token] = value;
  coefficients.prediction[token] = value * key.factor * from_start;
  coefficients.to_end[token] = to_end;
  coefficients.output[token] = params.scale * query.factor * power_of_two(-kReadoutLift);
  coefficients.later[token] = log_decay + (kReadoutLift - query.exponent);
  coefficients.earlier[token] = log_decay + key.exponent;
  coefficients.strength[token] =
      -value * (key.factor * power_of_two(-key.exponent)) * power_of_two(query.exponent - kReadoutLift);
  coefficients.shrink[token] = power_of_two(-key.exponent);
  coefficients.shrink[kChunk + token] = from_start * power_of_two(kReadoutLift - query.exponent);
}

// Writes -A from K K^T, and P from K Q^T. The loop is rolled up, for the instruction cache.
template <bool kCouplings>
__device__ __forceinline__ void publish_triangles(float* key_products, float* query_products,
                                                  const Coefficients& coefficients, Triangles& triangles, int warp) {
  const uint32_t lane = ptx::opaque(lane_index());
  const float earlier[2] = {coefficients.earlier[warp * kTile + tile_row(0, lane)],
                            coefficients.earlier[warp * kTile + tile_row(2, lane)]};
  const uint32_t column = triangles.fragment_address<true>(lane) + Triangles::tile_offset(0, warp);
  // A loop cannot index registers, so each tile moves to the last place in turn.
  float *const couplings = key_products + 8 * (kChunkTiles - 1), *const scores = query_products + 8 * (kChunkTiles - 1);
  const auto take = [&](int from) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if constexpr (kCouplings) couplings[i] = ptx::opaque(key_products[8 * from + i]);
      scores[i] = ptx::opaque(query_products[8 * from + i]);
    }
  };
  PerToken::Columns later = coefficients.later.columns(kChunkTiles - 1, lane);
  PerToken::Columns strengths = coefficients.strength.columns(kChunkTiles - 1, lane);
#pragma unroll 1
  for (int tile = kChunkTiles - 1;; --tile) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float decay = ptx::exp2(later[i] - earlier[i / 2 % 2]);
      if constexpr (kCouplings) couplings[i] *= strengths[i] * decay;
      scores[i] *= decay;
    }

    const uint32_t address = column + tile * Triangles::kTileBytes;
    if (tile == warp) {
      float* diagonal = triangles.diagonal_row(tile, tile_column(0, lane)) + tile_row(0, lane);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (tile_column(i, lane) < tile_row(i, lane)) scores[i] = 0.0f;
        // Nothing above the diagonal is read.
        const int offset = i / 4 * Triangles::kStripBytes / sizeof(float) + i % 2 * kTile + i / 2 % 2 * 8;
        if (kCouplings && i / 2 != 1) diagonal[offset] = couplings[i];
      }
      ptx::store_fragment<true>(address + Triangles::kScores, round_tile(scores));
      return;
    }
    later = coefficients.later.columns(tile - 1, lane);
    strengths = coefficients.strength.columns(tile - 1, lane);
    ptx::store_fragment<true>(address + Triangles::kScores, round_tile(scores));
    if constexpr (kCouplings) {
      const SplitFragment split = split_tile(couplings);
      ptx::store_fragment<true>(address + Triangles::kInverseHigh, split.high);
      ptx::store_fragment<true>(address + Triangles::kInverseLow, split.low);
    }
    if (tile == 3) take(2);
    else if (tile == 2) take(1);
    else take(0);
  }
}

template <typename Config>
__device__ __forceinline__ void prepare(const Params& params, Shared<Config>& shared, Turn<Config> turn, uint32_t group,
                                        int warp, bool has_output) {
  using Element = typename Config::Element;
  constexpr bool kDelta = Config::kRule != kLightning;
  KeysAndQueries& tiles = shared.ring.readout(turn);
  Coefficients& coefficients = shared.ring.coefficients(turn);
  const auto keys = ptx::Descriptor::swizzled(ptx::shared_address(&tiles)), queries = keys + sizeof(Panel);
  const uint32_t lane = ptx::opaque(lane_index()), token = warp * kTile + lane % kTile;

  float query_norm = 0.5f;
  if (has_output) {
    float products[kChunk / 2];
    multiply<Element>(products, queries, queries);
    query_norm = squared_norm(products, warp, lane);
    // Without a store here, ptxas reads the diagonal late, and needs registers for both products.
    coefficients.output[token] = query_norm;
    __syncwarp();
  }
  float products[kChunk];
  multiply<Element>(products, keys, keys);  // in a silent chunk too, with whatever lies in the place of Q
  const float key_norm = squared_norm(products, warp, lane);
  if (lane < kTile) publish_coefficients<Element>(coefficients, params, token, key_norm, query_norm);

  if (Config::kTriangleStages < Config::kStages && turn.count >= Config::kTriangleStages) {
    const Turn<Config> previous = {turn.count - Config::kTriangleStages};
    shared.scanned[previous.stage()].wait(previous.phase());
  }
  ptx::sync_threads(kFirstPrepareBarrier + group, kGroupThreads);
  publish_triangles<kDelta>(products, products + kChunk / 2, coefficients, shared.ring.triangles(turn), warp);
  if constexpr (kDelta) shared.coupled[turn.stage()].arrive_as_warp();

  convert_rows<Element>(tiles, coefficients, warp, has_output);
  ptx::fence_async_proxy();
  shared.prepared[turn.stage()].arrive_as_warp();
}

template <typename Config>
  requires(Config::kRule != kKda)
__device__ __forceinline__ void run_prepare(const Params& params, Shared<Config>& shared, uint32_t group) {
  for (Turn<Config> turn = {Turn<Config>::first_own().count + group * Config::kClusterBlocks};;
       turn.count += Config::kPrepareGroups * Config::kClusterBlocks) {
    shared.loaded[turn.stage()].wait(turn.phase());
    const int flags = uniform(shared.chunk[turn.stage()].flags);
    if (flags & Chunk::kEnd) {
      shared.coupled[turn.stage()].arrive_as_warp();
      return;
    }
    const int warp = uniform(ptx::opaque(threadIdx.x)) / 32 % kGroupWarps;
    prepare(params, shared, turn, group, warp, !Config::kPlanned || !(flags & Chunk::kSilent));
  }
}

}  // namespace pla::prefill
