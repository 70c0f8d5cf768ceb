// KDA's gates for some tokens of a head, four channels to a lane.
#pragma once

#include "common/quads.cuh"
#include "prefill/params.cuh"

namespace pla::prefill {

// Once they are activated, a token's log decay in base 2 is this times its entry.
__device__ __forceinline__ float gate_unit(const Activation& activation) {
  return activation.kind == kBounded ? kLog2E * activation.lower_bound : kLog2E;
}

template <int kTokens>
struct ChannelGates {
  Quad tokens[kTokens];
  float unit;

  ChannelGates() = default;
  __device__ __forceinline__ explicit ChannelGates(const Quad& only) : tokens{only} {}

  // `read(t, Four{})` gives the lane's channels of token t: a Quad of floats, or a uint2 of pairs.
  __device__ __forceinline__ ChannelGates(DType dtype, auto read) {
    if (dtype == kFloat32) {
#pragma unroll
      for (int t = 0; t < kTokens; ++t) tokens[t] = read(t, Quad{});
      return;
    }
    uint2 pairs[kTokens];
#pragma unroll
    for (int t = 0; t < kTokens; ++t) pairs[t] = read(t, uint2{});
    if (dtype == kBFloat16) widen<nv_bfloat16>(pairs);
    else widen<half>(pairs);
  }

  // `rate` is exp(A_log).
  __device__ __forceinline__ void activate(Activation activation, float rate, const Quad& bias) {
    unit = gate_unit(activation);
    if (activation.kind == kBounded) {
      const float slope = -kLog2E * rate;
      replace(
          [&](float g, int, int c) { return ptx::reciprocal(1.0f + ptx::exp2(fmaf(g, slope, bias.at[c] * slope))); });
    } else if (activation.kind == kSoftplus) {
      activation.kind = kSoftplus;  // a constant, so that the loop has no branch
      replace([&](float g, int, int c) { return activation.log_decay(g, rate, bias.at[c]); });
    }
  }

  __device__ __forceinline__ void replace(auto convert) {
#pragma unroll
    for (int i = 0; i < kTokens * kLaneChannels; ++i)
      tokens[i / 4].at[i % 4] = convert(tokens[i / 4].at[i % 4], i / 4, i % 4);
  }

  __device__ __forceinline__ Quad sum() const {
    Quad sum = tokens[0];
#pragma unroll
    for (int t = 1; t < kTokens; ++t) sum = sum + tokens[t];
    return sum;
  }

  // The standard deviation about each channel's mean.
  __device__ __forceinline__ float spread(const Quad& mean) const {
    float squares = 0.0f;
#pragma unroll
    for (int i = 0; i < kTokens * kLaneChannels; ++i) {
      const float deviation = tokens[i / 4].at[i % 4] - mean.at[i % 4];
      squares = fmaf(deviation, deviation, squares);
    }
    return squares * ptx::rsqrt(fmaf(squares, (kTokens - 1) * kLaneChannels, 1e-30f));
  }

  __device__ __forceinline__ Quad log_decay() const { return sum() * repeated(unit); }

 private:
  template <typename Stored>
  __device__ __forceinline__ void widen(const uint2 (&pairs)[kTokens]) {
#pragma unroll
    for (int t = 0; t < kTokens; ++t) tokens[t] = unpack_quad<Stored>(pairs[t]);
  }
};

using StripGates = ChannelGates<kStrip>;

}  // namespace pla::prefill
