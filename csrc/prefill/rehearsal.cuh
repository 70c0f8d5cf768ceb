// A rehearsal: the scan of some blocks runs one chunk of whatever their memory holds, and keeps nothing.
//
// A call mostly finds its code gone from L2, and the scan would fetch it from memory a line at a time, once the first
// chunk is ready. The rehearsal does that while the other roles are still at that chunk, and for all the blocks.
// The last two blocks rehearse, and any that has time to spare. Each helps most those that share its caches.
//
// It takes the turn before the first, for whose phase a new barrier does not wait. Only whole heads of GDN and
// Lightning rehearse.
#pragma once

#include "prefill/pipeline.cuh"
#include "prefill/state.cuh"

namespace pla::prefill {

template <typename Config>
class Rehearsal {
 public:
  // The scan's count of turns and of jobs, which is zero in every ring unless the block rehearses.
  __device__ __forceinline__ static uint32_t first_count(const Shared<Config>& shared) {
    return kPossible ? kCycle - takes_place(shared) : 0;
  }

  // By one thread, before the roles start. With a workspace, the even blocks also move a state through its scrap.
  // Their accesses may race, since nothing that is kept comes from there.
  __device__ __forceinline__ static void set_up(const Params& params, Shared<Config>& shared) {
    if (!kPossible) return;
    const auto endpoint = [&](const View<4>& pool) -> Endpoint {
      const bool moves = params.call.workspace && pool.data && has_dense_heads(pool) && blockIdx.x % 2 == 0;
      return {moves ? Endpoint::kPool : Endpoint::kNone, kScrapRow};
    };
    shared.job(kCycle - 1) = {
        .chunks = 1, .source = endpoint(params.call.initial.pool), .target = endpoint(params.call.final.pool)};
  }

  // By the load role in each of its first turns. It must not reach the rehearsal's stage or values before that is over.
  __device__ __forceinline__ static void await_end(Shared<Config>& shared, Turn<Config> turn) {
    if (!kPossible || turn.count != Config::kStages - kValueStages || !takes_place(shared)) return;
    ptx::Barrier& scanned = shared.scanned[Config::kStages - 1];
    scanned.wait(0);
    __syncwarp();
    if (ptx::elect_one()) scanned.restart(Config::kScanWarps);
    __syncwarp();
    ptx::fence_async_proxy();
  }

 private:
  static constexpr bool kPossible = Config::kPlanned && !Config::kMakesRecords;
  static constexpr uint32_t kCycle = 2 * Config::kStages * Config::kTriangleBuffers;

  __device__ __forceinline__ static bool takes_place(const Shared<Config>& shared) {
    return blockIdx.x + 2 >= gridDim.x || uniform(shared.orders.share.has_slack);
  }
};

}  // namespace pla::prefill
