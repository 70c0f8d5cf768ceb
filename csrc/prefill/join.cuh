// Between the two passes of a planned call: takes each head's state through its segments' maps.
//
// A block takes a slice of 16 rows through S <- S M + N, and a warp 16 columns of those, with each factor as a high and
// a low tf32 part. Thread 0 requests the matrices M ahead, into a ring, and the block meets once for each.
#pragma once

#include "prefill/jobs.cuh"
#include "ptx/launch.cuh"

namespace pla::prefill {

constexpr int kJoinThreads = 32 * kStateWarps;
constexpr int kJoinStages = 3;

// The padding spreads the rows over the banks.
using Slice = float[kTile][kHeadDim + 4];

struct JoinShared {
  SavedState matrices[kJoinStages];
  Slice slices[2];
  int2 chains[kMostBlocks];  // the first and the last slot of each split that has a map
  int chain_count;
  ptx::Barrier loaded[kJoinStages];
};

// A lane's four columns of its two rows of a slice.
struct SlicePart {
  float4 rows[2];

  __device__ __forceinline__ static int column() { return warp_index() * kTile + lane_index() % 4 * 4; }

  __device__ __forceinline__ void load(const auto* slice) {
#pragma unroll
    for (int i = 0; i < 2; ++i) rows[i] = reinterpret_cast<const float4&>(slice[tile_row(2 * i)][column()]);
  }

  __device__ __forceinline__ void store(auto* slice) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) reinterpret_cast<float4&>(slice[tile_row(2 * i)][column()]) = rows[i];
  }
};

// The warp's two products take its even and its odd columns.
__device__ __forceinline__ SlicePart apply_map(const Slice& slice, const SavedState& matrix, const SlicePart& offset) {
  const int lane = lane_index(), column = warp_index() * kTile + lane / 4 * 2;
  const auto low = [](float x) { return x - __uint_as_float(__float_as_uint(x) & 0xffffe000); };
  float sums[2][3][4] = {};
#pragma unroll 4
  for (int first = 0; first < kHeadDim; first += 8) {
    float left[4], left_low[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      left[i] = slice[lane / 4 + i % 2 * 8][first + lane % 4 + i / 2 * 4];
      left_low[i] = low(left[i]);
    }
    const float2 tops = reinterpret_cast<const float2&>(matrix[first + lane % 4][column]);
    const float2 bottoms = reinterpret_cast<const float2&>(matrix[first + lane % 4 + 4][column]);
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const float top = odd ? tops.y : tops.x, bottom = odd ? bottoms.y : bottoms.x;
      ptx::mma_tf32(sums[odd][0], left, top, bottom);
      ptx::mma_tf32(sums[odd][1], left_low, top, bottom);
      ptx::mma_tf32(sums[odd][2], left, low(top), low(bottom));
    }
  }
  const auto sum = [&](int odd, int i) { return sums[odd][0][i] + (sums[odd][1][i] + sums[odd][2][i]); };
  SlicePart result;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float4 n = offset.rows[i];
    result.rows[i] = {n.x + sum(0, 2 * i), n.y + sum(1, 2 * i), n.z + sum(0, 2 * i + 1), n.w + sum(1, 2 * i + 1)};
  }
  return result;
}

// Walks the block's maps: those of each of its slices in turn.
struct MapCursor {
  const JoinShared& shared;
  int item, slot;

  __device__ __forceinline__ MapCursor(const JoinShared& shared, int first) : shared(shared), item(first) { open(); }
  __device__ __forceinline__ bool done() const { return item >= shared.chain_count * kStateWarps; }
  __device__ __forceinline__ int2 chain() const { return shared.chains[item / kStateWarps]; }
  __device__ __forceinline__ void open() { slot = done() ? 0 : chain().x; }

  __device__ __forceinline__ void advance(int items) {
    if (++slot < chain().y) return;
    item += items;
    open();
  }
};

__device__ __forceinline__ void list_chains(JoinShared& shared, const Workspace& workspace, int splits) {
  int count = 0;
  for (int index = lane_index(); index - lane_index() < splits; index += 32) {
    const Split split = index < splits ? read_plan(workspace.splits[index]) : Split{};
    const bool has_map = split.by_maps && split.segments > 1;
    const uint32_t lanes = __ballot_sync(kAllLanes, has_map), earlier = (1u << lane_index()) - 1;
    if (has_map)
      shared.chains[count + __popc(lanes & earlier)] = {split.first_slot, split.first_slot + split.segments - 1};
    count += __popc(lanes);
  }
  shared.chain_count = count;
}

// Replaces each N by the state after its segment.
__device__ __forceinline__ void join(const Params& params, const Share& share, JoinShared& shared) {
  Workspace& workspace = params.workspace();
  if (threadIdx.x >= kJoinThreads) return;
  if (!share.has_maps) {
    if (blockIdx.x == 0) ptx::wait_for_earlier_kernels();  // so that this kernel ends after them
    return;
  }
  if (threadIdx.x < kJoinStages) shared.loaded[threadIdx.x].init(1);
  if (warp_index() == 0) list_chains(shared, workspace, share.splits);
  ptx::fence_async_proxy();
  ptx::sync_threads(kFirstPrepareBarrier, kJoinThreads);
  ptx::wait_for_earlier_kernels();

  const auto state = [&](Saved kind, int slot) -> SavedState& {
    return workspace.states[saved(params, kind, slot, blockIdx.x % params.call.team).index];
  };
  MapCursor current(shared, blockIdx.x / params.call.team), ahead = current;
  const auto request = [&](int stage) {
    if (warp_index() > 0 || ahead.done()) return;
    if (ptx::elect_one()) {
      shared.loaded[stage].expect_bytes(sizeof(SavedState));
      ptx::tma_load(shared.matrices[stage], state(kMapMatrix, ahead.slot), sizeof(SavedState), shared.loaded[stage]);
    }
    shared.loaded[stage].arrive_as_warp();
    ahead.advance(params.slots);
  };
  for (int stage = 0; stage < kJoinStages - 1; ++stage) request(stage);

  SlicePart part, offset;
  for (uint32_t count = 0; !current.done(); ++count, current.advance(params.slots)) {
    const int first_row = current.item % kStateWarps * kTile;
    auto* const offsets = state(kMapOffset, current.slot) + first_row;
    offset.load(offsets);
    if (current.slot == current.chain().x) part.load(state(kMapMatrix, current.chain().y) + first_row);
    part.store(shared.slices[count % 2]);
    ptx::sync_threads(kFirstPrepareBarrier, kJoinThreads);
    request((count + kJoinStages - 1) % kJoinStages);
    shared.loaded[count % kJoinStages].wait(count / kJoinStages % 2);
    part = apply_map(shared.slices[count % 2], shared.matrices[count % kJoinStages], offset);
    part.store(offsets);
  }
}

}  // namespace pla::prefill
