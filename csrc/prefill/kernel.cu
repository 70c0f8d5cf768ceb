// Prefill for Hopper: a persistent kernel over chunks of 64 tokens. K = V = 128.
//
// Maths, for GDN. Each key is a k' and each scaled query z q', where powers of two bring k' and q' to a norm in
// [1/2, 1); a and z carry those powers, the normalisation and the scale. G is the running sum of the log decay
// within the chunk, D[i, j] = 2^(G[i] - G[j]), and S is the state [V, K] entering the chunk.
//
//   A[i, j] = beta[i] a[i]^2 D[i, j] k'[i] . k'[j]   for j < i        [64, 64]
//   P[i, j] = D[i, j] q'[i] . k'[j]                  for j <= i       [64, 64]
//   T       = (I + A)^-1                                              [64, 64]
//   R       = V^T diag(beta a) - S K'^T diag(beta a^2 2^G)            [V, 64]
//   W       = R T^T                                                   [V, 64]
//   O^T     = (S Q'^T diag(2^G) + W P^T) diag(z)                      [V, 64]
//   S      <- S 2^G[last] + W diag(D[last, :]) K'                     [V, K]
//
// Operands are fp16 and sums are fp32. T may have a low part too, and state.cuh keeps S, R and W in range.
// Q' is stored times 2^u, where u is the nearest integer to G, and z takes the rest of that decay. P and Q' are also
// stored times 2^kReadoutLift.
//
// Roles. A chunk passes through all four in one stage of a ring, so each works on a different chunk.
//
//   role      threads          waits for                            makes                  signals
//   load      1 warp           scanned (4 chunks back)              Q, K, V, G, beta       loaded, values_loaded
//   prepare   1 group          loaded                               A, P; then K', Q' 2^u  coupled; prepared
//   invert    3 warps          coupled                              T                      inverted
//   scan      2 or 1 groups    prepared, values_loaded, inverted    O, S                   scanned
//
// The load role also stores O. A silent chunk only advances the state: its Q is not loaded, nor its O stored.
//
// With one scan group a block has half a head. Lightning then prepares in two groups, and GDN's two blocks divide the
// work of the first three roles as in pair.cuh.
//
// Lightning is the case beta = 1, T = I and R = V^T diag(a), and has no invert role. KDA's prepare role only activates
// (activate.cuh), and the two scan groups make the rest of each chunk before they scan it (record.cuh). With half
// heads, an earlier kernel has prepared and inverted all its chunks into scratch memory (record_kernel.cuh).
//
// In a short call, the blocks take heads in turn. A longer one is a chain, which ends early if it is batch invariant:
//
//   plan (plan.cuh)  ->  first pass  ->  join (join.cuh), or half heads  ->  second pass
//
// This file is built once for each PLA_RULE and PLA_ELEMENT.

#include <algorithm>

#include "prefill/activate.cuh"
#include "prefill/chain.cuh"
#include "prefill/host_params.cuh"
#include "prefill/invert.cuh"
#include "prefill/join.cuh"
#include "prefill/load.cuh"
#include "prefill/orders.cuh"
#include "prefill/plan.cuh"
#include "prefill/prepare.cuh"
#include "prefill/record_kernel.cuh"
#include "prefill/scan.cuh"

namespace pla::prefill {

// Before the block waits for anything.
template <typename Config>
__device__ __forceinline__ void set_up(const Params& params, Shared<Config>& shared) {
  if (threadIdx.x == 32 && params.call.tokens) {
    for (const CUtensorMap* map : {&params.k_map, &params.q_map, &params.v_map, &params.out_map})
      ptx::prefetch_map(*map);
    if constexpr (Config::kMakesRecords) ptx::prefetch_map(params.g_map);
  }
  if constexpr (Config::kRule != kKda) {
#pragma unroll
    for (Triangles& triangles : shared.ring.triangle_ring) triangles.clear_upper_tiles(threadIdx.x);
  }
  fetch_params<Config::kThreads / 32>(params, shared.orders.warm_up_chunks);
  if (threadIdx.x == 64) Rehearsal<Config>::set_up(params, shared);
  if (threadIdx.x < Config::kStages) shared.init_barriers(threadIdx.x);
  ptx::fence_async_proxy();
  if constexpr (Config::kPaired) {
    ptx::fence_barrier_init();
    ptx::cluster_arrive();
  }
}

// ptxas would work the address out anew from a special register at each use, which a lone warp has to wait for.
template <typename T>
__device__ __forceinline__ T& held_in_register(T& in_shared) {
  return *static_cast<T*>(__cvta_shared_to_generic(uniform(ptx::shared_address(&in_shared))));
}

template <typename Config>
__device__ __forceinline__ void run_roles(const Params& params, Shared<Config>& shared) {
  if constexpr (Config::kPaired) ptx::cluster_wait();
  __syncthreads();

  const int group = warp_index() / kGroupWarps, warp = warp_index() % kGroupWarps;
  if constexpr (Config::kPlanned) {
    if (group > 0) find_warm_up(shared, params);
  }
  // ptxas lays these out from the last to the first. A launch seems to prefetch only a kernel's first 64 KiB, so
  // that is the order in which a chunk needs them.
  if (group >= Config::kGroups - Config::kScanGroups) {
    ptx::set_warpgroup_registers<Config::kScanRegisters, Config::kLaunchRegisters>();
    run_scan(params, shared, group - (Config::kGroups - Config::kScanGroups), warp);
  } else if (Config::kPaired && group > Config::kPrepareGroups) {
    if constexpr (Config::kPaired) {
      ptx::set_warpgroup_registers<Config::kLoadRegisters, Config::kLaunchRegisters>();
      if (warp == 1) run_store(params, shared);
      else if (warp == 2) run_send(shared);
    }
  } else if (group > 0) {
    if constexpr (Config::kPrepareGroups > 0) {
      ptx::set_warpgroup_registers<Config::kPrepareRegisters, Config::kLaunchRegisters>();
      run_prepare(params, shared, group - 1);
    }
  } else {
    ptx::set_warpgroup_registers<Config::kLoadRegisters, Config::kLaunchRegisters>();
    if (warp == 0) run_load(params, held_in_register(shared));
    else if constexpr (Config::kInverts) run_invert(shared);
  }
}

// In a planned call, the kernel for half heads runs between the two passes. It joins the maps, unless the plan has left
// all the work to it. That saves a launch.
template <typename Config>
__global__ __maxnreg__(Config::kLaunchRegisters) void prefill_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<Config>*>(shared_bytes);
  const PrefillArguments& call = params.call;
  if (!Config::kPlanned && call.workspace) {
    ptx::release_dependents();
    const Share share = read_plan(params.workspace().shares[0][0]);
    if (!share.half_heads) return join(params, share, *reinterpret_cast<JoinShared*>(shared_bytes));
  }

