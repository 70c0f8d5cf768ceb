// The gated RMSNorm behind the recurrence. A head's outputs gather in its first block, where the warp of the gates
// normalises them all, so the order of the sum does not depend on how the head was split.
#pragma once

#include "decode/operands.cuh"

namespace pla::decode {

// weight * activation(gate), which does not have to wait for the state.
template <typename Config>
class NormFactors {
  using Params = typename Config::Params;

 public:
  __device__ __forceinline__ void fetch(const Params& params, const Place& place) {
    const auto& weight = params.layer.norm_weight;
    const auto& gate = params.layer.norm_gate;
    weight_.fetch(weight.at(first_channel()), weight.stride[0], weight.dtype);
    gate_.fetch(gate.at(place.request, place.head, first_channel()), gate.stride[2], gate.dtype);
  }

  __device__ __forceinline__ void publish(const Params& params, Shared<Config>& shared) const {
    Quad gate = gate_.decode(params.layer.norm_gate.dtype);
#pragma unroll
    for (float& x : gate.at) x = __fmul_rn(sigmoid(x), params.layer.norm_silu ? x : 1.0f);
    shared.norm.factors.quad() = weight_.decode(params.layer.norm_weight.dtype) * gate;
  }

 private:
  RawQuad<false> weight_;
  RawQuad<Config::kUsual> gate_;
};

// Before the cluster's barrier.
template <typename Config>
__device__ __forceinline__ void set_up_gathering(Shared<Config>& shared, const Place& place) {
  if (Config::kWholeHead || place.warp || place.part_of_head) return;
  if (lane_index() == 0) shared.norm.output_arrived.init(1);
  ptx::fence_barrier_init();
}

// After the cluster's barrier.
template <typename Config>
__device__ __forceinline__ void gather_output(Shared<Config>& shared, const Place& place, int row, float output) {
  if constexpr (Config::kWholeHead) {
    shared.output.at[row] = output;
  } else {
    // A cluster is one row of the grid, so blockIdx.x is a block's rank.
    ptx::send(blockIdx.x - place.part_of_head, shared.output.at[row], output, shared.norm.output_arrived);
  }
}

// Called by a warp that has a head's outputs.
template <typename Config>
__device__ __forceinline__ Quad normalized(const typename Config::Params& params, Shared<Config>& shared,
                                           const Quad& output) {
  const Quad factors = shared.norm.factors.quad();
  const float inverse_rms = rsqrtf(fmaf(warp_dot(output, output), 1.0f / kHeadDim, params.layer.norm_eps));
  return output * repeated(inverse_rms) * factors;
}

template <typename Config>
__device__ __forceinline__ void store_output_quad(const typename Config::Params& params, const Place& place,
                                                  const Quad& output) {
  const auto& out = params.out;
  store_quad<Config::kUsual>(out.at(place.request, place.head, first_channel()), out.stride[2], out.dtype, output);
}

// Called by the whole block, once it has sent its outputs.
template <typename Config>
__device__ __forceinline__ void write_normalized(const typename Config::Params& params, Shared<Config>& shared,
                                                 const Place& place) {
  if constexpr (Config::kWholeHead) __syncthreads();
  if (place.warp != kGates || place.part_of_head) return;
  if constexpr (!Config::kWholeHead) {
    ptx::Barrier& arrived = shared.norm.output_arrived;
    if (lane_index() == 0) arrived.expect_bytes(sizeof(shared.output));
    arrived.arrive_as_warp();
    arrived.wait(0);
  }
  store_output_quad<Config>(params, place, normalized(params, shared, Quad(shared.output.quad())));
}

}  // namespace pla::decode
