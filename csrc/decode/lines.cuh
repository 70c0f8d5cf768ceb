// A v-last head by whole lines. A warp takes chunks of 8 keys x 128 rows, of which a lane has 4 rows: a Tile.
//
// Memory moves whole lines faster than the quarters that a tile has. A chunk's share of S k and S q is formed as soon
// as it arrives, with no shuffle. The shares are then added in a binary tree over a warp's chunks, a block's warps and
// a head's blocks. The chunks are dealt out so that this is the order in which Tile::row_products adds.
#pragma once

#include "decode/norm.cuh"
#include "decode/traffic.cuh"

namespace pla::decode {

template <int kCount>
__device__ __forceinline__ float2 tree_sum(const auto& term, int first = 0) {
  if constexpr (kCount == 1) return term(first);
  else return tree_sum<kCount / 2>(term, first) + tree_sum<kCount / 2>(term, first + kCount / 2);
}

// Before the cluster's barrier.
template <typename Config>
__device__ __forceinline__ void expect_partial_sums(Shared<Config>& shared, const Place& place) {
  if (place.warp) return;
  if (lane_index() == 0) {
    shared.split.sums_arrived.init(1);
    shared.split.sums_arrived.expect_bytes(sizeof(shared.split.partial_sums));
  }
  shared.split.sums_arrived.arrive_as_warp();
  ptx::fence_barrier_init();
}

template <typename Config>
class LineChunks {
  static constexpr int kLineBytes = kHeadDim * sizeof(typename Config::Stored), kChunkBytes = kThreadKeys * kLineBytes;
  static constexpr int kWarps = Config::kThreads / 32, kLaneBytes = kLineBytes / 32;
  static constexpr int kLinePieces = kLineBytes / sizeof(uint4);

 public:
  static constexpr int kBytes = kWarps * Config::kDepth * kChunkBytes;

  __device__ __forceinline__ LineChunks(const typename Config::Params&, const Place& place)
      : first_key_(key_of_leaf((place.part_of_head * kWarps + place.warp) * Config::kDepth)),
        chunks_(dynamic_shared() + threadIdx.x / 32 * Config::kDepth * kChunkBytes) {}

  __device__ __forceinline__ void start(const typename Config::Params& params, const Place& place) const {
    const uint64_t pitch = line_pitch<Config>(params.initial.pool);
    const char* from = params.initial.pool.at(place.row, place.head) +
                       (first_key_ + lane_index() / kLinePieces) * pitch + lane_index() % kLinePieces * sizeof(uint4);
    uint4* pieces = reinterpret_cast<uint4*>(chunks_) + lane_index();
#pragma unroll
    for (int level = 0; level < Config::kDepth; ++level) {
#pragma unroll
      for (int line = 0; line < kThreadKeys; line += 32 / kLinePieces) {
        ptx::start_copy_if(place.is_live, pieces[(level * kThreadKeys + line) * kLinePieces],
                           from + (key_of_leaf(level) + line) * pitch);
      }
      ptx::commit_copies();
    }
  }

  // Called by the whole block, once its inputs are published.
  __device__ __forceinline__ void step(const typename Config::Params& params, const Place& place,
                                       Shared<Config>& shared, const Slot& final_slot, bool meets_cluster) const {
    const float key_dot_query = warp_dot(shared.vector[kKey].quad(), shared.vector[kQuery].quad());
    Tile tile;
    float2 shares[Config::kDepth][kThreadRows];
#pragma unroll
    for (int level = 0; level < Config::kDepth; ++level) {
      const KeyVector key = keys_of(shared.vector[kKey], level), query = keys_of(shared.vector[kQuery], level);
      ptx::wait_for_copy_groups<Config::kDepth - 1>();
      __syncwarp();
      tile = decayed(level, shared);
      tile.thread_products(key, query, shares[level]);
      if constexpr (Config::kDepth > 1) ptx::commit_copies();  // an empty group, so that the count above holds
    }
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      shared.partial_sums[i][place.warp][lane_index()] =
          tree_sum<Config::kDepth>([&](int level) { return shares[level][i]; });
    }
    __syncthreads();
    if (meets_cluster) ptx::cluster_wait();
    if (place.warp < kThreadRows) finish_row(params, place, shared, key_dot_query);
    __syncthreads();

    if (Config::kInPlace || !final_slot.is_padding(params.final)) {
      const Quad updates = shared.vector[kValue].quad();
#pragma unroll 1
      for (int level = 0; level < Config::kDepth; ++level) {
        if constexpr (Config::kDepth > 1) tile = decayed(level, shared);
        tile.add_outer(updates, keys_of(shared.vector[kKey], level));
        store_tile<Config>(params, tile, final_slot.row, place.head, first_channel(), first_key_ + key_of_leaf(level));
      }
    }
    // Every block of a head has all its outputs.
    if (place.warp == kGates && place.part_of_head == 0) write_outputs(params, place, shared);
  }

 private:
  uint32_t first_key_;
  char* chunks_;

  // Of every four chunks, the first and third are added first.
  __device__ __forceinline__ static uint32_t key_of_leaf(uint32_t leaf) {
    return (leaf / 4 * 4 + leaf % 2 * 2 + leaf / 2 % 2) * kThreadKeys;
  }

  __device__ __forceinline__ KeyVector keys_of(HeadVector& vector, int level) const {
    const uint32_t key = first_key_ + key_of_leaf(level);
    return {vector.quad(key), vector.quad(key + kLaneChannels)};
  }

  __device__ __forceinline__ Tile decayed(int level, Shared<Config>& shared) const {
    Tile tile = Runs<Config>::load(chunks_ + level * kChunkBytes + lane_index() * kLaneBytes, kLineBytes);
    tile.decay(keys_of(shared.decay, level));
    return tile;
  }

  // A thread of the first warpgroup leaves one row's output, and its update in place of v.
  __device__ __forceinline__ static void finish_row(const typename Config::Params& params, const Place& place,
                                                    Shared<Config>& shared, float key_dot_query) {
    const uint32_t row = first_channel() + place.warp;
    const float value = shared.vector[kValue].at[row];
    float2 products = tree_sum<kWarps>([&](int warp) { return shared.partial_sums[place.warp][warp][lane_index()]; });
    if constexpr (!Config::kWholeHead) {
      auto& split = shared.split;
      // The cluster of a layer step is one row of the grid, and any other is one head.
      const uint32_t first_rank = Config::kLayer ? blockIdx.x - place.part_of_head : 0;
#pragma unroll
      for (int part = 0; part < Config::kBlocksPerHead; ++part) {
        ptx::send(first_rank + part, split.partial_sums[place.part_of_head][threadIdx.x], products, split.sums_arrived);
      }
      split.sums_arrived.wait(0);
      products = tree_sum<Config::kBlocksPerHead>([&](int part) { return split.partial_sums[part][threadIdx.x]; });
    }
    const float update = params.has_beta ? __fmul_rn(shared.beta, value - products.x) : value;
    shared.vector[kValue].at[row] = update;
    shared.output.at[row] = __fmul_rn(params.scale, fmaf(update, key_dot_query, products.y));
  }

  __device__ __forceinline__ static void write_outputs(const typename Config::Params& params, const Place& place,
                                                       Shared<Config>& shared) {
    Quad output = shared.output.quad();
    if constexpr (Config::kLayer) {
      if (params.has_norm) output = normalized(params, shared, output);
    }
    store_output_quad<Config>(params, place, output);
  }
};

}  // namespace pla::decode
