// One chunk of the scan.
//
// Everything is transposed, with value channels as rows and tokens as columns. Each left operand is then the
// previous product's accumulator, so the chain stays in registers and never waits for another warpgroup's scan.
#pragma once

#include "prefill/pipeline.cuh"
#include "prefill/state.cuh"

namespace pla::prefill {

using TokenTiles = float[8 * kChunkTiles];  // a warp's 16 channels x 64 tokens

// Starts result = state rows^T, for the K or Q rows at this address. If it may be unwanted, its first step is taken all
// the same: registers that are set only under a branch would count as live all along.
template <bool kOptional = false>
__device__ __forceinline__ void start_readout(TokenTiles& result, const Fragment (&state)[kHeadTiles],
                                              const Panel& rows, bool wanted = true) {
  const auto descriptor = ptx::Descriptor::swizzled(ptx::shared_address(&rows));
  ptx::wgmma_fence();
  ptx::wgmma<kChunk, false>(result, state[0], descriptor);
  if constexpr (kOptional) {
    ptx::wgmma_commit();
    if (!wanted) return;
    ptx::wgmma_fence();
  }
#pragma unroll
  for (int tile = 1; tile < kHeadTiles; ++tile)
    ptx::wgmma<kChunk>(result, state[tile], descriptor + KeysAndQueries::tile_offset(tile));
  ptx::wgmma_commit();
}

// Starts result (+)= left matrix^T, in two halves so as to skip the zero quarter.
template <bool kAccumulate, Triangles::Matrix kMatrix>
__device__ __forceinline__ void start_triangular(TokenTiles& result, const Fragment (&left)[kChunkTiles],
                                                 const Triangles& triangles) {
  constexpr int kHalf = kChunk / 2;
  const auto base = ptx::Descriptor::quartered(ptx::shared_address(&triangles), Triangles::kStripBytes) + kMatrix;
  ptx::wgmma_fence();
#pragma unroll
  for (int column = 0; column < kChunkTiles; ++column) {
#pragma unroll
    for (int row = column / 2 * 2; row < kChunkTiles; row += 2) {
      const auto tiles = base + Triangles::tile_offset(row, column);
      if (column == 0) ptx::wgmma<kHalf, kAccumulate>(result + 8 * row, left[column], tiles);
      else ptx::wgmma<kHalf>(result + 8 * row, left[column], tiles);
    }
  }
  ptx::wgmma_commit();
}

// Starts state += writes (the sum of the keys' parts).
template <typename... Panels>
__device__ __forceinline__ void start_update(State& state, const Fragment (&writes)[kChunkTiles],
                                             const Panels&... keys) {
  const auto multiply = [&](const Panel& part) {
    const auto descriptor = ptx::Descriptor::swizzled(ptx::shared_address(&part), KeysAndQueries::kPanelStride);
#pragma unroll
    for (int tile = 0; tile < kChunkTiles; ++tile) {
      ptx::wgmma<kHeadDim, true, true>(state.values, writes[tile], descriptor + tile * kTile * kRowBytes);
    }
  };
  ptx::wgmma_fence();
  (multiply(keys), ...);
  ptx::wgmma_commit();
}

// A lane's coefficients for its 16 tokens. They are read ahead of the wait that their use follows.
struct LaneColumns {
  alignas(16) float values[4 * kChunkTiles];

  __device__ __forceinline__ explicit LaneColumns(const PerToken& coefficients) {
#pragma unroll
    for (int tile = 0; tile < kChunkTiles; ++tile)
      reinterpret_cast<PerToken::Columns*>(values)[tile] = coefficients.columns(tile);
  }

  __device__ __forceinline__ void scale(TokenTiles& tiles) const {
#pragma unroll
    for (int i = 0; i < 8 * kChunkTiles; ++i) tiles[i] *= values[i / 4 * 2 + i % 2];
  }
};

// Turns the predictions S K^T, if the rule has any, into the residuals R.
template <typename Element, bool kDelta>
__device__ __forceinline__ void subtract_from_values(TokenTiles& residuals, const Fragment (&values)[kChunkTiles],
                                                     float scale, const auto& coefficients) {
#pragma unroll
  for (int tile = 0; tile < kChunkTiles; ++tile) {
    const PerToken::Columns value = coefficients.value.columns(tile),
                            prediction = coefficients.prediction.columns(tile);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float2 pair = unpack<Element>(values[tile].quarter[i / 2]);
      float& residual = residuals[8 * tile + i];
      if constexpr (kDelta) residual = (value[i] * scale) * (i % 2 ? pair.y : pair.x) - prediction[i] * residual;
      else residual = (value[i] * scale) * (i % 2 ? pair.y : pair.x);
    }
  }
}

