// Decode for Hopper: one token for each request, for all three rules, alone or as a fused layer step. K = V = 128.
//
//   q, k, v = silu(conv(x))                              the layer step only
//   S       = S * exp(g)                                 after the ring's pending entries, if there is a ring
//   u       = beta * (v - S k), or v for Lightning
//   S       = S + outer(u, k)                            stored, or left as one more entry of the ring
//   o       = scale * S q, then the gated RMSNorm of a layer step
//
// The time goes into moving the state, once in and once out. A head is four tiles of
// 32 rows, and a block takes one, two or all four (Config). All arithmetic is fp32.
//
// Who waits for whom. A block's threads meet once, when q, k, v and the gates are in shared memory, and with a v-last
// pool in each row product. The blocks of a layer step that share a key head are a cluster: they meet once, before
// the first of them overwrites the convolution's history, and those of one head send each other their sums of squares.
//
// This file is built once for each PLA_STORED, PLA_KEYS_LAST and PLA_LAYER.

#include <cuda_runtime.h>

#include <algorithm>

#include "decode/step.cuh"

namespace pla::decode {

template <typename Config>
__device__ __forceinline__ Staging<Config>& staging() {
  extern __shared__ uint4 dynamic_shared[];
  return *reinterpret_cast<Staging<Config>*>(dynamic_shared);
}

// Enough blocks on a multiprocessor that the loads of some overlap the arithmetic of others.
template <typename Config>
constexpr int resident_blocks() {
  constexpr int kRegisters = Config::kLayer || Config::kRing ? 128 : 80;
  return std::min<int>(65536 / (Config::kThreads * kRegisters), 200 * 1024 / sizeof(Staging<Config>));
}

template <typename Config>
__global__ __launch_bounds__(Config::kThreads, resident_blocks<Config>()) void step_kernel(
    const __grid_constant__ Params params) {
  __shared__ Shared<Config> shared;
  const DecodeArguments& call = params.call;
  ptx::release_dependents();
  if (request_index() < params.prefetching_rows) prefetch<Config>(params, first_place<Config>(params));
  if constexpr (Config::kLayer) Norm<Config>::set_up(shared);
  ptx::wait_for_earlier_kernels();
  if (request_index() >= call.requests) return;

  const int2 slot = fetch_row(call.initial, request_index());
  const int2 final_slot = Config::kLayer || Config::kRing ? slot : fetch_row(call.final, request_index());
  Place place = first_place<Config>(params);
  const int heads = Config::kLayer && Config::kWholeHead ? params.heads_per_block : 1;
#pragma unroll 1
  for (int turn = 0; turn < heads; ++turn, ++place.head) {
    if (turn) __syncthreads();
    step_head(params, shared, staging<Config>(), place, slot, final_slot, turn == 0);
  }
}

template <typename Config>
__global__ __launch_bounds__(Config::kThreads) void flush_kernel(const __grid_constant__ Params params) {
  const DecodeArguments& call = params.call;
  if (request_index() >= call.requests) return;
  const Place place = {.row = decode_row(fetch_row(call.initial, request_index()), call.initial),
                       .head = static_cast<int>(blockIdx.x)};
  if (place.row == kNoRow) return;

  Entry* entries = staging<Config>().entries();
  const int fill = request_entries<Config>(call.ring, place, *fill_count(call.ring, place), entries);
  const int group = threadIdx.x / kGroupThreads;
  const ptx::CachePolicy policy(false);
  if (fill) staging<Config>().tiles[group].request(call.initial.pool, place, group, policy);
  ptx::wait_for_copies();
  __syncthreads();
  if (threadIdx.x == 0) *fill_count(call.ring, place) = 0;
  if (!fill) return;
  const Corner corner = thread_corner<Config>(group);
  Tile tile = staging<Config>().tiles[group].read(corner);
  replay(tile, entries, fill, corner);
  store_tile<Config>(tile, call.initial.pool, place.row, place.head, corner, policy);
}

// A cluster has as many of a group's heads as divide it and fit, and each block takes the rest in turn.
inline int heads_in_cluster(int group, int blocks_per_head) {
  constexpr int kMaxCluster = 8;
  int heads = std::min(group, kMaxCluster / blocks_per_head);
  while (group % heads) --heads;
  return heads;
}

template <typename Config>
const char* launch(void (*kernel)(Params), const DecodeArguments& call, cudaStream_t stream) {
  const int group = call.value_heads / call.heads;
  const int cluster_heads = !Config::kLayer ? group : call.serial_heads ? 1 : heads_in_cluster(group, Config::kBlocksPerHead);
  const int heads_per_block = group / cluster_heads;
  if (!Config::kWholeHead && heads_per_block > 1) return "this call needs blocks of whole heads";

  const int blocks_per_request = call.value_heads / heads_per_block * Config::kBlocksPerHead;
  const int resident = call.multiprocessors * resident_blocks<Config>();
  Params params = {.call = call,
                   .activation = Activation(call.gate),
                   .scale = static_cast<float>(call.scale),
                   .norm_eps = static_cast<float>(call.layer.norm_eps),
                   .group = group,
                   .heads_per_block = heads_per_block,
                   .cluster_blocks = Config::kLayer ? cluster_heads * Config::kBlocksPerHead : 1,
                   .prefetching_rows = call.pdl ? std::min<int>(call.requests, resident / blocks_per_request) : 0};

  cudaLaunchAttribute attributes[2];
  unsigned count = 0;
  if (call.pdl) {
    attributes[count] = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (params.cluster_blocks > 1) {
    attributes[count] = {.id = cudaLaunchAttributeClusterDimension};
    attributes[count++].val.clusterDim = {static_cast<unsigned>(params.cluster_blocks), 1, 1};
  }
  const cudaLaunchConfig_t config = {
      .gridDim = dim3(blocks_per_request, std::min<int>(call.requests, kMaxGridY), (call.requests - 1) / kMaxGridY + 1),
      .blockDim = dim3(Config::kThreads),
      .dynamicSmemBytes = sizeof(Staging<Config>) + call.ring.capacity * sizeof(Entry),
      .stream = stream,
      .attrs = attributes,
      .numAttrs = count};
  void* arguments[] = {&params};
  cudaError_t error = cudaSuccess;
  if constexpr (Config::kWholeHead) {
    constexpr int kMostBytes = sizeof(Staging<Config>) + Config::kRing * kMaxRingCapacity * sizeof(Entry);
    error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMostBytes);
  }
  if (error == cudaSuccess) error = cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), arguments);
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

