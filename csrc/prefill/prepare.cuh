// The prepare role, a warpgroup: all of a chunk that needs neither the state nor the values, up to the inverse.
//
// The products are of q and k as they came, and so are the norms. The fp16 copies are made last, while the invert role
// is at work. Warp w owns tokens 16 w to 16 w + 15 of the products.
#pragma once

#include "prefill/convert.cuh"
#include "prefill/pipeline.cuh"
#include "prefill/rescale.cuh"

namespace pla::prefill {

// A warp's 16 keys x the chunk's keys and then, if there is room for them, its queries.
template <typename Element, int kCount>
__device__ __forceinline__ void start_products(float (&products)[kCount], const KeysAndQueries& tiles) {
  const auto keys = ptx::Descriptor::swizzled(ptx::shared_address(&tiles));
  ptx::wgmma_fence();
  ptx::wgmma<Element, 2 * kCount, false>(products, keys, keys);
#pragma unroll
  for (int tile = 1; tile < kHeadTiles; ++tile) {
    const uint32_t offset = KeysAndQueries::tile_offset(tile);
    ptx::wgmma<Element, 2 * kCount>(products, keys + offset, keys + offset);
  }
  ptx::wgmma_commit();
}

// Of token 16 warp + lane % 16. A warp multiplies only its own rows, where wgmma would need all of Q Q^T.
template <typename Element, bool kCompact>
__device__ __forceinline__ float squared_query_norm(const KeysAndQueries& tiles, int warp, uint32_t lane) {
  const uint32_t first =
      ptx::shared_address(&tiles.panel[0].q) + Panel::offset(warp * kTile + lane % kTile, lane / kTile);
  float sums[4][4] = {};  // against each quarter
#pragma unroll(kCompact ? 1 : 4)
  for (uint32_t within = 0; within < kRowBytes; within += 32) {
    Fragment rows[kHeadPanels];
#pragma unroll
    for (int panel = 0; panel < kHeadPanels; ++panel)
      rows[panel] = ptx::load_fragment((first ^ within) + panel * KeysAndQueries::kPanelStride);
#pragma unroll
    for (int i = 0; i < 4 * kHeadPanels; ++i) {
      const uint32_t* const own = rows[i / 4].quarter;
      ptx::mma<Element>(sums[i % 4], own[i & 2], own[i % 4 | 1], own[i % 4]);
    }
  }
  return gather_diagonal({sums[0][0] + sums[2][0], sums[0][1] + sums[2][1]},
                         {sums[1][2] + sums[3][2], sums[1][3] + sums[3][3]}, lane);
}

// The same for the keys, from their products.
__device__ __forceinline__ float squared_key_norm(const float* products, int warp, uint32_t lane) {
  const auto own = [&](int i) {
    return ptx::select(warp & 2, ptx::select(warp & 1, products[24 + i], products[16 + i]),
                       ptx::select(warp & 1, products[8 + i], products[i]));
  };
  return gather_diagonal({own(0), own(1)}, {own(6), own(7)}, lane);
}

struct TokenGates {
  float log_decay, last_log_decay, beta;
};

// The lower half of the warp has the keys of its tokens, and the upper half their queries.
template <typename Element>
__device__ __forceinline__ Conversion publish_coefficients(Coefficients& coefficients, const Params& params, int token,
                                                           bool is_query, RowScale<Element> row, TokenGates gates) {
  const int whole_decay = __float2int_rn(gates.log_decay), lift = is_query ? whole_decay + kReadoutLift : 0;
  const float own_power = lift - row.exponent, later = __shfl_down_sync(kAllLanes, own_power, kTile);
  const Conversion conversion = {lift, row.exponent, row.is_tiny};
  coefficients.factors[is_query * kChunk + token] = conversion.factor();
  if (is_query) {
    const float rest_of_decay = ptx::exp2(gates.log_decay - whole_decay);
    coefficients.output[token] = params.scale * power_of_two(-kReadoutLift) * row.factor * rest_of_decay;
    coefficients.later[token] = own_power;
  } else {
    const float value = gates.beta * row.factor;
    coefficients.value[token] = value;
    coefficients.prediction[token] = value * row.factor * ptx::exp2(gates.log_decay);
    coefficients.to_end[token] = ptx::exp2(gates.last_log_decay - gates.log_decay);
    coefficients.strength[token] =
        -value * (row.factor * power_of_two(-row.exponent)) * ptx::exp2(gates.log_decay - later);
  }
  return conversion;
}

// Writes -A from K K^T, and P from K Q^T, from the last tile up to the one on the diagonal. `earlier` is G + e, for
// the lane's two keys.
template <bool kCouplings, bool kScores, bool kCompact>
__device__ __forceinline__ void publish_triangles(const float* key_products, const float* query_products,
                                                  const Coefficients& coefficients, const float (&earlier)[2],
                                                  Triangles& triangles, int warp, uint32_t lane) {
  const uint32_t column = triangles.fragment_address<true>(lane) + Triangles::tile_offset(0, warp);
  PerToken::Columns later = coefficients.later.columns(kChunkTiles - 1, lane);
  PerToken::Columns strengths = coefficients.strength.columns(kChunkTiles - 1, lane);
  float couplings[8], scores[8];
#pragma unroll(kCompact ? 1 : kChunkTiles)
  for (int tile = kChunkTiles - 1; tile >= 0; --tile) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      scores[i] = ptx::exp2(later[i] - earlier[i / 2 % 2]);
      couplings[i] = strengths[i] * scores[i];
    }
    // Registers cannot be indexed.
#pragma unroll
    for (int own = 0; own < kChunkTiles; ++own) {
      if (own != tile) continue;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        couplings[i] *= key_products[8 * own + i];
        if constexpr (kScores) scores[i] *= query_products[8 * own + i];
      }
    }
    if (tile == 0 || tile == warp) break;

    later = coefficients.later.columns(tile - 1, lane);
    strengths = coefficients.strength.columns(tile - 1, lane);
    const uint32_t address = column + tile * Triangles::kTileBytes;
    if constexpr (kScores) ptx::store_fragment<true>(address + Triangles::kScores, round_tile(scores));
    if constexpr (kCouplings) {
      const SplitFragment split = split_tile(couplings);
      ptx::store_fragment<true>(address + Triangles::kInverseHigh, split.high);
      ptx::store_fragment<true>(address + Triangles::kInverseLow, split.low);
    }
  }

  float* diagonal = triangles.diagonal_row(warp, tile_column(0, lane)) + tile_row(0, lane);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (i / 2 == 1 || (i / 2 != 2 && tile_column(i % 2, lane) < tile_row(0, lane))) scores[i] = 0.0f;
    // Nothing above the diagonal is read.
    const int offset = i / 4 * Triangles::kStripBytes / sizeof(float) + i % 2 * kTile + i / 2 % 2 * 8;
    if (kCouplings && i / 2 != 1) diagonal[offset] = couplings[i];
  }
  if constexpr (kScores)
    ptx::store_fragment<true>(column + warp * Triangles::kTileBytes + Triangles::kScores, round_tile(scores));
}

