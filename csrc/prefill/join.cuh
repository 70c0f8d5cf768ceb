// The kernel between the two passes of a planned call: joins the segments of each split head.
//
// After warm-ups, it compares each with the state that the segment before reached. If all agree, it stores the final
// state. If not, the pool is still untouched, and the second pass runs the whole head again. That catches whatever the
// gates cannot tell: a huge state or huge values earlier on, NaN, and keys that carry KDA's state between channels.
//
// After maps, it chains them: a block takes 16 rows of a head through S <- S M + N, and a warp 16 columns of those.
#pragma once

#include "prefill/jobs.cuh"
#include "prefill/state.cuh"
#include "ptx/launch.cuh"

namespace pla::prefill {

constexpr int kJoinThreads = 32 * kStateWarps;

// Two runs that agree still differ by their fp16 roundings.
constexpr float kSketchTolerance = 0x1p-8f;

__device__ __forceinline__ bool agree(const Sketch& reached, const Sketch& warmed_up) {
  // The bits of a magnitude order as it does, with NaN last.
  uint32_t largest = 0, difference = 0;
#pragma unroll
  for (int i = 0; i < kStateWarps; ++i) {
    const float truth = reached.sums[32 * i + lane_index()], guess = warmed_up.sums[32 * i + lane_index()];
    largest = max(largest, __float_as_uint(truth) & INT32_MAX);
    difference = max(difference, __float_as_uint(truth - guess) & INT32_MAX);
  }
  const float bound = kSketchTolerance * warp_max(__uint_as_float(largest));
  return warp_max(__uint_as_float(difference)) <= bound && isfinite(bound);
}

__device__ __forceinline__ void verify_warm_ups(const Params& params, const Split& split, int index, int member) {
  const PrefillArguments& call = params.call;
  Workspace& workspace = params.workspace();
  const int warp = warp_index();
  const int2 initial = fetch_row(call.initial, split.sequence), final = fetch_row(call.final, split.sequence);
  State state;
  load_as<float>(state, params.saved_states, saved(params, kOfSplit, index, member).index, 0, warp * kTile);
  state.exponent = 0;

  bool all_agree = true;
#pragma unroll 2
  for (int segment = warp; segment < split.segments; segment += kStateWarps) {
    const int block = (split.first_slot + segment) * call.team + member;
    all_agree &= agree(workspace.reached[block], workspace.warmed_up[block]);
  }
  const int row = decode_row(final, call.final);
  if (!__syncthreads_and(all_agree)) workspace.rejected[index * call.team + member] = true;
  else if (row != kNoRow && decode_row(initial, call.initial) != kNoRow)
    store_state(state, call.final.pool, row, split.team * call.team + member, warp * kTile);
}

// Four floats of padding spread a tile's rows over the banks.
using JoinedRows = float[kTile][kHeadDim + 4];

// A lane's part of a warp's columns of a map. The warp's two products take its even and its odd columns.
struct MapColumns {
  float2 matrix[kHeadDim / 4];
  float4 offset[2];

  __device__ __forceinline__ MapColumns(const float* matrices, const float* offsets) {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < kHeadDim / 4; ++i)
      matrix[i] = *reinterpret_cast<const float2*>(matrices + (4 * i + lane % 4) * kHeadDim + lane / 4 * 2);
#pragma unroll
    for (int strip = 0; strip < 2; ++strip) offset[strip] = *reinterpret_cast<const float4*>(offsets + strip * 8 * kHeadDim);
  }

