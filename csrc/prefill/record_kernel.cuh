// KDA's first kernel when the scan would leave most of the GPU idle: a block makes one Record in scratch memory.
//
// Warp 0 finds the chunk and requests its inputs. All eight make the record, and three of them then invert.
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
  bool has_chunk;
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

// From the last chunk to the first, so that what the scan reads first is still in L2.
template <typename Element>
__global__ __launch_bounds__(kRecordThreads, 1) void record_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<RecordShared*>(shared_bytes);
  const PrefillArguments& call = params.call;
  const uint32_t item = gridDim.x - 1 - blockIdx.x;
  const int warp = warp_index();
  ptx::wait_for_earlier_kernels();
  ptx::release_dependents();
  if (warp == 0) {
    const uint32_t value_heads = call.value_heads, head = item % value_heads;
    const Span span = find_span(call, item / value_heads);
    if (lane_index() == 0) {
      shared.has_chunk = span.length >= 0;
      shared.loaded.init(1);
      ptx::fence_async_proxy();
    }
    __syncwarp();
    if (span.length >= 0) {
      const Box box = box_at(span.token, span.length, head, 0);
      if (ptx::elect_one()) request_tiles(shared.readout, params, box, head / params.group, true, shared.loaded);
      GateRequest(params, box).deliver(shared.space, shared.loaded);
    }
    shared.loaded.arrive_as_warp();
  }
  __syncthreads();
  if (!shared.has_chunk) return;
  shared.loaded.wait(0);

  Record& record = static_cast<Record*>(call.records)[item];
  const StripGates gates = begin_record<Element>(shared.readout, shared.coefficients, params, shared.space, warp);
  finish_record<Element, true>({shared.readout, record.update, shared.coefficients}, shared.space, gates, warp, [] {});
  __syncthreads();

  if (warp > kInvertWarps) return;
  Triangles& triangles = shared.space.tiles.triangles;
  if (warp > 0) {
    if (warp == 1) invert_diagonal_tiles(triangles);
    ptx::sync_threads(kFirstPrepareBarrier + 1, 32 * kInvertWarps);
    if (warp > 1) invert_tile_rows(triangles, warp);
    ptx::fence_async_proxy();
    ptx::sync_threads(kFirstPrepareBarrier + 1, 32 * kInvertWarps);
  }
  if (warp <= 1 && ptx::elect_one()) {
    if (warp == 0) {
      ptx::tma_store(&record.readout, &shared.readout, sizeof(record.readout));
      ptx::tma_store(&record.coefficients, &shared.coefficients, sizeof(record.coefficients));
    } else {
      ptx::tma_store(&record.triangles, &triangles, sizeof(record.triangles));
    }
    ptx::tma_commit_stores();
    ptx::tma_wait_store_reads();
  }
}

}  // namespace pla::prefill
