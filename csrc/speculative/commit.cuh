// Commit: a block takes one head of one request and layer, and its share of that request's conv channels.
#pragma once

#include "speculative/conv.cuh"
#include "speculative/replay.cuh"

namespace pla::speculative {

__device__ __forceinline__ void restore_windows(const Params& params, const Place& place, int row, int step, int slot) {
  const Convolution& conv = params.call.conv;
  if (row == kNoRow || slot == kNoRow || step < 0 || step >= conv.steps) return;
#pragma unroll 1
  for (int channel = place.head * kThreads + threadIdx.x; channel < conv.channels;
       channel += params.blocks_per_request * kThreads) {
    restore_window(conv.parts[0], place.layer, row, step, slot, channel);
  }
}

__device__ __forceinline__ void commit_head(const Params& params, ptx::Barrier& state_arrived) {
  const SpeculativeArguments& call = params.call;
  const Tracking& tracking = call.tracking;
  const Place place(params, blockIdx.y);
  const int request = place.request;

  const RawRow raw_slot(call.slots, request), raw_record_row(call.records.rows, request);
  const RawPath raw_path(call.accepted, request);
  const RawRow raw_track_slot(tracking.rows, request), raw_window_row(call.conv.window_rows, request);
  const RawIndex raw_track_step(tracking.steps, -1, request);
  const RawIndex window_step(tracking.window_steps, -1, request);

  const int slot = raw_slot.decode(), record_row = raw_record_row.decode();
  const Path path = raw_path.decode();
  if (slot == kNoRow) return;
  const bool replays = record_row != kNoRow && path.count;
  const int64_t pitch = line_pitch(call.state);
  if (replays) request_head(address(call.state, place.layer, slot, place.head), pitch, state_arrived);

  const int track_slot = raw_track_slot.decode(), track_step = raw_track_step.decode();
  const int tracked_count = track_slot == kNoRow ? 0 : path.count_through(track_step);
  if (call.conv.channels) {
    const bool steps_are_given = tracking.window_steps.data;
    const int row = raw_window_row.decode(), last = path.count ? path.entry(path.count - 1) : -1;
    restore_windows(params, place, row, steps_are_given || tracked_count ? track_step : -1, track_slot);
    restore_windows(params, place, row, steps_are_given ? window_step.decode() : last, slot);
  }
  if (!replays) return;

  const Replay replay(params, place, record_row, path);
  replay.find_updates(state_arrived);
#pragma unroll 1
  for (bool tracks = tracked_count;; tracks = false) {
    const int count = tracks ? tracked_count : path.count;
    replay.gather(count);
    __syncthreads();
    state_arrived.wait(0);
    replay.apply<false>(count, address(call.state, place.layer, tracks ? track_slot : slot, place.head), pitch);
    if (!tracks) return;
    __syncthreads();
  }
}

}  // namespace pla::speculative