  // Each factor is a high and a low tf32 part.
  __device__ __forceinline__ void apply(const JoinedRows& rows, float4 (&result)[2]) const {
    const int lane = lane_index();
    const auto low = [](float x) { return x - __uint_as_float(__float_as_uint(x) & 0xffffe000); };
    float sums[2][3][4] = {{{offset[0].x, offset[0].z, offset[1].x, offset[1].z}},
                           {{offset[0].y, offset[0].w, offset[1].y, offset[1].w}}};
#pragma unroll
    for (int step = 0; step < kHeadDim / 8; ++step) {
      float left[4], left_low[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        left[i] = rows[lane / 4 + i % 2 * 8][8 * step + lane % 4 + i / 2 * 4];
        left_low[i] = low(left[i]);
      }
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        const float top = odd ? matrix[2 * step].y : matrix[2 * step].x;
        const float bottom = odd ? matrix[2 * step + 1].y : matrix[2 * step + 1].x;
        ptx::mma_tf32(sums[odd][0], left, top, bottom);
        ptx::mma_tf32(sums[odd][1], left_low, top, bottom);
        ptx::mma_tf32(sums[odd][2], left, low(top), low(bottom));
      }
    }
    const auto sum = [&](int odd, int i) { return sums[odd][0][i] + (sums[odd][1][i] + sums[odd][2][i]); };
#pragma unroll
    for (int strip = 0; strip < 2; ++strip)
      result[strip] = {sum(0, 2 * strip), sum(1, 2 * strip), sum(0, 2 * strip + 1), sum(1, 2 * strip + 1)};
  }
};

// Replaces each N by the state after its segment.
__device__ __forceinline__ void chain_maps(const Params& params, const Split& split, int index, int member, int slice) {
  alignas(16) __shared__ JoinedRows rows[2];
  const int lane = lane_index(), first_column = warp_index() * kTile, row = lane / 4;
  const int column = first_column + lane % 4 * 4, own = (slice * kTile + row) * kHeadDim + column;
  const auto state = [&](Saved kind, int slot) -> float* {
    return params.workspace().states[saved(params, kind, slot, member).index];
  };
  const auto map = [&](int slot) { return MapColumns(state(kMapMatrix, slot) + first_column, state(kMapOffset, slot) + own); };

  const int last = split.first_slot + split.segments - 2;
  float4 result[2];
#pragma unroll
  for (int strip = 0; strip < 2; ++strip)
    result[strip] = *reinterpret_cast<const float4*>(state(kOfSplit, index) + own + strip * 8 * kHeadDim);
  MapColumns next = map(split.first_slot);
  __syncthreads();  // the block's previous slice has been read
#pragma unroll 1
  for (int slot = split.first_slot; slot <= last; ++slot) {
#pragma unroll
    for (int strip = 0; strip < 2; ++strip) reinterpret_cast<float4&>(rows[slot % 2][row + 8 * strip][column]) = result[strip];
    const MapColumns current = next;
    if (slot < last) next = map(slot + 1);
    __syncthreads();
    current.apply(rows[slot % 2], result);
#pragma unroll
    for (int strip = 0; strip < 2; ++strip)
      *reinterpret_cast<float4*>(state(kMapOffset, slot) + own + strip * 8 * kHeadDim) = result[strip];
  }
}

__global__ __launch_bounds__(kJoinThreads) void join_kernel(const __grid_constant__ Params params) {
  __shared__ Split splits[kMostBlocks];
  __shared__ int chained[kMostBlocks], chained_count;
  ptx::release_dependents();
  const Workspace& workspace = params.workspace();
  const Share share = read_plan(workspace.shares[1][0]);
  if (!share.cuts_any) {
    if (blockIdx.x == 0) ptx::wait_for_earlier_kernels();  // so that this kernel ends after them
    return;
  }

  if (threadIdx.x < share.splits) splits[threadIdx.x] = read_plan(workspace.splits[threadIdx.x]);
  __syncthreads();
  if (warp_index() == 0) {
    int count = 0;
    for (int index = lane_index(); index - lane_index() < share.splits; index += 32) {
      const bool has_maps = index < share.splits && splits[index].by_maps && splits[index].segments > 1;
      const uint32_t lanes = __ballot_sync(kAllLanes, has_maps);
      if (has_maps) chained[count + __popc(lanes & (1u << lane_index()) - 1)] = index;
      count += __popc(lanes);
    }
    chained_count = count;
  }
  __syncthreads();
  ptx::wait_for_earlier_kernels();

  const int slot = blockIdx.x / params.call.team, member = blockIdx.x % params.call.team;
  if (slot < share.splits && !splits[slot].by_maps && splits[slot].segments)
    verify_warm_ups(params, splits[slot], slot, member);
#pragma unroll 1
  for (int item = params.slots - 1 - slot; item < chained_count * kStateWarps; item += params.slots) {
    const int index = chained[item / kStateWarps];
    chain_maps(params, splits[index], index, member, item % kStateWarps);
  }
}

}  // namespace pla::prefill
