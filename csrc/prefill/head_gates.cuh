// A value head's decays, read straight from global memory in order to plan with them.
#pragma once

#include "prefill/channel_gates.cuh"

namespace pla::prefill {

// Tokens that have decayed by this many powers of two weigh less than fp32's rounding.
constexpr float kForgottenBits = 24.0f;

// NaN forgets all. The check of the warm-up finds it.
__device__ __forceinline__ float bits_of(float log_decay) { return fminf(-log_decay, kForgottenBits); }

__device__ __forceinline__ void prefetch_channel_gates(const PrefillArguments& call, int token, int head) {
  const char* const row = static_cast<char*>(float_address(call.g, offset_of(call.g, token, head, 0)));
#pragma unroll 1
  for (int offset = 0; offset < kHeadDim * float_bytes(call.g.dtype); offset += ptx::kPrefetchBytes)
    ptx::prefetch_l2(row + offset);
}

// For KDA a lane has four channels of a token, and else one token.
template <Rule kRule>
class HeadGates {
 public:
  static constexpr int kChannels = kRule == kKda ? kLaneChannels : 1;

  __device__ __forceinline__ HeadGates(const Params& params, int head) : params_(params), head_(head) {
    const Gate& gate = params.call.gate;
    if (gate.kind == kActivated) return;
    a_log_ = fetch_scalar(gate.a_log, head);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) dt_bias_[c] = fetch_scalar(gate.dt_bias, head, channel() + c);
  }

  // The bits that each channel decays by at kTokens tokens, `spacing` apart. With kRough, KDA's are kTokens times those
  // at one raw gate, which takes a fraction of the work. That lies above their mean, as both activations are convex
  // where the decay is slow.
  template <int kTokens, bool kRough = false>
  __device__ __forceinline__ void measure(float (&bits)[kChannels], int first, uint32_t spacing) const {
    const PrefillArguments& call = params_.call;
    const char* const start = static_cast<char*>(float_address(call.g, offset_of(call.g, first, head_, channel())));
    const int64_t step = spacing * params_.g_token_bytes;
    const auto rate = [&] { return fast_exp(a_log_.decode(call.gate.a_log.dtype)); };
    const auto bias = [&](int c) { return dt_bias_[c].decode(call.gate.dt_bias.dtype); };
    if constexpr (kRule == kKda) {
      ChannelGates<kTokens> gates(
          call.g.dtype, [&]<typename Four>(int t, Four) { return *reinterpret_cast<const Four*>(start + t * step); });
      const auto activated = [&](auto& raw) {
        raw.activate(params_.activation, rate(), {bias(0), bias(1), bias(2), bias(3)});
        return raw.log_decay();
      };
      Quad sum;
      if constexpr (kRough) {
        const Quad mean = gates.sum() * repeated(1.0f / kTokens);
        // Capped, or one channel's outlier would hide that its neighbours are slow.
        const float lean = params_.activation.kind == kActivated ? 0.0f : fminf(0.75f * gates.spread(mean), 1.5f);
        ChannelGates<1> typical(mean + repeated(lean));
        sum = activated(typical);
      } else {
        sum = activated(gates);
      }
#pragma unroll
      for (int c = 0; c < kChannels; ++c) bits[c] = bits_of(sum.at[c]) * (kRough ? kTokens : 1);
    } else {
      uint32_t raw[kTokens];
      if (call.g.dtype == kFloat32) {
#pragma unroll
        for (int t = 0; t < kTokens; ++t) raw[t] = *reinterpret_cast<const uint32_t*>(start + t * step);
      } else {
#pragma unroll
        for (int t = 0; t < kTokens; ++t) raw[t] = *reinterpret_cast<const uint16_t*>(start + t * step);
      }
      float g[kTokens];
#pragma unroll
      for (int t = 0; t < kTokens; ++t) g[t] = RawScalar{raw[t], raw[t]}.decode(call.g.dtype);
      if (params_.activation.kind != kActivated) {
        // Rotated through a few at a time, which takes a fraction of the code.
        constexpr int kStep = kTokens < 4 ? kTokens : 4;
#pragma unroll 1
        for (int done = 0; done < kTokens; done += kStep) {
          float activated[kStep];
#pragma unroll
          for (int t = 0; t < kStep; ++t) activated[t] = params_.activation.log_decay(g[t], rate(), bias(0));
#pragma unroll
          for (int t = 0; t < kTokens; ++t) g[t] = t + kStep < kTokens ? g[t + kStep] : activated[t % kStep];
        }
      }
      bits[0] = 0.0f;
#pragma unroll
      for (int t = 0; t < kTokens; ++t) bits[0] += bits_of(kLog2E * g[t]);
    }
  }

  // The same for neighbouring tokens. KDA's go a few at a time, which takes a quarter of the code.
  template <int kTokens>
  __device__ __forceinline__ void measure_run(float (&bits)[kChannels], int first) const {
    constexpr int kStep = kRule == kKda ? 4 : kTokens;
    if (kRule == kKda && lane_index() < kTokens) prefetch_channel_gates(params_.call, first + lane_index(), head_);
#pragma unroll
    for (float& sum : bits) sum = 0.0f;
#pragma unroll 1
    for (int done = 0; done < kTokens; done += kStep) {
      float part[kChannels];
      measure<kStep>(part, first + done, 1);
#pragma unroll
      for (int c = 0; c < kChannels; ++c) bits[c] += part[c];
    }
  }

 private:
  const Params& params_;
  int head_;
  RawScalar a_log_ = {}, dt_bias_[kChannels] = {};

  __device__ __forceinline__ static int channel() { return kRule == kKda ? first_channel() : 0; }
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
