// The start of a block of the scan: finding out what it has to do.
#pragma once

#include "prefill/pipeline.cuh"
#include "prefill/warm_up.cuh"
#include "ptx/launch.cuh"

namespace pla::prefill {

// Called by the whole block. False if it has nothing to do.
template <typename Config>
__device__ __forceinline__ bool take_orders(const Params& params, Shared<Config>& shared) {
  const PrefillArguments& call = params.call;
  Orders orders = {.redone_split = -1};
  if (!Config::kPlanned || !call.workspace) {
    orders.share = share_in_turn(blockIdx.x, gridDim.x, call.sequences * call.value_heads * Config::kBlocksPerHead);
    if constexpr (Config::kLoadsRecords) ptx::wait_for_earlier_kernels();
  } else {
    const Workspace& workspace = params.workspace();
    const int slot = blockIdx.x / call.team, member = blockIdx.x % call.team;
    // The later kernels start only once the plan is complete, and so may read it before they wait.
    if (params.pass == 0) ptx::wait_for_earlier_kernels();
    const Share& share = orders.share = read_plan(workspace.shares[params.pass][slot]);
    if (params.pass == 0) {
      ptx::release_dependents();
      if (share.end.part < 0) {
        const Split& split = share.last;
        orders.warm_up_chunks = count_warm_up_chunks<Config::kRule, Config::kThreads / 32>(
            params, split.begin, split.team * call.team + member,
            split.first_chunks + ~share.end.part * split.segment_chunks, shared.values);
      }
    } else {
      // The last slots are the likeliest to have no segment.
      const int redone = params.slots - 1 - slot;
      const bool has_segment = share.end.part < 0, may_redo = share.has_warm_ups && redone < share.splits;
      // One block always waits, so that the stream's next kernel does.
      if (has_segment || may_redo || blockIdx.x == gridDim.x - 1) ptx::wait_for_earlier_kernels();
      if (may_redo && __ldcg(&workspace.rejected[redone * call.team + member])) orders.redone_split = redone;
      else if (!has_segment) return false;
    }
  }
  if (threadIdx.x == 0) shared.orders = orders;
  return true;
}

}  // namespace pla::prefill
