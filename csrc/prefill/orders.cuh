// The start of a block of the scan: finding out what it has to do.
#pragma once

#include "prefill/pipeline.cuh"
#include "prefill/warm_up.cuh"
#include "ptx/launch.cuh"

namespace pla::prefill {

// Without a plan, or if it asks for half heads.
template <typename Config>
__device__ __forceinline__ Orders orders_in_turn(const PrefillArguments& call) {
  const int units = call.sequences * call.value_heads * Config::kBlocksPerHead;
  return {share_in_turn(blockIdx.x, gridDim.x, units), 0, -1};
}

// Called by the whole block. False if it has nothing to do. Otherwise it has called `set_up`, before any wait.
template <typename Config>
__device__ __forceinline__ bool take_orders(Shared<Config>& shared, const Params& params, auto set_up) {
  const PrefillArguments& call = params.call;
  const Workspace& workspace = params.workspace();
  const int slot = blockIdx.x / call.team, member = blockIdx.x % call.team;
  // The later kernels start only once the plan is complete, and so may read it before they wait.
  if (params.pass == 0) {
    set_up();
    ptx::wait_for_earlier_kernels();
  }
  const Share share = read_plan(workspace.shares[params.pass][slot]);
  if (threadIdx.x == kOrdersThread) shared.orders = {share, 0, -1};
  const bool has_segment = share.end.part < 0;
  if (params.pass == 0) {
    if (!has_segment) return !share.half_heads;
    const Split& split = share.last;
    const int chunks = count_warm_up_chunks<Config::kRule, Config::kThreads / 32>(
        params, split.begin, split.team_index * call.team + member,
        split.first_chunks + ~share.end.part * split.segment_chunks, &shared.ring);
    if (threadIdx.x == kOrdersThread) shared.orders.warm_up_chunks = chunks;
    ptx::fence_async_proxy();  // TMA writes there next
    return true;
  }

  // The last slots are the likeliest to have no segment.
  const int redone = params.slots - 1 - slot;
  const bool may_redo = share.has_warm_ups && redone < share.splits;
  if (has_segment || may_redo) set_up();
  // One block always waits, so that the stream's next kernel does.
  if (has_segment || may_redo || blockIdx.x == gridDim.x - 1) ptx::wait_for_earlier_kernels();
  const bool redoes = may_redo && __ldcg(&workspace.rejected[redone * call.team + member]);
  if (redoes && threadIdx.x == kOrdersThread) shared.orders.redone_split = redone;
  return has_segment || redoes;
}

}  // namespace pla::prefill
