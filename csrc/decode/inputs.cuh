// The work in front of the recurrence. Four warps prepare q, k, v and the gates, one each, four channels to a lane.
//
// A role fetches what needs no slot, then what does, and publishes its results in shared memory.
#pragma once

#include "decode/conv.cuh"
#include "decode/norm.cuh"

namespace pla::decode {

// What a layer step keeps of q, k or v until it may overwrite the convolution's history.
template <bool kUsual>
struct Window {
  RawQuad<kUsual> newest;
  History<kUsual> history;
};

template <typename Config>
class Projection {
  using Params = typename Config::Params;

 public:
  __device__ __forceinline__ explicit Projection(Window<Config::kUsual>& window) : window_(window) {}

  __device__ __forceinline__ void fetch(const Params& params, const Place& place) {
    const auto& source = params.projections[place.warp];
    const uint32_t head = place.warp == kValue ? place.head : place.key_head;
    window_.newest.fetch(source.at(place.request, head, first_channel()), source.stride[2], params.out.dtype);
    if constexpr (Config::kLayer) filter_.fetch(params, place);
  }

  __device__ __forceinline__ void fetch_from_row(const Params& params, const Place& place) {
    if constexpr (Config::kLayer) window_.history.fetch(params.layer, place, conv_channel(params, place));
  }

  __device__ __forceinline__ void publish(const Params& params, const Place& place, Shared<Config>& shared) const {
    Quad x = window_.newest.decode(params.out.dtype);
    if constexpr (Config::kLayer) x = filter_.apply(params.layer, window_.history, x);
    const float inverse_length = ptx::rsqrt(warp_dot(x, x) + kNormEpsilon);
    shared.vector[place.warp].quad() = x * repeated(params.normalize_qk && place.warp != kValue ? inverse_length : 1);
  }

 private:
  Window<Config::kUsual>& window_;
  Filter<Config::kUsual> filter_;
};

// Activation::log_decay without its branches, so that the work on a lane's channels interleaves.
__device__ __forceinline__ float log_decay(const Activation& gate, float g, float rate, float dt_bias) {
  const float x = g + dt_bias, y = __fmul_rn(gate.softplus_beta, x);
  const float power = fast_exp(gate.kind == kBounded ? -rate * x : -fabsf(y));
  const float bounded = gate.lower_bound * ptx::reciprocal(1.0f + power);
  const float softplus = (fmaxf(y, 0.0f) + log1p_of_fraction(power)) * gate.softplus_scale;
  const float unbounded = -rate * ptx::select(y > gate.softplus_threshold, x, softplus);
  return ptx::select(gate.kind == kActivated, g, ptx::select(gate.kind == kBounded, bounded, unbounded));
}

// The decay and beta, and the factors of a layer step's norm. A lane has one decay, or one for each of its channels.
template <typename Config, int kDecays>
class Gates {
  using Params = typename Config::Params;

 public:
  __device__ __forceinline__ void fetch(const Params& params, const Place& place) {
    a_log_.fetch(params.a_log.at(place.head), params.a_log.dtype);
    beta_.fetch(params.beta.at(place.request, place.head), params.beta.dtype);
    char *g = params.g.at(place.request, place.head), *dt_bias = params.dt_bias.at(place.head);
#pragma unroll
    for (int i = 0; i < kDecays; ++i) {
      const uint32_t channel = first_channel() + i;
      g_[i].fetch(kDecays == 1 ? g : ptx::advance(g, channel, params.g.stride[2]), params.g.dtype);
      dt_bias_[i].fetch(kDecays == 1 ? dt_bias : ptx::advance(dt_bias, channel, params.dt_bias.stride[1]),
                        params.dt_bias.dtype);
    }
    if constexpr (Config::kLayer) norm_.fetch(params, place);
  }

  __device__ __forceinline__ void fetch_from_row(const Params&, const Place&) {}

  __device__ __forceinline__ void publish(const Params& params, const Place&, Shared<Config>& shared) const {
    const float rate = fast_exp(a_log_.decode(params.a_log.dtype));
    Quad decay;
#pragma unroll
    for (int i = 0; i < kDecays; ++i) {
      const float g = g_[i].decode(params.g.dtype), dt_bias = dt_bias_[i].decode(params.dt_bias.dtype);
      decay.at[i] = expf(log_decay(params.activation, g, rate, dt_bias));
    }
    shared.decay.quad() = kDecays == 1 ? repeated(decay.at[0]) : decay;
    const float beta = beta_.decode(params.beta.dtype);
    shared.beta = ptx::select(params.activation.kind == kActivated, beta, params.activation.beta_scale * sigmoid(beta));
    if constexpr (Config::kLayer) norm_.publish(params, shared);
  }

 private:
  RawScalar a_log_, beta_, g_[kDecays], dt_bias_[kDecays];
  NormFactors<Config> norm_;
};

// The role of any other warp.
struct NoInput {
  __device__ __forceinline__ void fetch(const auto&...) {}
  __device__ __forceinline__ void fetch_from_row(const auto&...) {}
  __device__ __forceinline__ void publish(const auto&...) {}
};

}  // namespace pla::decode
