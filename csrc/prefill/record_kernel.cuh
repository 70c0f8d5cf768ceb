// KDA's first kernel when the scan would leave most of the GPU idle: the blocks make all Records in scratch memory.
//
// Warp 0 finds a chunk and requests its inputs, and all eight make its record. Three of them then invert, while warp 0
// goes on to the next.
#pragma once

#include "prefill/invert.cuh"
#include "prefill/record.cuh"
#include "prefill/transfers.cuh"
#include "ptx/launch.cuh"

namespace pla::prefill {

struct RecordShared {
  KeysAndQueries readout;
  RecordSpace space;
  RecordCoefficients coefficients;
  ptx::Barrier loaded;
  int item;  // the record that `loaded` brings, or negative after the last
};

// The tokens of a record.
struct Span {
  int token;
  int length;  // 0 for padding, and negative if no chunk has this record
};

// The lanes search 32 ways at a time.
__device__ __forceinline__ Span find_span(const PrefillArguments& call, int record) {
  int n = 0;
  for (int count = call.sequences; count > 1;) {
    const int step = (count + 31) / 32, skipped = lane_index() * step;
    const bool starts_by_then =
        skipped < count && record_index(n + skipped, decode_offset(fetch_offset(call, n + skipped), call)) <= record;
    const int found = max(__popc(__ballot_sync(kAllLanes, starts_by_then)) - 1, 0) * step;
    n += found;
    count = min(step, count - found);
  }
  const int2 first = fetch_offset(call, n), last = fetch_offset(call, n + 1), row = fetch_row(call.initial, n);
  const int begin = decode_offset(first, call), end = decode_offset(last, call);
  const int chunk = record - record_index(n, begin);
  if (chunk < 0 || chunk >= (end - begin + kChunk - 1) / kChunk) return {.length = -1};
  const int token = begin + chunk * kChunk;
  return {token, decode_row(row, call.initial) == kNoRow ? 0 : min(end - token, kChunk)};
}

// By warp 0: steps to the block's next record that has a chunk.
__device__ __forceinline__ void request_next(const Params& params, RecordShared& shared, int item) {
  const uint32_t value_heads = params.call.value_heads;
  Span span = {.length = -1};
  while (span.length < 0 && (item -= gridDim.x) >= 0) span = find_span(params.call, item / value_heads);
  shared.item = item;
  ptx::tma_wait_store_reads();
  __syncwarp();
  if (item >= 0) {
    const uint32_t head = item % value_heads;
    const Box box = box_at(span.token, span.length, head, 0);
    if (ptx::elect_one()) request_tiles(shared.readout, params, box, head / params.group, true, shared.loaded);
    GateRequest(params, box).deliver(shared.space, shared.loaded);
  }
  shared.loaded.arrive_as_warp();
}

__host__ __device__ __forceinline__ int count_records(const PrefillArguments& call) {
  return (call.tokens / kChunk + call.sequences) * call.value_heads;
}

// From the last chunk to the first, so that what the scan reads first is still in L2.
template <typename Element>
__device__ __forceinline__ void make_records(const Params& params, RecordShared& shared) {
  constexpr int kInverseBarrier = kFirstPrepareBarrier + 1;
  const int warp = warp_index();
  if (warp >= kStrips) return;
  if (threadIdx.x == 0) shared.loaded.init(1);
  ptx::fence_async_proxy();
  meet_other_strips();

  int item = count_records(params.call) - 1 - blockIdx.x + gridDim.x;
  for (uint32_t phase = 0;; phase ^= 1) {
    if (warp == 0) request_next(params, shared, item);
    shared.loaded.wait(phase);
    item = uniform(shared.item);
    if (item < 0) return;

    Record& record = static_cast<Record*>(params.call.records)[item];
    const StripGates gates = begin_record<Element>(shared.readout, shared.coefficients, params, shared.space, warp);
    finish_record<Element, true>({shared.readout, record.update, shared.coefficients}, shared.space, gates, warp,
                                 [] {});
    meet_other_strips();

    Triangles& triangles = shared.space.tiles.triangles;
    if (warp > kInvertWarps) continue;
    if (warp > 0) {
      if (warp == 1) invert_diagonal_tiles(triangles);
      ptx::sync_threads(kInverseBarrier, 32 * kInvertWarps);
      if (warp > 1) invert_tile_rows(triangles, warp);
      ptx::fence_async_proxy();
      ptx::sync_threads(kInverseBarrier, 32 * kInvertWarps);
    }
    if (warp <= 1 && ptx::elect_one()) {
      if (warp == 0) {
        ptx::tma_store(&record.readout, &shared.readout, sizeof(record.readout));
        ptx::tma_store(&record.coefficients, &shared.coefficients, sizeof(record.coefficients));
      } else {
        ptx::tma_store(&record.triangles, &triangles, sizeof(record.triangles));
      }
      ptx::tma_commit_stores();
      if (warp == 1) ptx::tma_wait_store_reads();
    }
    __syncwarp();
  }
}

// In a planned call, this takes the first pass's place only if the plan asks for half heads.
template <typename Element>
__global__ __launch_bounds__(kRecordThreads, 1) void record_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  if (params.call.workspace) {
    ptx::release_dependents();
    const bool wanted = read_plan(params.workspace().shares[0][0]).half_heads;
    if (wanted || blockIdx.x == 0) ptx::wait_for_earlier_kernels();
    if (!wanted) return;
  } else {
    ptx::wait_for_earlier_kernels();
    ptx::release_dependents();
  }
  make_records<Element>(params, *reinterpret_cast<RecordShared*>(shared_bytes));
}

}  // namespace pla::prefill
