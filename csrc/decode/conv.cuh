// The layer step's convolution, for a lane's four channels of q, k or v.
#pragma once

#include "decode/operands.cuh"

namespace pla::decode {

constexpr int kHistoryTaps = kConvWidth - 1;

template <bool kUsual>
using LayerParams = typename Params<kUsual>::Layer;

// The lane's first channel among those of q, k and v together.
template <bool kUsual>
__device__ __forceinline__ uint32_t conv_channel(const Params<kUsual>& params, const Place& place) {
  const uint32_t head = place.warp == kValue ? place.head : place.key_head;
  return (place.warp * params.heads + head) * kHeadDim + first_channel();
}

// The weights of that channel.
template <bool kUsual>
__device__ __forceinline__ const char* first_taps(const Params<kUsual>& params, const Place& place) {
  const char* taps = params.layer.conv_weight.at(conv_channel(params, place));
  return kUsual ? taps : taps + place.warp * params.conv_part_gap;
}

// The last inputs of four channels, as three quads. Each is one tap of all four channels, except in the usual form
// of a taps-last state, where they are the twelve values in the order of memory.
template <bool kUsual>
class History {
 public:
  __device__ __forceinline__ void fetch(const LayerParams<kUsual>& layer, const Place& place, uint32_t channel) {
    const auto& state = layer.conv_state;
#pragma unroll
    for (int i = 0; i < kHistoryTaps; ++i) {
      raw_[i].fetch(state.at(place.row, channel) + i * quad_pitch(layer), state.stride[1], state.dtype, place.is_live);
    }
  }

  __device__ __forceinline__ Quad tap(const LayerParams<kUsual>& layer, int tap) const {
    Quad inputs = raw_[tap].decode(layer.conv_state.dtype);
    if (is_interleaved(layer)) {
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) {
        const int index = i * kHistoryTaps + tap;
        inputs.at[i] = raw_[index / kLaneChannels].decode(kBFloat16).at[index % kLaneChannels];
      }
    }
    return inputs;
  }

  __device__ __forceinline__ void store_shifted(const LayerParams<kUsual>& layer, uint32_t row, uint32_t channel,
                                                const Quad& newest) const {
    const auto& state = layer.conv_state;
#pragma unroll
    for (int quad = 0; quad < kHistoryTaps; ++quad) {
      Quad shifted = quad + 1 < kHistoryTaps ? raw_[quad + 1].decode(state.dtype) : newest;
      if (is_interleaved(layer)) {
#pragma unroll
        for (int i = 0; i < kLaneChannels; ++i) {
          const int index = quad * kLaneChannels + i, next = index + 1;
          shifted.at[i] = next % kHistoryTaps ? raw_[next / kLaneChannels].decode(kBFloat16).at[next % kLaneChannels]
                                              : newest.at[index / kHistoryTaps];
        }
      }
      store_quad<kUsual>(state.at(row, channel) + quad * quad_pitch(layer), state.stride[1], state.dtype, shifted);
    }
  }

 private:
  RawQuad<kUsual> raw_[kHistoryTaps];

  __device__ __forceinline__ static bool is_interleaved(const LayerParams<kUsual>& layer) {
    return kUsual && layer.taps_last;
  }
  __device__ __forceinline__ static uint64_t quad_pitch(const LayerParams<kUsual>& layer) {
    return is_interleaved(layer) ? sizeof(RawQuad<true>) : layer.conv_state.stride[2];
  }
};

template <bool kUsual>
class Filter {
 public:
  __device__ __forceinline__ void fetch(const Params<kUsual>& params, const Place& place) {
    const auto& weight = params.layer.conv_weight;
    const uint64_t channel_pitch = kUsual ? sizeof(RawQuad<true>) : weight.stride[0];
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) {
      taps_[i].fetch(first_taps(params, place) + i * channel_pitch, weight.stride[1], weight.dtype);
    }
    const auto& bias = params.layer.conv_bias;
    bias_.fetch(bias.at(conv_channel(params, place)), bias.stride[0], bias.dtype, bias.data);
  }

  __device__ __forceinline__ Quad apply(const LayerParams<kUsual>& layer, const History<kUsual>& history,
                                        const Quad& newest) const {
    const Quad inputs[kConvWidth] = {history.tap(layer, 0), history.tap(layer, 1), history.tap(layer, 2), newest};
    Quad sums = bias_.decode(layer.conv_bias.dtype);
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) {
      const Quad weights = taps_[i].decode(layer.conv_weight.dtype);
#pragma unroll
      for (int tap = 0; tap < kConvWidth; ++tap) sums.at[i] = fmaf(weights.at[tap], inputs[tap].at[i], sums.at[i]);
      sums.at[i] = __fmul_rn(sums.at[i], sigmoid(sums.at[i]));
    }
    return sums;
  }

 private:
  RawQuad<kUsual> taps_[kLaneChannels], bias_;  // the taps of each channel
};

}  // namespace pla::decode
