// The gated RMSNorm behind the recurrence: one thread for each of the block's rows, so one warp for each tile.
// The squares are summed by tile and then over the four tiles, wherever those are, so the order never changes.
#pragma once

#include "decode/block.cuh"

namespace pla::decode {

template <typename Config>
class Norm {
 public:
  // Before the cluster's first barrier.
  __device__ __forceinline__ static void set_up(Shared<Config>& shared) {
    if (!Config::kWholeHead && threadIdx.x == 0) {
      shared.output_squares_arrived.init(1);
      ptx::fence_barrier_init();
    }
  }

  template <typename Policy>
  __device__ __forceinline__ void fetch(const LayerParts& layer, const Place& place) {
    if (!layer.norm_weight.data || threadIdx.x >= Config::kRows) return;
    const int channel = place.first_value + threadIdx.x;
    weight_ = Policy::fetch(layer.norm_weight, offset_of(layer.norm_weight, channel));
    gate_ = Policy::fetch(layer.norm_gate, offset_of(layer.norm_gate, place.request, place.head, channel));
  }

  // Called by the whole block, after the cluster's first barrier, once `shared.output` is written.
  __device__ __forceinline__ void write_output(const Params& params, Shared<Config>& shared, const Place& place) const {
    const LayerParts& layer = params.call.layer;
    const bool has_row = threadIdx.x < Config::kRows;
    __syncthreads();
    const float output = has_row ? shared.output[threadIdx.x] : 0.0f;
    const float squares = warp_sum(__fmul_rn(output, output));
    float& slot = shared.output_squares[(place.first_value + threadIdx.x) / kTileRows % kHeadTiles];

    if constexpr (Config::kWholeHead) {
      if (has_row && lane_index() == 0) slot = squares;
      __syncthreads();
    } else if (has_row) {
      ptx::Barrier& arrived = shared.output_squares_arrived;
      const uint32_t first_rank = ptx::cluster_rank() / Config::kBlocksPerHead * Config::kBlocksPerHead;
      if (lane_index() < Config::kBlocksPerHead) ptx::send(first_rank + lane_index(), slot, squares, arrived);
      if (threadIdx.x == 0) arrived.expect_bytes(sizeof(shared.output_squares));
      if (threadIdx.x < 32) arrived.arrive_as_warp();
      arrived.wait(0);
    }
    if (!has_row) return;

    const float gate = decode_float(gate_, layer.norm_gate.dtype);
    const float factor = decode_float(weight_, layer.norm_weight.dtype) * sigmoid(gate) * (layer.norm_silu ? gate : 1.0f);
    const float normalized = output * rsqrtf(fmaf(sum_of_four(shared.output_squares), 1.0f / kHeadDim, params.norm_eps));
    const View<3>& out = params.call.out;
    store_float(out, offset_of(out, place.request, place.head, place.first_value + threadIdx.x), normalized * factor);
  }

 private:
  uint32_t weight_, gate_;
};

}  // namespace pla::decode
