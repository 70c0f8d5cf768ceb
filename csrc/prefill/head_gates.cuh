// A value head's decays, read straight from global memory in order to plan with them.
#pragma once

#include "common/quads.cuh"
#include "prefill/params.cuh"

namespace pla::prefill {

// Tokens that have decayed by this many powers of two weigh less than fp32's rounding.
constexpr float kForgottenBits = 24.0f;

// For KDA a lane has four channels of a token, and else one token.
template <Rule kRule>
class HeadGates {
 public:
  static constexpr int kChannels = kRule == kKda ? kLaneChannels : 1;

  __device__ __forceinline__ HeadGates(const Params& params, int head) : params_(params), head_(head) {
    const Gate& gate = params.call.gate;
    if (gate.kind == kActivated) return;
    a_log_ = fetch_float(gate.a_log, offset_of(gate.a_log, head));
#pragma unroll
    for (int c = 0; c < kChannels; ++c)
      dt_bias_[c] = fetch_float(gate.dt_bias, offset_of(gate.dt_bias, head, channel() + c));
  }

  // Adds the bits that each channel decays by at token(0) to token(count - 1).
  template <int kMostTokens>
  __device__ __forceinline__ void add_bits(float (&bits)[kChannels], auto token, int count = kMostTokens) const {
    const PrefillArguments& call = params_.call;
    uint4 raw[kMostTokens] = {};
#pragma unroll
    for (int i = 0; i < kMostTokens; ++i) {
      if (i < count) raw[i] = fetch(token(i));
    }
    const float rate = fast_exp(decode_float(a_log_, call.gate.a_log.dtype));
    // Rolled up, since it runs once and every instruction is a miss in the cache.
#pragma unroll 1
    for (int left = count; left > 0; --left) {
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        const float dt_bias = decode_float(dt_bias_[c], call.gate.dt_bias.dtype);
        const float own = -kLog2E * params_.activation.log_decay(decode(raw[0], c), rate, dt_bias);
        bits[c] += fminf(own, kForgottenBits);  // NaN forgets, and the check of the warm-up finds it
      }
#pragma unroll
      for (int i = 1; i < kMostTokens; ++i) raw[i - 1] = raw[i];
    }
  }

 private:
  const Params& params_;
  int head_;
  uint32_t a_log_ = 0, dt_bias_[kChannels] = {};

  __device__ __forceinline__ static int channel() { return kRule == kKda ? first_channel() : 0; }

  __device__ __forceinline__ uint4 fetch(int token) const {
    const View<3>& g = params_.call.g;
    const int64_t offset = offset_of(g, token, head_, channel());
    if constexpr (kRule != kKda) return {fetch_float(g, offset)};
    if (g.dtype == kFloat32) return *static_cast<const uint4*>(float_address(g, offset));
    const uint2 pairs = *static_cast<const uint2*>(float_address(g, offset));
    return {pairs.x, pairs.y};
  }

  __device__ __forceinline__ float decode(uint4 raw, int c) const {
    const DType dtype = params_.call.g.dtype;
    const uint32_t words[] = {raw.x, raw.y, raw.z, raw.w};
    if (dtype == kFloat32) return __uint_as_float(words[c]);
    return decode_float(words[c / 2] >> c % 2 * 16, dtype);
  }
};

// The least of the lanes' channels. Negative sums, which no valid gate gives, count as zero.
template <int kChannels>
__device__ __forceinline__ float least_bits(const float (&bits)[kChannels]) {
  float least = bits[0];
#pragma unroll
  for (int c = 1; c < kChannels; ++c) least = fminf(least, bits[c]);
  return __int_as_float(max(__reduce_min_sync(kAllLanes, __float_as_int(least)), 0));
}

}  // namespace pla::prefill
