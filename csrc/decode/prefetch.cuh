// What a dependent launch does while the previous kernel still runs. That kernel may be writing anything, the slots
// included, so nothing read here outlives the function, and a row is checked before its address is formed.
#pragma once

#include "decode/conv.cuh"
#include "decode/traffic.cuh"

namespace pla::decode {

// Activations are left out: the previous kernel is about to put them in L2 itself.
template <typename Config>
__device__ __forceinline__ void prefetch(const typename Config::Params& params, const Place& place) {
  const Slot slot(params.initial, place.request);
  const bool convolves = Config::kLayer && place.warp < kGates;
  const auto& layer = params.layer;
  if (convolves) {
    ptx::prefetch_l2(first_taps(params, place));
    if (layer.conv_bias.data) ptx::prefetch_l2(layer.conv_bias.at(conv_channel(params, place)));
  } else if (place.warp == kGates) {
    ptx::prefetch_l2(params.a_log.at(place.head));
    ptx::prefetch_l2(params.dt_bias.at(place.head, first_channel()));
    if (Config::kLayer) ptx::prefetch_l2(layer.norm_weight.at(first_channel()));
  }
  if (slot.is_padding(params.initial)) return;

  // A block takes the start of its equal share of the head's bytes, in either layout. A head with gaps is left alone.
  constexpr int kLineBytes = kHeadDim * sizeof(typename Config::Stored);
  constexpr int kBlockBytes = kHeadDim * kLineBytes / Config::kBlocksPerHead;
  const auto& pool = params.initial.pool;
  if (threadIdx.x == 0 && line_pitch<Config>(pool) == kLineBytes) {
    ptx::prefetch_l2(pool.at(slot.row, place.head) + place.part_of_head * kBlockBytes, params.prefetched_bytes);
  }
  if constexpr (Config::kRing) ptx::prefetch_l2(params.ring.fill.at(slot.row, place.head));
  if (convolves) {
#pragma unroll
    for (int tap = 0; tap < kHistoryTaps; ++tap) {
      ptx::prefetch_l2(layer.conv_state.at(slot.row, conv_channel(params, place), tap));
    }
  }
}

}  // namespace pla::decode