__device__ __forceinline__ void scale_state(State& state, const PerToken (&decays)[kHeadPanels], float common) {
#pragma unroll
  for (int tile = 0; tile < kHeadTiles; ++tile) {
    const PerToken::Columns columns = decays[tile / 4].columns(tile % 4);
#pragma unroll
    for (int i = 0; i < 8; ++i) state.values[8 * tile + i] *= columns[i] * common;
  }
  ptx::pin(state.values);
}

// The largest magnitude of the state once it has decayed, with the floor of largest_magnitude().
__device__ __forceinline__ float largest_after(const Fragment (&state)[kHeadTiles],
                                               const PerToken (&decays)[kHeadPanels]) {
  float largest[2] = {};
#pragma unroll
  for (int tile = 0; tile < kHeadTiles; ++tile) {
    const PerToken::Columns columns = decays[tile / 4].columns(tile % 4);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const auto magnitudes = [&](int strip) {
        return __habs2(bit_cast<half2>(state[tile].quarter[2 * side + strip]));
      };
      const float2 pair = __half22float2(__hmax2(__hmax2(magnitudes(0), magnitudes(1)), __float2half2_rn(kLeastHalf)));
      largest[0] = fmaxf(largest[0], columns[4 * side] * pair.x);
      largest[1] = fmaxf(largest[1], columns[4 * side + 1] * pair.y);
    }
  }
  return fmaxf(largest[0], largest[1]);
}

template <int kTiles>
__device__ __forceinline__ void round_tiles(Fragment (&fragments)[kTiles], const float (&tiles)[8 * kTiles]) {
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) fragments[tile] = round_tile(tiles + 8 * tile);
  ptx::pin(fragments);
}

// Moves the state's scale if the residuals or the decayed state have left its range.
// Returns the factor that all other scaled data still need.
__device__ __forceinline__ float keep_in_range(State& state, TokenTiles& residuals, float largest_state) {
  const float largest = warp_max(fmaxf(largest_magnitude(residuals), largest_state));
  float rescale = 1.0f;
  if (!State::in_range(largest)) [[unlikely]] {
    rescale = state.follow(largest);
    scale_all(residuals, rescale);
  }
  return rescale;
}

