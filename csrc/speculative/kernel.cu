// Speculative decoding for Hopper: verify in all its forms, and commit, for all three rules. K = V = 128.
//
// A block of four warps has one head, which one bulk copy brings into shared memory while the operands are prepared.
// All arithmetic is fp32. Verify then goes through
//
//   fold      S = S after the accepted records, stored and kept as it was rounded     replay.cuh; all that commit does
//   project   S k and S q for four tokens at a time, a row to a thread                head.cuh
//   solve     each token's u and o, from those and its overlaps with its ancestors    overlaps.cuh
//   save      S = S * exp(g) + outer(u, k) for each token, if its state is wanted     verify.cuh
//
// so the state is read once, and a tree costs no more than a chain unless its states are saved. A chain that saves
// its states to a k-last pool has a kernel of its own, which starts storing sooner: chain.cuh.
//
// Who waits for whom. Blocks share nothing that is written: a head's records belong to its block, which meets between
// reading the old ones and writing the new. For each four tokens it meets when their keys and decays are in shared
// memory, when their probes are, and for the norm. The convolution's state belongs to several heads, so the
// convolution is a kernel of its own in front, which leaves q, k and v in fp32. Keys that several heads
// share in the records are only read by a folded verify, and a kernel behind it writes the new ones.
//
// This file is built once for each PLA_STORED and PLA_KEYS_LAST.

#include <cuda_runtime.h>

#include "common/shared_limit.cuh"
#include "ptx/launch.cuh"
#include "speculative/chain.cuh"
#include "speculative/commit.cuh"
#include "speculative/keys.cuh"
#include "speculative/verify.cuh"

namespace pla::speculative {

// As many as shared memory holds of fp32 heads, and as registers allow of others.
constexpr int kResidentBlocks = sizeof(Stored) == 4 ? 3 : 4;

__global__ __launch_bounds__(kThreads, kResidentBlocks) void verify_kernel(const __grid_constant__ Params params) {
  __shared__ ptx::Barrier state_arrived;
  __shared__ Quad warp_squares[kGroup];
  set_up_arrival(state_arrived);
  ptx::wait_for_earlier_kernels();
  verify_head(params, state_arrived, warp_squares);
}

__global__ __launch_bounds__(kThreads, 5) void chain_kernel(const __grid_constant__ Params params) {
  __shared__ ptx::Barrier state_arrived;
  set_up_arrival(state_arrived);
  ptx::wait_for_earlier_kernels();
  if constexpr (kKeysLast) verify_band(params, state_arrived);
}

__global__ __launch_bounds__(kThreads, kResidentBlocks) void commit_kernel(const __grid_constant__ Params params) {
  __shared__ ptx::Barrier state_arrived;
  set_up_arrival(state_arrived);
  commit_head(params, state_arrived);
}

__global__ __launch_bounds__(kThreads) void conv_kernel(const __grid_constant__ Params params) {
  ptx::wait_for_earlier_kernels();
  ptx::release_dependents();
  convolve_head(params);
}

__global__ __launch_bounds__(kThreads) void keys_kernel(const __grid_constant__ Params params) {
  ptx::wait_for_earlier_kernels();
  ptx::release_dependents();
  record_shared_keys(params);
}

inline cudaError_t launch(void (*kernel)(Params), Params& params, int blocks_per_request, int shared_bytes,
                          cudaStream_t stream, int bands = 1) {
  const SpeculativeArguments& call = params.call;
  const int64_t blocks = int64_t{call.requests} * blocks_per_request * bands;
  if (blocks > INT32_MAX) return cudaErrorInvalidConfiguration;
  params.blocks_per_request = blocks_per_request;
  cudaLaunchAttribute dependent = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  dependent.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {.gridDim = dim3(blocks, call.layers),
                                     .blockDim = dim3(kThreads),
                                     .dynamicSmemBytes = static_cast<size_t>(shared_bytes),
                                     .stream = stream,
                                     .attrs = &dependent,
                                     .numAttrs = call.pdl ? 1u : 0u};
  void* arguments[] = {&params};
  return cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), arguments);
}

inline void take_inputs_from(const View<2>& convolved, Drafts& drafts) {
  float* first = static_cast<float*>(convolved.data);
  for (View<3>* part : {&drafts.q, &drafts.k, &drafts.v}) {
    *part = {first, kFloat32, {convolved.stride[0], kHeadDim * sizeof(float), sizeof(float)}};
    first += drafts.heads * kHeadDim;
  }
}

inline cudaError_t run(const SpeculativeArguments& call, cudaStream_t stream) {
  constexpr int kMostBytes = 160 * 1024;  // 32 records of inputs take 134 KiB
  if (const cudaError_t error = raise_shared_memory_limit<kMostBytes, verify_kernel, chain_kernel, commit_kernel>())
    return error;
  Params params = make_params(call);
  const int conv_blocks = (call.conv.channels + kThreads - 1) / kThreads;
  if (call.is_commit) {
    const int blocks_per_request = call.state.data ? call.value_heads : std::max(conv_blocks, 1);
    return launch(commit_kernel, params, blocks_per_request, params.layout.bytes, stream);
  }
  if (conv_blocks) {
    const int shared_bytes = (kHistoryTaps + in_whole_groups(call.drafts.window)) * sizeof(Vector);
    if (const cudaError_t error = launch(conv_kernel, params, conv_blocks, shared_bytes, stream)) return error;
    take_inputs_from(params.call.conv.convolved, params.call.drafts);
  }
  if (is_saved_chain(call.drafts)) {
    const int shared_bytes = Band::kBytes + in_whole_groups(call.drafts.window) * sizeof(ChainToken);
    return launch(chain_kernel, params, call.value_heads, shared_bytes, stream, Band::kCount);
  }
  if (const cudaError_t error = launch(verify_kernel, params, call.value_heads, params.layout.bytes, stream))
    return error;
  return params.defers_keys ? launch(keys_kernel, params, call.drafts.heads, 0, stream) : cudaSuccess;
}

}  // namespace pla::speculative

// Launches on the current device, for at least one request. Returns null, or what went wrong.
extern "C" __attribute__((visibility("default"))) const char* pla_launch(const pla::SpeculativeArguments* call,
                                                                         cudaStream_t stream) {
  const cudaError_t error = pla::speculative::run(*call, stream);
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}
