// The scan role, a warpgroup for each 64 value channels: the serial chain from one chunk's state to the next.
#pragma once

#include "prefill/advance.cuh"
#include "prefill/record.cuh"
#include "prefill/schedule.cuh"

namespace pla::prefill {

// The lanes search 32 entries at a time.
__device__ __forceinline__ void store_checkpoints(const State& state, const PrefillArguments& call, const Chunk& chunk,
                                                  int first_channel) {
  if (chunk.length < kChunk || chunk.flags & Chunk::kPadding) return;
  const View<2>& positions = call.checkpoint_positions;
  for (int first = 0; first < call.checkpoint_entries; first += 32) {
    const int entry = first + lane_index();
    bool due = entry < call.checkpoint_entries;
    if (due) {
      const int2 position =
          fetch_index(positions, chunk.sequence * positions.stride[0] + entry * positions.stride[1], 0);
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
  for (Turn<Config> turn = {0};; ++turn.count) {
    const uint32_t stage = turn.stage();
    shared.loaded[stage].wait(turn.phase());
    const Chunk& next = shared.chunk[stage];
    if constexpr (Config::kMakesRecords) {
      auto& ring = shared.ring;
      const RecordParts record = {ring.readout(turn), ring.update(turn), ring.triangles(turn), ring.coefficients(turn)};
      if (next.length)
        make_record<typename Config::Element>(record, params, ring.gates, ring.pivots, group * kGroupWarps + warp);
      shared.prepared[stage].arrive_as_warp();
    }
    if (next.flags & Chunk::kEnd) return;
    if (next.flags & Chunk::kFirst)
      load_state(state, call.initial.pool, next.initial_row, next.head, first_channel(next));

    if (next.length) {
      advance(state, shared, turn, group, warp);
    } else {
      (Config::kRule == kLightning ? shared.prepared : shared.inverted)[stage].wait(turn.phase());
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