  const bool follows_plan = Config::kPlanned && call.workspace;
  PlannedOrders planned(params, shared.orders);
  if (follows_plan && !planned.before_wait()) return;
  set_up(params, shared);
  if (!follows_plan && threadIdx.x == kOrdersThread) shared.orders = orders_in_turn<Config>(call);
  ptx::wait_for_earlier_kernels();
  if (follows_plan && !planned.after_wait()) return;
  // Not where the next call would begin with a plan or records, whose blocks would crowd onto the few free
  // multiprocessors.
  if (!call.workspace && !Config::kLoadsRecords) ptx::release_dependents();
  run_roles<Config>(params, shared);
}

template <Rule kRule, typename Element>
cudaError_t launch(Params& params, cudaStream_t stream) {
  static_assert(sizeof(Record) == PLA_RECORD_BYTES && sizeof(Workspace) <= PLA_WORKSPACE_BYTES);
  using WholeHeads = Config<kRule, Element, 2>;
  using HalfHeads = Config<kRule, Element, 1>;
  const PrefillArguments& call = params.call;
  Chain chain(params, stream);
  // The two multiprocessors of a cluster seem to share an instruction cache, in which a team's blocks help each other.
  const auto whole_heads = [&](int blocks) {
    chain.launch<prefill_kernel<WholeHeads>, sizeof(Shared<WholeHeads>)>(blocks, WholeHeads::kThreads,
                                                                         blocks % 2 ? 1 : 2);
  };
  const auto half_heads = [&](int blocks) {
    constexpr int kSharedBytes = std::max(sizeof(Shared<HalfHeads>), sizeof(JoinShared));
    chain.launch<prefill_kernel<HalfHeads>, kSharedBytes>(blocks, HalfHeads::kThreads, HalfHeads::kPreparingBlocks);
  };
  const auto records = [&] {
    if constexpr (HalfHeads::kLoadsRecords) {
      if (call.half_heads && call.tokens && call.sequences)
        chain.launch<record_kernel<Element>, sizeof(RecordShared)>(std::min(count_records(call), call.multiprocessors),
                                                                   kRecordKernelThreads);
    }
  };

  if (call.workspace) {
    const int blocks = params.slots.value() * call.team;
    chain.launch<plan_kernel<kRule>>(call.batch_invariant ? 1 : 1 + blocks, kPlanThreads);
    params.leads_to_join = !call.batch_invariant;
    whole_heads(blocks);
    if (call.batch_invariant) return chain.error;
    records();
    half_heads(blocks);
    params.pass = 1;
    params.leads_to_join = false;
    whole_heads(blocks);
    return chain.error;
  }

  records();
  // Blocks without a job still help to clear the rows that belong to no sequence.
  const int blocks =
      std::clamp<int64_t>(int64_t{call.sequences} * call.value_heads * (call.half_heads ? 2 : 1),
                          std::min(call.tokens / kChunk + 1, call.multiprocessors), call.multiprocessors);
  if (call.half_heads) half_heads(blocks + blocks % 2);
  else whole_heads(blocks);
  return chain.error;
}

}  // namespace pla::prefill

// Launches on the current device. Returns null, or what went wrong.
extern "C" __attribute__((visibility("default"))) const char* pla_launch(const pla::PrefillArguments* arguments,
                                                                         cudaStream_t stream) {
  using namespace pla;
  using namespace pla::prefill;
  const PrefillArguments& call = *arguments;
  static_assert(kMostPlannedSequences == PLA_MOST_PLANNED_SEQUENCES);
  Params params = params_for(call);

  // This binds the device's context to the thread, which the driver needs.
  int device;
  cudaError_t error = cudaGetDevice(&device);
  if (!error) error = cudaSetDevice(device);
  if (!error && call.tokens && !encode_maps(params)) return "the driver refused a tensor map for q, k, v, g or out";
  if (!error) error = launch<PLA_RULE, PLA_ELEMENT>(params, stream);
  return error ? cudaGetErrorString(error) : nullptr;
}