template <int kGroups, int kDepth, bool kRing = false>
using Built = Config<PLA_STORED, PLA_KEYS_LAST, PLA_LAYER, kGroups, kDepth, kRing>;

template <typename Config, typename... Others>
const char* launch_step(const DecodeArguments& call, cudaStream_t stream) {
  if (call.warpgroups == Config::kGroups && call.depth == Config::kDepth) return launch<Config>(step_kernel<Config>, call, stream);
  if constexpr (sizeof...(Others) > 0) return launch_step<Others...>(call, stream);
  else return "there is no kernel with these warpgroups and this depth";
}

}  // namespace pla::decode

// Launches on the current device. Returns null, or what went wrong.
extern "C" __attribute__((visibility("default"))) const char* pla_launch(const pla::DecodeArguments* call,
                                                                         cudaStream_t stream) {
  using namespace pla::decode;
  if (call->requests == 0) return nullptr;
#if !PLA_LAYER
  if (!call->q.data) return launch<Built<4, 1, true>>(flush_kernel<Built<4, 1, true>>, *call, stream);
#endif
  if (call->ring.capacity) return launch_step<Built<1, 4, true>, Built<2, 2, true>, Built<4, 1, true>>(*call, stream);
  return launch_step<Built<1, 1>, Built<1, 2>, Built<2, 1>, Built<1, 4>, Built<2, 2>, Built<4, 1>>(*call, stream);
}
