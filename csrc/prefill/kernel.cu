// Prefill for Hopper: a persistent kernel over chunks of 64 tokens. K = V = 128.
//
// Maths, for GDN. Each key is a k' and each scaled query z q', where k' and q' are exact fp16 copies of norm in
// [1/2, 1); a and z carry the powers of two, the normalisation and the scale. G is the running sum of the log decay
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
// Operands are fp16 and sums are fp32. T is a high and a low part, and state.cuh keeps S, R and W in range.
//
// Roles. A chunk passes through all four in one stage of a ring, so each works on a different chunk.
//
//   role      threads          waits for                            makes               signals
//   load      1 warp           scanned (4 chunks back)              Q, K, V, G, beta    loaded, values_loaded
//   prepare   1 or 2 groups    loaded                               Q', K', A, P        prepared
//   invert    3 warps          prepared                             T                   inverted
//   scan      2 or 1 groups    prepared, values_loaded, inverted    O, S                scanned
//
// The load role also stores O.
//
// Lightning is the case beta = 1, T = I and R = V^T diag(a), and has no invert role. KDA has no prepare role. With two
// scan groups, they prepare each chunk before they scan it (record.cuh). With one, an earlier kernel has prepared and
// inverted all chunks into scratch memory (record_kernel.cuh), and the load role signals for both roles.
//
// This file is built once for each PLA_RULE and PLA_ELEMENT.

#include <algorithm>

#include "prefill/invert.cuh"
#include "prefill/load.cuh"
#include "prefill/prepare.cuh"
#include "prefill/record_kernel.cuh"
#include "prefill/scan.cuh"

namespace pla::prefill {

template <typename Config>
__global__ __maxnreg__(Config::kLaunchRegisters) void prefill_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<Shared<Config>*>(shared_bytes);
  if constexpr (Config::kRule != kKda) {
    for (Triangles& triangles : shared.ring.triangle_ring) triangles.clear_upper_tiles(threadIdx.x);
  }
  if (threadIdx.x == 0) {
    shared.init_barriers();
  } else if (threadIdx.x == 32 && params.call.tokens) {
    for (const CUtensorMap* map : {&params.k_map, &params.q_map, &params.v_map, &params.out_map})
      ptx::prefetch_map(*map);
  }
  ptx::fence_async_proxy();
  __syncthreads();

  const int group = warp_index() / kGroupWarps, warp = warp_index() % kGroupWarps;
  if (group == 0) {
    ptx::set_warpgroup_registers<Config::kLoadRegisters, Config::kLaunchRegisters>();
    if (warp == 0) run_load(params, shared);
    else if constexpr (Config::kInverts) run_invert(shared, warp);
  } else if (group <= Config::kPrepareGroups) {
    if constexpr (Config::kPrepareGroups > 0) {
      ptx::set_warpgroup_registers<Config::kPrepareRegisters, Config::kLaunchRegisters>();
      run_prepare(params, shared, group - 1, warp);
    }
  } else {
    ptx::set_warpgroup_registers<Config::kScanRegisters, Config::kLaunchRegisters>();
    run_scan(params, shared, group - 1 - Config::kPrepareGroups, warp);
  }
}

// This also binds the device's context to the thread, which the tensor-map encoder needs.
inline cudaError_t allow_shared_bytes(void (*kernel)(Params), int bytes) {
  return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
}

template <typename Config>
const char* launch(const PrefillArguments& call, cudaStream_t stream) {
  static_assert(sizeof(Shared<Config>) <= 227 * 1024);
  static_assert(sizeof(Record) == PLA_RECORD_BYTES);
  const auto kernel = prefill_kernel<Config>;
  cudaError_t error = allow_shared_bytes(kernel, sizeof(Shared<Config>));
  if (error != cudaSuccess) return cudaGetErrorString(error);

  Params params = {.call = call,
                   .activation = Activation(call.gate),
                   .scale = static_cast<float>(call.scale),
                   .group = static_cast<uint32_t>(call.value_heads / call.heads),
                   .g_token_bytes = call.g.stride[0] * float_bytes(call.g.dtype),
                   .beta_token_bytes = call.beta.stride[0] * float_bytes(call.beta.dtype)};
  if (call.tokens && !(encode_token_map(params.q_map, call.q, call.tokens, call.heads) &&
                       encode_token_map(params.k_map, call.k, call.tokens, call.heads) &&
                       encode_token_map(params.v_map, call.v, call.tokens, call.value_heads) &&
                       encode_token_map(params.out_map, call.out, call.tokens, call.value_heads))) {
    return "the driver refused a tensor map for q, k, v or out";
  }
  if (Config::kRule == kKda && call.tokens && !encode_token_map(params.g_map, call.g, call.tokens, call.value_heads)) {
    return "the driver refused a tensor map for g";
  }
  void* arguments[] = {&params};
  if constexpr (Config::kLoadsRecords) {
    if (call.tokens && call.sequences) {
      const auto first = record_kernel<typename Config::Element>;
      const int records = (call.tokens / kChunk + call.sequences) * call.value_heads;
      error = allow_shared_bytes(first, sizeof(RecordShared));
      if (error == cudaSuccess)
        error = cudaLaunchKernel(first, records, kRecordThreads, arguments, sizeof(RecordShared), stream);
      if (error != cudaSuccess) return cudaGetErrorString(error);
    }
  }
  // Blocks without an item still help to clear the rows that belong to no sequence.
  const int blocks =
      std::clamp<int64_t>(int64_t{call.sequences} * call.value_heads * Config::kBlocksPerHead,
                          std::min(call.tokens / kChunk + 1, call.multiprocessors), call.multiprocessors);
  error = cudaLaunchKernel(kernel, blocks, Config::kThreads, arguments, sizeof(Shared<Config>), stream);
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace pla::prefill

// Launches on the current device. Returns null, or what went wrong.
extern "C" __attribute__((visibility("default"))) const char* pla_launch(const pla::PrefillArguments* call,
                                                                         cudaStream_t stream) {
  using namespace pla::prefill;
  const bool halves = call->half_heads;
  return halves ? launch<Config<PLA_RULE, PLA_ELEMENT, 1>>(*call, stream)
                : launch<Config<PLA_RULE, PLA_ELEMENT, 2>>(*call, stream);
}
