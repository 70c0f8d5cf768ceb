// The scan role, a warpgroup for each 64 value channels: the serial chain from one chunk's state to the next.
//
// Everything is transposed, with value channels as rows and tokens as columns. Each left operand is then the
// previous product's accumulator, so the chain stays in registers and never waits for another warpgroup's scan.
#pragma once

#include "prefill/schedule.cuh"
#include "prefill/state.cuh"

namespace pla::prefill {

using TokenTiles = float[8 * kChunkTiles];  // a warp's 16 channels x 64 tokens

// Starts result = state rows^T, for the K or Q rows at this address.
__device__ __forceinline__ void start_readout(TokenTiles& result, const Fragment (&state)[kHeadTiles], const Panel& rows) {
  const auto descriptor = ptx::Descriptor::swizzled(ptx::shared_address(&rows));
  ptx::wgmma_fence();
  ptx::wgmma<kChunk, false>(result, state[0], descriptor);
#pragma unroll
  for (int tile = 1; tile < kHeadTiles; ++tile) {
    ptx::wgmma<kChunk>(result, state[tile], descriptor + KeysAndQueries::tile_offset(tile));
  }
  ptx::wgmma_commit();
}

// Starts result (+)= left (the sum of the matrices)^T, in two halves so as to skip the zero quarter.
template <bool kAccumulate, Triangles::Matrix kFirst, Triangles::Matrix... kOthers>
__device__ __forceinline__ void start_triangular(TokenTiles& result, const Fragment (&left)[kChunkTiles],
                                                 const Triangles& triangles) {
  constexpr int kHalf = kChunk / 2;
  const auto base = ptx::Descriptor::quartered(ptx::shared_address(&triangles), Triangles::kStripBytes);
  ptx::wgmma_fence();
#pragma unroll
  for (int column = 0; column < kChunkTiles; ++column) {
#pragma unroll
    for (int row = column / 2 * 2; row < kChunkTiles; row += 2) {
      const auto tiles = base + Triangles::tile_offset(row, column);
      if (column == 0) ptx::wgmma<kHalf, kAccumulate>(result + 8 * row, left[column], tiles + kFirst);
      else ptx::wgmma<kHalf>(result + 8 * row, left[column], tiles + kFirst);
      (ptx::wgmma<kHalf>(result + 8 * row, left[column], tiles + kOthers), ...);
    }
  }
  ptx::wgmma_commit();
}

// Starts state += writes K.
__device__ __forceinline__ void start_update(State& state, const Fragment (&writes)[kChunkTiles], const Panel& keys) {
  const auto descriptor = ptx::Descriptor::swizzled(ptx::shared_address(&keys), KeysAndQueries::kPanelStride);
  ptx::wgmma_fence();
#pragma unroll
  for (int tile = 0; tile < kChunkTiles; ++tile) {
    ptx::wgmma<kHeadDim, true, true>(state.values, writes[tile], descriptor + tile * kTile * kRowBytes);
  }
  ptx::wgmma_commit();
}

// Turns the predictions S K^T into the residuals R.
template <typename Element>
__device__ __forceinline__ void subtract_from_values(TokenTiles& residuals, uint32_t values_address, float scale,
                                                      const Coefficients& coefficients) {
#pragma unroll
  for (int tile = 0; tile < kChunkTiles; ++tile) {
    const Fragment values = ptx::load_fragment<true>(values_address + tile * kTile * kRowBytes);
    const PerToken::Columns value = coefficients.value.columns(tile), prediction = coefficients.prediction.columns(tile);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float2 pair = unpack<Element>(values.quarter[i / 2]);
      float& residual = residuals[8 * tile + i];
      residual = (value[i] * scale) * (i % 2 ? pair.y : pair.x) - prediction[i] * residual;
    }
  }
}

