// Gates with one decay for each token, as the load role reads, activates and sums them.
#pragma once

#include "prefill/params.cuh"

namespace pla::prefill {

// Any decay below this is zero in fp32. The floor keeps -inf out of the differences of running sums.
constexpr float kLogDecayFloor = -128.0f;

// The gates of a lane's two neighbouring tokens, fetched before a stage is free and activated after.
template <bool kHasBeta>
class ChunkGates {
 public:
  // Once for each sequence and head.
  __device__ __forceinline__ void open(const PrefillArguments& call, int token, int head) {
    g_address_ = static_cast<const char*>(float_address(call.g, offset_of(call.g, token + 2 * lane_index(), head, 0)));
    if constexpr (!kHasBeta) return;
    beta_address_ =
        static_cast<const char*>(float_address(call.beta, offset_of(call.beta, token + 2 * lane_index(), head)));
    if (call.gate.kind == kActivated) return;
    a_log_ = fetch_scalar(call.gate.a_log, head);
    dt_bias_ = fetch_scalar(call.gate.dt_bias, head, 0);
  }

  __device__ __forceinline__ void fetch(const Params& params, int tokens) {
    present_ = tokens - 2 * lane_index();
    fetch_pair(g_, g_address_, params.g_token_bytes, params.call.g.dtype);
    if constexpr (kHasBeta) fetch_pair(beta_, beta_address_, params.beta_token_bytes, params.call.beta.dtype);
  }

  __device__ __forceinline__ void advance(const Params& params) {
    g_address_ += kChunk * params.g_token_bytes;
    if constexpr (kHasBeta) beta_address_ += kChunk * params.beta_token_bytes;
  }

  __device__ __forceinline__ void publish(const Params& params, Coefficients& coefficients) const;

 private:
  const char *g_address_, *beta_address_;
  uint32_t g_[2] = {}, beta_[2] = {};
  RawScalar a_log_ = {}, dt_bias_ = {};
  int present_;

  // One branch for the type, since a load waits for any other that may write its register.
  __device__ __forceinline__ void fetch_pair(uint32_t (&pair)[2], const char* first, int64_t step, DType dtype) const {
    if (dtype == kFloat32) {
#pragma unroll
      for (int i = 0; i < 2; ++i) pair[i] = ptx::load_word_if(i < present_, first + i * step, 0);
    } else {
#pragma unroll
      for (int i = 0; i < 2; ++i) pair[i] = i < present_ ? ptx::load_half_word(first + i * step) : 0;
    }
  }
};

template <bool kHasBeta>
__device__ __forceinline__ void ChunkGates<kHasBeta>::publish(const Params& params, Coefficients& coefficients) const {
  const PrefillArguments& call = params.call;
  const int lane = lane_index();
  float log_decay[2] = {decode_float(g_[0], call.g.dtype), decode_float(g_[1], call.g.dtype)};
  float beta[2] = {decode_float(beta_[0], call.beta.dtype), decode_float(beta_[1], call.beta.dtype)};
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
