// The activations of raw gates, in fp32.
#pragma once

#include "common/arguments.h"

namespace pla {

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kNormEpsilon = 1e-6f;

__device__ __forceinline__ float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }

// A Gate's numbers in fp32. The host converts them, as fp64 arithmetic is slow on the device.
struct Activation {
  GateKind kind;
  float lower_bound, softplus_beta, softplus_threshold, beta_scale;

  explicit Activation(const Gate& gate)
      : kind(gate.kind),
        lower_bound(gate.lower_bound),
        softplus_beta(gate.softplus_beta),
        softplus_threshold(gate.softplus_threshold),
        beta_scale(gate.beta_scale) {}

  // `rate` is exp(A_log).
  __device__ __forceinline__ float log_decay(float g, float rate, float dt_bias) const {
    if (kind == kActivated) return g;
    const float x = g + dt_bias;
    if (kind == kBounded) return lower_bound * sigmoid(rate * x);
    const float y = softplus_beta * x;
    // log1p keeps a slow decay's relative precision, and this form cannot overflow under any threshold.
    const float softplus = fmaxf(y, 0.0f) + log1pf(__expf(-fabsf(y)));
    return -rate * (y > softplus_threshold ? x : __fdividef(softplus, softplus_beta));
  }

  __device__ __forceinline__ float beta(float b) const { return kind == kActivated ? b : beta_scale * sigmoid(b); }
};

}  // namespace pla