__device__ __forceinline__ void scale_columns(TokenTiles& tiles, const PerToken& factors, float common = 1.0f) {
#pragma unroll
  for (int tile = 0; tile < kChunkTiles; ++tile) {
    const PerToken::Columns columns = factors.columns(tile);
#pragma unroll
    for (int i = 0; i < 8; ++i) tiles[8 * tile + i] *= columns[i] * common;
  }
}

__device__ __forceinline__ void scale_state(State& state, float factor) {
#pragma unroll
  for (float& value : state.values) value *= factor;
  ptx::pin(state.values);
}

template <int kTiles>
__device__ __forceinline__ void round_tiles(Fragment (&fragments)[kTiles], const float (&tiles)[8 * kTiles]) {
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) fragments[tile] = round_tile(tiles + 8 * tile);
  ptx::pin(fragments);
}

// Advances the state over one chunk, and leaves the output where the values were.
template <typename Config>
__device__ __forceinline__ void scan_chunk(State& state, Shared<Config>& shared, Turn turn, int group, int warp) {
  using Element = typename Config::Element;
  const uint32_t stage = turn.stage();
  const auto& tiles = shared.keys_and_queries[stage].panel[0];
  const Triangles& triangles = shared.triangles(turn);
  Coefficients& coefficients = shared.coefficients[stage];
  const int lane = lane_index();
  const uint32_t values_address = ptx::shared_address(&shared.values[turn.value_stage()][group]) +
                                  Panel::offset(lane % 8 + lane / 16 * 8, 2 * warp + lane / 8 % 2);

  // With registers for both readouts at once, the second runs behind the arithmetic on the first.
  constexpr bool kEarlyQueries = Config::kScanGroups == 1;
  Fragment rounded_state[kHeadTiles];
  TokenTiles residuals, outputs;
  round_tiles(rounded_state, state.values);
  shared.prepared[stage].wait(turn.phase());
  start_readout(residuals, rounded_state, tiles.k);
  if constexpr (kEarlyQueries) start_readout(outputs, rounded_state, tiles.q);

  const float decay = coefficients.from_start[kChunk - 1];
  const float largest_state = decay * largest_magnitude(rounded_state);
  shared.values_loaded[turn.value_stage()].wait(turn.value_phase());
  ptx::wgmma_wait<kEarlyQueries>();
  ptx::pin(residuals);
  subtract_from_values<Element>(residuals, values_address, power_of_two(state.exponent), coefficients);
  const float largest = warp_max(fmaxf(largest_magnitude(residuals), largest_state));
  float rescale = 1.0f;
  if (!State::in_range(largest)) [[unlikely]] {
    rescale = state.follow(largest);
#pragma unroll
    for (float& residual : residuals) residual *= rescale;
  }
  Fragment rounded_residuals[kChunkTiles];
  round_tiles(rounded_residuals, residuals);

  if constexpr (!kEarlyQueries) {
    start_readout(outputs, rounded_state, tiles.q);
    scale_state(state, decay * rescale);
  }
  shared.inverted[stage].wait(turn.phase());
  ptx::wgmma_wait<0>();
  ptx::pin(outputs);
  TokenTiles writes;
  start_triangular<false, Triangles::kInverseHigh, Triangles::kInverseLow>(writes, rounded_residuals, triangles);

  if constexpr (kEarlyQueries) scale_state(state, decay * rescale);
  scale_columns(outputs, coefficients.from_start, rescale);
  ptx::pin(outputs);
  ptx::wgmma_wait<0>();
  ptx::pin(writes);

  Fragment rounded_writes[kChunkTiles], decayed_writes[kChunkTiles];
#pragma unroll
  for (int tile = 0; tile < kChunkTiles; ++tile) {
    const PerToken::Columns to_end = coefficients.to_end.columns(tile);
    rounded_writes[tile] = round_tile(writes + 8 * tile);
#pragma unroll
    for (int i = 0; i < 8; ++i) writes[8 * tile + i] *= to_end[i];
    decayed_writes[tile] = round_tile(writes + 8 * tile);
  }
  ptx::pin(rounded_writes);
  ptx::pin(decayed_writes);
  start_triangular<true, Triangles::kScores>(outputs, rounded_writes, triangles);
  start_update(state, decayed_writes, tiles.k);

  ptx::wgmma_wait<1>();
  ptx::pin(outputs);
  scale_columns(outputs, coefficients.output, power_of_two(-state.exponent));
#pragma unroll
  for (int tile = 0; tile < kChunkTiles; ++tile) {
    ptx::store_fragment<true>(values_address + tile * kTile * kRowBytes, round_tile<Element>(outputs + 8 * tile));
  }
  ptx::fence_async_proxy();
  ptx::wgmma_wait<0>();
  ptx::pin(state.values);
}