// Advances the state over one chunk. Its output, if it has any, is left where the values were.
template <typename Config>
__device__ __forceinline__ void advance(State& state, Shared<Config>& shared, Turn<Config> turn, int group, int warp,
                                        bool has_values, bool has_output) {
  using Element = typename Config::Element;
  constexpr bool kDelta = Config::kRule != kLightning, kPerChannel = Config::kRule == kKda;
  // With registers for both readouts at once, the second runs behind the arithmetic on the first.
  constexpr bool kEarlyQueries = Config::kScanGroups == 1 || !kDelta;
  const uint32_t stage = turn.stage();
  const auto &readout = shared.ring.readout(turn).panel[0], &update = shared.ring.update(turn).panel[0];
  Triangles& triangles = shared.ring.triangles(turn);
  const auto& coefficients = shared.ring.coefficients(turn);
  const auto values_address = [&] {
    const uint32_t lane = ptx::opaque(lane_index());
    return ptx::shared_address(&shared.ring.values(turn)[group]) +
           Panel::offset(lane % 8 + lane / 16 * 8, 2 * warp + lane / 8 % 2);
  };

  Fragment rounded_state[kHeadTiles];
  TokenTiles residuals, outputs;
  round_tiles(rounded_state, state.values);
  if constexpr (!Config::kMakesRecords) shared.prepared[stage].wait(turn.phase());
  if constexpr (kDelta) start_readout(residuals, rounded_state, readout.k);
  if constexpr (kEarlyQueries) start_readout(outputs, rounded_state, readout.q);

  float decay = 1.0f, largest_state;
  if constexpr (kPerChannel) {
    largest_state = largest_after(rounded_state, coefficients.channel_decay);
  } else {
    decay = ptx::exp2(coefficients.log_decay[kChunk - 1]);
    largest_state = decay * largest_magnitude(rounded_state);
  }
  largest_state = ptx::opaque(largest_state);
  shared.values_loaded[turn.value_stage()].wait(turn.value_phase());
  const uint32_t first_values = values_address();
  Fragment values[kChunkTiles];
#pragma unroll
  for (int tile = 0; tile < kChunkTiles; ++tile) {
    values[tile] = {};
    if (has_values) values[tile] = ptx::load_fragment<true>(first_values + tile * kTile * kRowBytes);
  }
  if constexpr (kDelta) {
    ptx::wgmma_wait<kEarlyQueries>();
    ptx::pin(residuals);
  }
  subtract_from_values<Element, kDelta>(residuals, values, power_of_two(state.exponent), coefficients);
  if constexpr (!kDelta) {
    ptx::wgmma_wait<0>();
    ptx::pin(outputs);
  }
  const float rescale = keep_in_range(state, residuals, largest_state);

  TokenTiles solved;
  TokenTiles& writes = kDelta ? solved : residuals;
  const auto decay_state = [&] {
    if constexpr (kPerChannel) scale_state(state, coefficients.channel_decay, rescale);
    else scale_all(state.values, decay * rescale);
  };
  if constexpr (kDelta) {
    Fragment rounded_residuals[kChunkTiles];
    round_tiles(rounded_residuals, residuals);
    // The state decays behind whatever is waited for: the second readout, or else the solution.
    if constexpr (!kEarlyQueries) {
      start_readout<true>(outputs, rounded_state, readout.q, has_output);
      ptx::run_here(decay_state);
    }
    shared.inverted[stage].wait(turn.phase());
    const bool has_low_part = !uniform(triangles.has_one_part());
    ptx::wgmma_wait<0>();
    ptx::pin(outputs);
    start_triangular<false, Triangles::kInverseHigh>(writes, rounded_residuals, triangles);
    if (has_low_part) start_triangular<true, Triangles::kInverseLow>(writes, rounded_residuals, triangles);
    if constexpr (kEarlyQueries) ptx::run_here(decay_state);
  } else {
    decay_state();
  }

  // The writes as they are, for the output, and decayed to the chunk's end, for the state.
  Fragment rounded_writes[kChunkTiles], decayed_writes[kChunkTiles];
  scale_all(outputs, rescale);
  if constexpr (kPerChannel) {
    ptx::wgmma_wait<0>();
    ptx::pin(writes);
    round_tiles(rounded_writes, writes);
    if (has_output) start_triangular<true, Triangles::kScores>(outputs, rounded_writes, triangles);
    start_update(state, rounded_writes, update.k, update.q);
  } else {
    ptx::wgmma_wait<0>();
    ptx::pin(writes);
#pragma unroll
    for (int tile = 0; tile < kChunkTiles; ++tile) {
      const PerToken::Columns decays = coefficients.to_end.columns(tile);
      rounded_writes[tile] = round_tile(writes + 8 * tile);
#pragma unroll
      for (int i = 0; i < 8; ++i) writes[8 * tile + i] *= decays[i];
      decayed_writes[tile] = round_tile(writes + 8 * tile);
    }
    ptx::pin(rounded_writes);
    ptx::pin(decayed_writes);
    if (has_output) start_triangular<true, Triangles::kScores>(outputs, rounded_writes, triangles);
    start_update(state, decayed_writes, update.k);
  }

  LaneColumns factors(coefficients.output);
  scale_all(factors.values, power_of_two(-state.exponent));
  const uint32_t first_outputs = values_address();
  ptx::wgmma_wait<1>();
  ptx::pin(outputs);
  if (has_output) {
    factors.scale(outputs);
#pragma unroll
    for (int tile = 0; tile < kChunkTiles; ++tile)
      ptx::store_fragment<true>(first_outputs + tile * kTile * kRowBytes, round_tile<Element>(outputs + 8 * tile));
  }
  ptx::wgmma_wait<0>();
  ptx::pin(state.values);
}

}  // namespace pla::prefill
