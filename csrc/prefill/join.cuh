// Between the two passes of a planned call: takes each head's state through its segments' maps.
//
// A block takes a slice of 16 rows through S <- S M + N, and a warp 16 columns of those, with each factor as a high and
// a low bf16 part. Thread 0 requests the matrices M ahead, into a ring, and the block meets once for each.
#pragma once

#include "prefill/jobs.cuh"
#include "ptx/launch.cuh"

namespace pla::prefill {

constexpr int kJoinThreads = 32 * kStateWarps;
constexpr int kJoinStages = 3;

// Each warp's tile, as it lies in its lanes' registers.
struct Slice {
  uint4 high[kStateWarps][32], low[kStateWarps][32];
};

struct JoinShared {
  SavedState matrices[kJoinStages];
  Slice slices[2];
  int2 chains[kMostBlocks];  // the first and the last slot of each split that has a map
  int chain_count;
  ptx::Barrier loaded[kJoinStages];
};

// A warp's tile of a slice.
struct SliceTile {
  alignas(8) float values[8];

  __device__ __forceinline__ static float2& pair(SavedState& state, int first_row, int i) {
    return reinterpret_cast<float2&>(state[first_row + tile_row(i)][threadIdx.x / 32 * kTile + tile_column(i)]);
  }

  __device__ __forceinline__ void load(SavedState& state, int first_row) {
#pragma unroll
    for (int i = 0; i < 8; i += 2) reinterpret_cast<float2&>(values[i]) = pair(state, first_row, i);
  }

  __device__ __forceinline__ void store(SavedState& state, int first_row) const {
#pragma unroll
    for (int i = 0; i < 8; i += 2) pair(state, first_row, i) = {values[i], values[i + 1]};
  }

  __device__ __forceinline__ void share(Slice& slice) const {
    const SplitFragment split = split_tile<nv_bfloat16>(values);
    slice.high[threadIdx.x / 32][lane_index()] = bit_cast<uint4>(split.high);
    slice.low[threadIdx.x / 32][lane_index()] = bit_cast<uint4>(split.low);
  }
};

// A warp's 16 columns of M.
struct MapColumns {
  SplitFragment tiles[kHeadTiles];

  __device__ __forceinline__ explicit MapColumns(const SavedState& matrix) {
    const float* const corner = &matrix[tile_column(0)][threadIdx.x / 32 * kTile + tile_row(0)];
#pragma unroll
    for (int tile = 0; tile < kHeadTiles; ++tile) {
      float entries[8];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        entries[i] = corner[(tile * kTile + i % 2 + i / 2 % 2 * 8) * std::extent_v<SavedState, 1> + i / 4 * 8];
      tiles[tile] = split_tile<nv_bfloat16>(entries);
    }
  }

  __device__ __forceinline__ SliceTile apply(const Slice& slice, SliceTile offset) const {
    float sums[2][8] = {};
#pragma unroll
    for (int tile = 0; tile < kHeadTiles; ++tile) {
      const SplitFragment rows = {bit_cast<Fragment>(slice.high[tile][lane_index()]),
                                  bit_cast<Fragment>(slice.low[tile][lane_index()])};
      multiply_add<nv_bfloat16>(sums[tile % 2], rows, tiles[tile]);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) offset.values[i] += sums[0][i] + sums[1][i];
    return offset;
  }
};

// Walks the block's maps: those of each of its slices in turn.
struct MapCursor {
  const JoinShared& shared;
  int item, slot;
  int2 chain;  // empty once all are done

  __device__ __forceinline__ MapCursor(const JoinShared& shared, int first) : shared(shared), item(first) { open(); }
  __device__ __forceinline__ bool done() const { return slot == chain.y; }

  __device__ __forceinline__ void open() {
    chain = item < shared.chain_count * kStateWarps ? shared.chains[item / kStateWarps] : int2{};
    slot = chain.x;
  }

  __device__ __forceinline__ void advance(int items) {
    if (++slot < chain.y) return;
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

  const int member = ptx::opaque(blockIdx.x % static_cast<uint32_t>(params.call.team));
  const auto state = [&](Saved kind, int slot) -> SavedState& {
    return workspace.states[saved(params, kind, slot, member).index];
  };
  MapCursor current(shared, blockIdx.x / params.call.team), ahead = current;
  const auto request = [&](int stage) {
    if (threadIdx.x >= 32 || ahead.done()) return;
    if (ptx::elect_one()) {
      shared.loaded[stage].expect_bytes(sizeof(SavedState));
      ptx::tma_load(shared.matrices[stage], state(kMapMatrix, ahead.slot), sizeof(SavedState), shared.loaded[stage]);
    }
    shared.loaded[stage].arrive_as_warp();
    ahead.advance(params.slots);
  };
  for (int stage = 0; stage < kJoinStages; ++stage) request(stage);

  SliceTile tile, offset;
  for (uint32_t count = 0; !current.done(); ++count, current.advance(params.slots)) {
    const int first_row = current.item % kStateWarps * kTile, stage = count % kJoinStages;
    if (current.slot == current.chain.x) tile.load(state(kMapMatrix, current.chain.y), first_row);
    offset.load(state(kMapOffset, current.slot), first_row);
    shared.loaded[stage].wait(count / kJoinStages % 2);
    const MapColumns columns(shared.matrices[stage]);
    tile.share(shared.slices[count % 2]);
    ptx::sync_threads(kFirstPrepareBarrier, kJoinThreads);
    request(stage);
    tile = columns.apply(shared.slices[count % 2], offset);
    tile.store(state(kMapOffset, current.slot), first_row);
  }
}

}  // namespace pla::prefill