template <bool kOutput, typename Config>
__device__ __forceinline__ void prepare(const Params& params, Shared<Config>& shared, Turn<Config> turn, uint32_t group,
                                        int warp) {
  using Element = typename Config::Element;
  constexpr bool kDelta = Config::kRule != kLightning;
  KeysAndQueries& tiles = shared.ring.readout(turn);
  Coefficients& coefficients = shared.ring.coefficients(turn);
  const uint32_t lane = lane_index(), token = warp * kTile + lane % kTile;

  // A pair is bound by its instruction cache, and has the registers to find this norm behind the products.
  constexpr bool kCompact = Config::kPaired;
  float query_norm = kOutput && !Config::kPaired ? squared_query_norm<Element, kCompact>(tiles, warp, lane) : 0.5f;
  float products[kOutput ? kChunk : kChunk / 2];
  start_products<Element>(products, tiles);
  const TokenGates gates = {coefficients.log_decay[token], coefficients.log_decay[kChunk - 1],
                            coefficients.value[token]};
  if (Config::kTriangleBuffers < Config::kBuffers && turn.count >= Config::kTriangleBuffers) {
    const Turn<Config> previous = {turn.count - Config::kTriangleBuffers};
    shared.scanned[previous.stage()].wait(previous.phase());
  }
  if constexpr (Config::kPaired) query_norm = squared_query_norm<Element, kCompact>(tiles, warp, lane);
  ptx::wgmma_wait<0>();
  ptx::pin(products);

  const float key_norm = squared_key_norm(products, warp, lane);
  const bool is_query = lane >= kTile;
  const RowScale<Element> row(is_query ? query_norm : key_norm, params.call.normalize_qk);
  const Conversion conversion = publish_coefficients(coefficients, params, token, is_query, row, gates);
  const auto earlier_of = [&](int i) {
    return __shfl_sync(kAllLanes, gates.log_decay + row.exponent, tile_row(i, lane));
  };
  const float earlier[2] = {earlier_of(0), earlier_of(2)};
  const int barrier = kFirstPrepareBarrier + group;
  bool through_fp32 = true;
  if constexpr (std::is_same_v<Element, half>) ptx::sync_threads(barrier, kGroupThreads);
  else through_fp32 = ptx::sync_threads_or(barrier, kGroupThreads, conversion.needs_fp32() && (kOutput || !is_query));
  publish_triangles<kDelta, kOutput, kCompact>(products, products + kChunk / 2, coefficients, earlier,
                                               shared.ring.triangles(turn), warp, lane);
  if constexpr (kDelta) shared.coupled[turn.stage()].arrive_as_warp();

  convert_rows<Element>(tiles, coefficients, warp, kOutput, through_fp32);
  ptx::fence_async_proxy();
  shared.prepared[turn.stage()].arrive_as_warp();
}

template <typename Config>
  requires(Config::kRule != kKda)
__device__ __forceinline__ void run_prepare(const Params& params, Shared<Config>& shared, uint32_t group) {
  const int warp = warp_index() % kGroupWarps;
  for (Turn<Config> turn = {Turn<Config>::first_own().count + group * Config::kPreparingBlocks};;
       turn.count += Config::kPrepareGroups * Config::kPreparingBlocks) {
    shared.loaded[turn.stage()].wait(turn.phase());
    const int flags = uniform(shared.chunk[turn.stage()].flags);
    if (flags & Chunk::kEnd) {
      shared.coupled[turn.stage()].arrive_as_warp();
      return;
    }
    if (!Config::kPlanned || !(flags & Chunk::kSilent)) prepare<true>(params, shared, turn, group, warp);
    // Not `else`, which ptxas would lay out first.
    if (Config::kPlanned && uniform(ptx::opaque(flags)) & Chunk::kSilent)
      prepare<false>(params, shared, turn, group, warp);
  }
}

}  // namespace pla::prefill