// The lanes search 32 entries at a time.
__device__ __forceinline__ void store_checkpoints(const State& state, const PrefillArguments& call, const Chunk& chunk,
                                                  int first_channel) {
  if (chunk.length < kChunk || chunk.flags & Chunk::kPadding) return;
  const View<2>& positions = call.checkpoint_positions;
  for (int first = 0; first < call.checkpoint_entries; first += 32) {
    const int entry = first + lane_index();
    bool due = entry < call.checkpoint_entries;
    if (due) {
      const int2 position = fetch_index(positions, chunk.sequence * positions.stride[0] + entry * positions.stride[1], 0);
      due = decode_index(position, positions.dtype) == chunk.position;
    }
    for (uint32_t lanes = __ballot_sync(kAllLanes, due); lanes; lanes &= lanes - 1) {
      const int row = decode_row(fetch_row(call.checkpoint, chunk.sequence, first + __ffs(lanes) - 1), call.checkpoint);
      if (row != kNoRow) store_state(state, call.checkpoint.pool, row, chunk.head, first_channel);
    }
  }
}

// Clears the output rows before the first sequence and after the last, while the pipeline fills.
__device__ __forceinline__ void clear_unowned_rows(const PrefillArguments& call, int warp, int warps) {
  const int2 first = fetch_offset(call, 0), last = fetch_offset(call, call.sequences);
  const int begin = decode_offset(first, call), owned = max(decode_offset(last, call) - begin, 0);
  for (int index = blockIdx.x * warps + warp; index < call.tokens - owned; index += gridDim.x * warps) {
    half* row = static_cast<half*>(call.out.data) + (index < begin ? index : index + owned) * call.out.stride[0];
    for (int head = 0; head < call.value_heads; ++head) {
      reinterpret_cast<uint2*>(row + head * call.out.stride[1])[lane_index()] = {};
    }
  }
}

template <typename Config>
__device__ __forceinline__ void run_scan(const Params& params, Shared<Config>& shared, int group, int warp) {
  const PrefillArguments& call = params.call;
  clear_unowned_rows(call, group * kGroupWarps + warp, Config::kScanGroups * kGroupWarps);
  const auto first_channel = [&](const Chunk& chunk) { return (chunk.first_panel + group) * kPanel + warp * kTile; };

  State state;
  for (Turn turn = {0};; ++turn.count) {
    const uint32_t stage = turn.stage();
    shared.loaded[stage].wait(turn.phase());
    const Chunk& next = shared.chunk[stage];
    if (next.flags & Chunk::kEnd) return;
    if (next.flags & Chunk::kFirst) load_state(state, call.initial.pool, next.initial_row, next.head, first_channel(next));

    if (next.length) {
      scan_chunk(state, shared, turn, group, warp);
    } else {
      shared.inverted[stage].wait(turn.phase());
      shared.values_loaded[turn.value_stage()].wait(turn.value_phase());
    }

    const Chunk chunk = next;
    shared.scanned[stage].arrive_as_warp();
    if (call.checkpoint_entries) store_checkpoints(state, call, chunk, first_channel(chunk));
    if (chunk.flags & Chunk::kLast && chunk.final_row != kNoRow) {
      store_state(state, call.final.pool, chunk.final_row, chunk.head, first_channel(chunk));
    }
  }
}

}  // namespace pla::prefill
