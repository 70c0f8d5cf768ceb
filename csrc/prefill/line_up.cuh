// The first steps of a plan, which its helper blocks may take too: what the lengths say, and which sequences are long.
#pragma once

#include "prefill/survey.cuh"

namespace pla::prefill {

// What splits add up to, or those before one.
struct Totals {
  int line_cost, own_slots, second_slots, tail;
};

struct PlanShared {
  int line[kMostPlannedSequences + 1];  // a sequence's tokens, and then where its first unit starts, over the teams
  LongSequence sequences[kMostBlocks];
  LongUnit units[kMostBlocks];
  Split splits[kMostBlocks];
  Totals before[kMostBlocks];
  int warp_sums[kPlanWarps][3];

  // These start from zero. The first two are apart, since `sums` may be cleared again while they are added to.
  int cost, most_chunks;
  struct {
    int rates[kMostBlocks];
    Totals tries[3][32];
    int longest_on_line, longest_warm_up, units_by_maps, chunks_by_maps;
  } sums;
};

// Replaces each of a thread's numbers by the sum of those of the threads before it.
template <int kCount>
__device__ __forceinline__ void sum_earlier(int (&numbers)[kCount], int (&totals)[kCount], PlanShared& shared) {
  const int lane = lane_index(), warp = warp_index();
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int sum = running_sum(numbers[i]);
    if (lane == 31) shared.warp_sums[warp][i] = sum;
    numbers[i] = sum - numbers[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int sum = lane < kPlanWarps ? shared.warp_sums[lane][i] : 0;
    numbers[i] += __reduce_add_sync(kAllLanes, lane < warp ? sum : 0);
    totals[i] = __reduce_add_sync(kAllLanes, sum);
  }
}

// Each step is taken by the whole block.
class LineUp {
 public:
  __device__ __forceinline__ LineUp(const Params& params, PlanShared& shared)
      : params_(params),
        call_(params.call),
        shared_(shared),
        teams_(params.teams.value()),
        slots_(params.slots.value()) {}

  // Before the wait for earlier kernels.
  __device__ __forceinline__ void set_up() {
    fetch_params<kPlanWarps>(params_, shared_.cost);
    clear_sums();
    if (threadIdx.x == 0) {
      shared_.sequences[0] = {.tokens = call_.tokens};
      shared_.cost = shared_.most_chunks = 0;
    }
    __syncthreads();
  }

  // The row of a long head's initial state, or kNoRow if there are no more than `index` of them.
  __device__ __forceinline__ int row_of_long_head(uint32_t index) {
    // A lone sequence's are taken for long, which saves a trip to memory.
    if (params_.lone.way == Outlook::kSplit)
      return index < call_.value_heads ? decode_row(fetch_row(call_.initial, 0), call_.initial) : kNoRow;
    measure_sequences();
    if (outlook_.way != Outlook::kSplit) return kNoRow;
    line_up_short_units();
    return index < splits_ * call_.team ? shared_.sequences[index / params_.value_heads].row : kNoRow;
  }

 protected:
  const Params& params_;
  const PrefillArguments& call_;
  PlanShared& shared_;
  const int teams_, slots_;
  Outlook outlook_;
  int span_, long_above_ = 0, splits_ = 0, short_cost_ = 0;

  __device__ __forceinline__ void clear_sums() {
#pragma unroll 1
    for (int i = threadIdx.x; i < sizeof(shared_.sums) / sizeof(int); i += kPlanThreads)
      reinterpret_cast<int*>(&shared_.sums)[i] = 0;
  }

  __device__ __forceinline__ void measure_sequences() {
    int cost = 0, most = 0;
    bool decreases = false;
#pragma unroll 1
    for (int n = threadIdx.x; n < call_.sequences; n += kPlanThreads) {
      const int2 begin = fetch_offset(call_, n), end = fetch_offset(call_, n + 1);
      fetch_row(call_.initial, n);  // into the cache
      const int tokens = shared_.line[n] = decode_offset(end, call_) - decode_offset(begin, call_);
      decreases |= tokens < 0;
      cost += job_cost(chunks_of(tokens));
      most = max(most, chunks_of(tokens));
    }
    if (cost) {
      atomicAdd(&shared_.cost, cost);
      atomicMax(&shared_.most_chunks, most);
    }
    // If the offsets decrease anywhere, the sums may have overflowed.
    if (__syncthreads_or(decreases)) outlook_ = {Outlook::kInTurn};
    else outlook_ = outlook_for<PLA_RULE>(params_, shared_.cost, shared_.most_chunks);
  }

  // A unit is long if it takes more than an even share of all the work. So there are fewer of them than slots.
  __device__ __forceinline__ void line_up_short_units() {
    long_above_ =
        outlook_.way == Outlook::kSplit ? max((outlook_.span - kJobCost) / kChunkCost, kLeastSplit - 1) : INT32_MAX;
    const int each = divide_up(call_.sequences, kPlanThreads);
    const int first = threadIdx.x * each, stop = min(first + each, call_.sequences);
    int own[2] = {}, all[2];  // the cost of short sequences, and the number of long ones
    int longest = 0;
#pragma unroll 1
    for (int n = first; n < stop; ++n) {
      const int chunks = chunks_of(shared_.line[n]);
      own[0] += chunks > long_above_ ? 0 : job_cost(chunks);
      own[1] += chunks > long_above_;
      if (chunks <= long_above_) longest = max(longest, job_cost(chunks));
    }
    if (longest) atomicMax(&shared_.sums.longest_on_line, longest);
    sum_earlier(own, all, shared_);
#pragma unroll 1
    for (int n = first; n < stop; ++n) {
      const int tokens = shared_.line[n];
      shared_.line[n] = own[0];
      if (chunks_of(tokens) <= long_above_) {
        own[0] += job_cost(chunks_of(tokens));
      } else {
        const int2 begin = fetch_offset(call_, n), row = fetch_row(call_.initial, n);
        shared_.sequences[own[1]++] = {n, decode_offset(begin, call_), tokens, decode_row(row, call_.initial)};
      }
    }
    if (threadIdx.x == 0) shared_.line[call_.sequences] = all[0];
    short_cost_ = all[0] * teams_;
    splits_ = all[1] * teams_;
    span_ = max(outlook_.span, shared_.sums.longest_on_line);
    __syncthreads();
  }

  __device__ __forceinline__ void line_up_lone_sequence() {
    outlook_ = params_.lone;
    span_ = outlook_.span;
    splits_ = teams_;
  }
};

}  // namespace pla::prefill
