// The kernels of one call. Each may start early, and waits for the one before by itself.
#pragma once

#include "common/driver.cuh"
#include "common/shared_limit.cuh"
#include "prefill/params.cuh"

namespace pla::prefill {

// It calls the driver itself, which saves the host about half a microsecond on each of up to five launches.
class Chain {
 public:
  cudaError_t error = cudaSuccess;

  Chain(Params& params, cudaStream_t stream) : params_(params), stream_(stream) {}

  template <auto kKernel, unsigned kSharedBytes = 0>
  void launch(unsigned blocks, unsigned threads, unsigned cluster_blocks = 1) {
    static_assert(kSharedBytes <= 227 * 1024);
    static std::atomic<cudaKernel_t> handle;  // serves every device
    cudaKernel_t kernel = handle;
    if (!error && !kernel && !(error = cudaGetKernel(&kernel, kKernel))) handle = kernel;
    if (!error && kSharedBytes) error = raise_shared_memory_limit<kSharedBytes, kKernel>();
    static const auto launch_kernel = driver_function<decltype(cuLaunchKernelEx)>("cuLaunchKernelEx");
    if (!error && !launch_kernel) error = cudaErrorInsufficientDriver;
    if (error) return;

    CUlaunchAttribute attributes[] = {{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION},
                                      {.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION}};
    attributes[0].value.programmaticStreamSerializationAllowed = 1;
    attributes[1].value.clusterDim = {cluster_blocks, 1, 1};
    const unsigned count = cluster_blocks > 1 ? 2 : 1;
    const CUlaunchConfig config = {blocks, 1, 1, threads, 1, 1, kSharedBytes, stream_, attributes, count};
    void* arguments[] = {&params_};
    // The runtime numbers its errors as the driver does.
    error = static_cast<cudaError_t>(launch_kernel(&config, reinterpret_cast<CUfunction>(kernel), arguments, nullptr));
  }

 private:
  Params& params_;
  cudaStream_t stream_;
};

}  // namespace pla::prefill
