// The start of a block of the scan: finding out what it has to do.
#pragma once

#include "prefill/pipeline.cuh"
#include "prefill/state.cuh"
#include "prefill/warm_up.cuh"
#include "ptx/launch.cuh"

namespace pla::prefill {

// Without a plan, or if it asks for half heads.
template <typename Config>
__device__ __forceinline__ Orders orders_in_turn(const PrefillArguments& call) {
  const int units = call.sequences * call.value_heads * Config::kBlocksPerHead;
  return {share_in_turn(blockIdx.x, gridDim.x, units), 0, -1};
}

// What a block takes from the plan. The whole block calls both steps, and leaves as soon as one is false.
class PlannedOrders {
 public:
  __device__ __forceinline__ PlannedOrders(const Params& params, Orders& orders) : params_(params), orders_(orders) {}

  // The later kernels start only once the plan is complete, and so may read it before they wait.
  __device__ __forceinline__ bool before_wait() {
    if (params_.pass == 0) {
      if (warp_index() == kGroupWarps) prefetch_likely_state();
      return true;
    }
    const Share share = take_share();
    // Not while most multiprocessors are busy, or the next call's plan would crowd onto the few free ones.
    if (!share.has_maps && !share.half_heads) ptx::release_dependents();
    has_segment_ = share.end.part < 0;
    may_redo_ = share.has_warm_ups && redone_split() < share.splits;
    if (has_segment_ || may_redo_) return true;
    // One block always waits, so that the stream's next kernel does.
    if (blockIdx.x == gridDim.x - 1) ptx::wait_for_earlier_kernels();
    return false;
  }

  __device__ __forceinline__ bool after_wait() {
    if (params_.pass == 0) return !take_share().half_heads;
    const bool redoes =
        may_redo_ && __ldcg(&params_.workspace().rejected[redone_split() * params_.call.team + member()]);
    if (redoes && threadIdx.x == kOrdersThread) orders_.redone_split = redone_split();
    return has_segment_ || redoes;
  }

 private:
  const Params& params_;
  Orders& orders_;
  bool has_segment_ = false, may_redo_ = false;

  __device__ __forceinline__ int slot() const { return blockIdx.x / params_.team; }
  __device__ __forceinline__ int member() const { return blockIdx.x % params_.team; }

  // The last slots are the likeliest to have no segment.
  __device__ __forceinline__ int redone_split() const { return params_.slots.value() - 1 - slot(); }

  __device__ __forceinline__ Share take_share() {
    const Share share = read_plan(params_.workspace().shares[params_.pass][slot()]);
    if (threadIdx.x == kOrdersThread) orders_ = {share, 0, -1};
    return share;
  }

  // While the plan is made, and memory is idle. It is the block's first if the units are dealt out in turn, and else
  // one that some block will need. The slots may be read, since the plan has waited for the earlier kernels.
  __device__ __forceinline__ void prefetch_likely_state() const {
    const PrefillArguments& call = params_.call;
    const int unit = share_in_turn(slot(), params_.slots.value(), call.sequences * params_.teams.value()).end.unit;
    if (unit < 0 || !call.initial.pool.data) return;
    const int row = decode_row(fetch_row(call.initial, unit / params_.teams), call.initial);
    prefetch_state(call.initial.pool, row, unit % params_.teams * call.team + member());
  }
};

// By all groups but the first, whose load role meanwhile opens the segment.
template <typename Config>
__device__ __forceinline__ void find_warm_up(Shared<Config>& shared, const Params& params) {
  static_assert(Config::kThreads == kGroupThreads + 32 * kCountingWarps);
  const Share& share = shared.orders.share;
  if (params.pass || uniform(share.end.part) >= 0) return;
  const Split& split = share.last;
  const int head = split.team_index * params.call.team + blockIdx.x % params.team;
  const int cut = split.first_chunks + ~share.end.part * split.segment_chunks;
  shared.orders.warm_up_chunks =
      count_warm_up_chunks<Config::kRule>(params, split.begin, head, cut, warp_index() - kGroupWarps, &shared.ring);
  ptx::fence_async_proxy();  // TMA writes there next
  shared.counted.arrive_as_warp();
}

}  // namespace pla::prefill
