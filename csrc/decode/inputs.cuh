// The per-channel work in front of the recurrence: q, k and v with their convolution, and the gates.
//
// Each part is fetched as raw bits, so that all loads are in flight together with the state's, and published to
// shared memory later. A fetch with the policy Hint only prefetches the same addresses into L2.
#pragma once

#include "decode/block.cuh"

namespace pla::decode {

constexpr int kConvWidth = 4;

// The warpgroups take these parts in rotation.
enum Part { kQuery, kKey, kValue, kGates, kParts };

struct Load {
  template <int kRank>
  __device__ __forceinline__ static uint32_t fetch(const View<kRank>& view, int64_t offset) {
    return fetch_float(view, offset);
  }
};

struct Hint {
  template <int kRank>
  __device__ __forceinline__ static uint32_t fetch(const View<kRank>& view, int64_t offset) {
    ptx::prefetch_l2(float_address(view, offset));
    return 0;
  }
};

// One channel of q, k or v.
template <typename Config>
class Projection {
 public:
  template <typename Policy>
  __device__ __forceinline__ void fetch(const DecodeArguments& call, const Place& place, int part) {
    const int head = part == kValue ? place.head : place.key_head;
    const int channel = channel_index() + (part == kValue ? place.first_value : 0);
    x_ = Policy::fetch(source(call, part), offset_of(source(call, part), place.request, head, channel));
    if constexpr (Config::kLayer) {
      const LayerParts& layer = call.layer;
      conv_channel_ = (part * call.heads + head) * kHeadDim + channel;
      bias_ = layer.conv_bias.data ? Policy::fetch(layer.conv_bias, offset_of(layer.conv_bias, conv_channel_)) : 0;
#pragma unroll
      for (int tap = 0; tap < kConvWidth; ++tap) {
        weights_[tap] = Policy::fetch(layer.conv_weight, offset_of(layer.conv_weight, conv_channel_, tap));
      }
    }
  }

  template <typename Policy>
  __device__ __forceinline__ void fetch_history(const LayerParts& layer, const Place& place) {
#pragma unroll
    for (int tap = 0; tap < kConvWidth - 1; ++tap) {
      history_[tap] = Policy::fetch(layer.conv_state, offset_of(layer.conv_state, place.row, conv_channel_, tap));
    }
  }

  __device__ __forceinline__ void publish(const DecodeArguments& call, Shared<Config>& shared, int part) const {
    float x = decode_float(x_, call.q.dtype);
    if constexpr (Config::kLayer) {
      const LayerParts& layer = call.layer;
      float sum = decode_float(bias_, layer.conv_bias.dtype);
#pragma unroll
      for (int tap = 0; tap < kConvWidth; ++tap) {
        const float input = tap < kConvWidth - 1 ? decode_float(history_[tap], layer.conv_state.dtype) : x;
        sum = fmaf(decode_float(weights_[tap], layer.conv_weight.dtype), input, sum);
      }
      x = __fmul_rn(sum, sigmoid(sum));
    }
    shared.vector[part][channel_index()] = x;
    if (part != kValue && call.normalize_qk) {
      const float squares = warp_sum(__fmul_rn(x, x));
      if (lane_index() == 0) shared.squares[part][channel_index() / 32] = squares;
    }
  }

  __device__ __forceinline__ void shift_history(const DecodeArguments& call, const Place& place) const {
    const View<3>& state = call.layer.conv_state;
#pragma unroll
    for (int tap = 1; tap < kConvWidth; ++tap) {
      const float input = tap < kConvWidth - 1 ? decode_float(history_[tap], state.dtype) : decode_float(x_, call.q.dtype);
      store_float(state, offset_of(state, place.row, conv_channel_, tap - 1), input);
    }
  }

 private:
  uint32_t x_, bias_, weights_[kConvWidth], history_[kConvWidth - 1];
  int conv_channel_;

  __device__ __forceinline__ static const View<3>& source(const DecodeArguments& call, int part) {
    return part == kQuery ? call.q : part == kKey ? call.k : call.v;
  }
};

// One channel's decay, and the head's beta.
class Gates {
 public:
  template <typename Policy>
  __device__ __forceinline__ void fetch(const DecodeArguments& call, const Place& place) {
    g_ = Policy::fetch(call.g, offset_of(call.g, place.request, place.head, channel_index()));
    if (call.beta.data) beta_ = Policy::fetch(call.beta, offset_of(call.beta, place.request, place.head));
    if (call.gate.kind != kActivated) {
      a_log_ = Policy::fetch(call.gate.a_log, offset_of(call.gate.a_log, place.head));
      dt_bias_ = Policy::fetch(call.gate.dt_bias, offset_of(call.gate.dt_bias, place.head, channel_index()));
    }
  }

  template <typename Config>
  __device__ __forceinline__ void publish(const Params& params, Shared<Config>& shared) const {
    const DecodeArguments& call = params.call;
    const float rate = __expf(decode_float(a_log_, call.gate.a_log.dtype));
    const float dt_bias = decode_float(dt_bias_, call.gate.dt_bias.dtype);
    shared.decay[channel_index()] = expf(params.activation.log_decay(decode_float(g_, call.g.dtype), rate, dt_bias));
    if (channel_index() == 0) shared.beta = params.activation.beta(decode_float(beta_, call.beta.dtype));
  }

 private:
  uint32_t g_, beta_ = 0, a_log_ = 0, dt_bias_ = 0;
};

// A thread's share of all parts. A block that takes several heads in turn does q and k with the first one only.
template <typename Config>
class Inputs {
 public:
  __device__ __forceinline__ explicit Inputs(bool first_head) : first_head_(first_head) {}

  template <typename Policy>
  __device__ __forceinline__ void fetch(const DecodeArguments& call, const Place& place) {
    for_each_projection([&](auto& projection, int part) { projection.template fetch<Policy>(call, place, part); });
    if (has_gates()) gates_.fetch<Policy>(call, place);
  }

  template <typename Policy>
  __device__ __forceinline__ void fetch_history(const DecodeArguments& call, const Place& place) {
    if constexpr (Config::kLayer) {
      for_each_projection([&](auto& projection, int) { projection.template fetch_history<Policy>(call.layer, place); });
    }
  }

  __device__ __forceinline__ void publish(const Params& params, Shared<Config>& shared) {
    if (has_gates()) gates_.publish(params, shared);
    for_each_projection([&](auto& projection, int part) { projection.publish(params.call, shared, part); });
  }

  // Only once every block of the cluster has read the history of q and k, which the first of them then writes.
  __device__ __forceinline__ void shift_history(const DecodeArguments& call, const Place& place) {
    for_each_projection([&](auto& projection, int part) {
      if (part == kValue || ptx::cluster_rank() == 0) projection.shift_history(call, place);
    });
  }

 private:
  static constexpr int kRounds = (kGates + Config::kGroups - 1) / Config::kGroups;

  Projection<Config> projections_[kRounds];
  Gates gates_;
  bool first_head_;

  __device__ __forceinline__ static int group() { return Config::kGroups == 1 ? 0 : threadIdx.x / kGroupThreads; }
  __device__ __forceinline__ static bool has_gates() { return group() == kGates % Config::kGroups; }

  template <typename Visitor>
  __device__ __forceinline__ void for_each_projection(Visitor visit) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int part = round * Config::kGroups + group();
      if (part == kValue ? channel_index() < Config::kRows : part < kValue && first_head_) visit(projections_[round], part);
    }
  }
};

}  // namespace pla::decode
