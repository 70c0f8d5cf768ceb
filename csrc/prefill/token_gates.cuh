// Gates with one decay for each token, as the load role reads, activates and sums them.
#pragma once

#include "prefill/params.cuh"

namespace pla::prefill {

// Any decay below this is zero in fp32. The floor keeps -inf out of the differences of running sums.
constexpr float kLogDecayFloor = -128.0f;

// The gates of a lane's two neighbouring tokens, fetched a chunk before they are activated.
template <bool kHasBeta>
class ChunkGates {
 public:
  // Once for each job, which has `tokens` from `token` on. This and advance() fetch a chunk.
  __device__ __forceinline__ void open(const Params& params, int token, int tokens, int head) {
    const PrefillArguments& call = params.call;
    token_ = token + 2 * lane_index();
    present_ = tokens - 2 * lane_index();
    g_address_ = static_cast<const char*>(float_address(call.g, offset_of(call.g, 0, head, 0)));
    if constexpr (kHasBeta) {
      beta_address_ = static_cast<const char*>(float_address(call.beta, offset_of(call.beta, 0, head)));
      if (call.gate.kind != kActivated) {
        a_log_ = fetch_scalar(call.gate.a_log, head);
        dt_bias_ = fetch_scalar(call.gate.dt_bias, head, 0);
      }
    }
    fetch(params);
  }

  __device__ __forceinline__ void advance(const Params& params, int tokens) {
    present_ -= tokens;
    token_ += tokens;
    fetch(params);
  }

  __device__ __forceinline__ void publish(const Params& params, Coefficients& coefficients) const;

 private:
  const char *g_address_ = nullptr, *beta_address_ = nullptr;  // of the head's token 0
  RawScalar g_[2] = {}, beta_[2] = {}, a_log_ = {}, dt_bias_ = {};
  uint32_t token_ = 0;  // this lane's first
  int present_ = 0;     // tokens of the job, from that one on

  __device__ __forceinline__ void fetch(const Params& params) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      g_[i].fetch_if(i < present_, g_address_ + (token_ + i) * params.g_token_bytes, params.call.g.dtype);
      if constexpr (kHasBeta)
        beta_[i].fetch_if(i < present_, beta_address_ + (token_ + i) * params.beta_token_bytes, params.call.beta.dtype);
    }
  }
};

template <bool kHasBeta>
__device__ __forceinline__ void ChunkGates<kHasBeta>::publish(const Params& params, Coefficients& coefficients) const {
  const PrefillArguments& call = params.call;
  const int lane = lane_index();
  float log_decay[2] = {g_[0].decode(call.g.dtype), g_[1].decode(call.g.dtype)};
  float beta[2] = {beta_[0].decode(call.beta.dtype), beta_[1].decode(call.beta.dtype)};
  if constexpr (!kHasBeta) {
    beta[0] = beta[1] = 1.0f;
  } else if (params.activation.kind != kActivated) {
    const float rate = fast_exp(a_log_.decode(call.gate.a_log.dtype));
    const float dt_bias = dt_bias_.decode(call.gate.dt_bias.dtype);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      log_decay[i] = params.activation.log_decay(log_decay[i], rate, dt_bias);
      beta[i] = params.activation.beta(beta[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float g = kLog2E * log_decay[i];
    log_decay[i] = i >= present_ ? 0.0f : g < kLogDecayFloor ? kLogDecayFloor : g;  // NaN passes, unlike in fmaxf
    (&coefficients.value[2 * lane])[i] = i < present_ ? beta[i] : 0.0f;
  }
  const float sum = running_sum(log_decay[0] + log_decay[1]);
  const float before = __shfl_up_sync(kAllLanes, sum, 1);
  reinterpret_cast<float2&>(coefficients.log_decay[2 * lane]) = {(lane ? before : 0.0f) + log_decay[0], sum};
}

}  // namespace pla::prefill
