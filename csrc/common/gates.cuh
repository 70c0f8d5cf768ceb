// The activations of raw gates, in fp32.
#pragma once

#include "common/arguments.h"
#include "ptx/math.cuh"

namespace pla {

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kNormEpsilon = 1e-6f;

__device__ __forceinline__ float fast_exp(float x) { return ptx::exp2(x * kLog2E); }
__device__ __forceinline__ float sigmoid(float x) { return ptx::reciprocal(1.0f + fast_exp(-x)); }

// For x in [0, 1], by the series of 2 atanh(x / (2 + x)). log(1 + x) would round a slow decay away.
__device__ __forceinline__ float log1p_of_fraction(float x) {
  const float s = x * ptx::reciprocal(2.0f + x);
  float series = 2.0f / 13;
#pragma unroll
  for (int n = 11; n > 0; n -= 2) series = fmaf(series, s * s, 2.0f / n);
  return s * series;
}

// A Gate's numbers in fp32. The host converts them, as fp64 arithmetic is slow on the device.
struct Activation {
  GateKind kind;
  float lower_bound, softplus_beta, softplus_threshold, beta_scale, softplus_scale;

  explicit Activation(const Gate& gate)
      : kind(gate.kind),
        lower_bound(gate.lower_bound),
        softplus_beta(gate.softplus_beta),
        softplus_threshold(gate.softplus_threshold),
        beta_scale(gate.beta_scale),
        softplus_scale(kind == kSoftplus ? 1.0 / gate.softplus_beta : 0.0) {}

  // `rate` is exp(A_log).
  __device__ __forceinline__ float log_decay(float g, float rate, float dt_bias) const {
    if (kind == kActivated) return g;
    const float x = g + dt_bias;
    if (kind == kBounded) return lower_bound * sigmoid(rate * x);
    const float y = softplus_beta * x;
    // This form cannot overflow under any threshold.
    const float softplus = fmaxf(y, 0.0f) + log1p_of_fraction(fast_exp(-fabsf(y)));
    return -rate * (y > softplus_threshold ? x : softplus * softplus_scale);
  }

  __device__ __forceinline__ float beta(float b) const { return kind == kActivated ? b : beta_scale * sigmoid(b); }
};

}  // namespace pla
