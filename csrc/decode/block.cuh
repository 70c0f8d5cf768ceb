// What a decode block is given, which part of the work is its own, and what its threads share.
#pragma once

#include "common/gates.cuh"
#include "common/pool.cuh"
#include "common/tiles.cuh"
#include "decode/arguments.h"
#include "ptx/launch.cuh"

namespace pla::decode {

constexpr int kTileRows = 32;
constexpr int kHeadTiles = kHeadDim / kTileRows;
constexpr int kGroupThreads = 128;
constexpr int kGroupWarps = kGroupThreads / 32;
constexpr int kMaxRingCapacity = 16;
constexpr int kMaxGridY = 65535;

struct Params {
  DecodeArguments call;
  Activation activation;
  float scale, norm_eps;
  int group;             // value heads for each key head
  int heads_per_block;   // taken in turn
  int cluster_blocks;    // the blocks of a layer step that share a key head
  int prefetching_rows;  // requests whose blocks may start before the previous kernel ends
};

template <typename Stored_, bool kKeysLast_, bool kLayer_, int kGroups_, int kDepth_, bool kRing_>
struct Config {
  using Stored = Stored_;
  static constexpr bool kKeysLast = kKeysLast_, kLayer = kLayer_, kRing = kRing_;
  static constexpr int kGroups = kGroups_, kDepth = kDepth_;
  static constexpr int kThreads = kGroups * kGroupThreads;
  static constexpr int kTiles = kGroups * kDepth;
  static constexpr int kRows = kTiles * kTileRows;
  static constexpr int kBlocksPerHead = kHeadTiles / kTiles;
  static constexpr bool kWholeHead = kBlocksPerHead == 1;
  static_assert(kWholeHead || !kRing, "a head's fill count has one owner");
};

struct Place {
  int request, row;
  int head, key_head;
  int first_value;  // the block's first row of the head's state
};

__device__ __forceinline__ int request_index() { return blockIdx.z * kMaxGridY + blockIdx.y; }

// Per-channel work has one thread of a warpgroup for each channel.
__device__ __forceinline__ uint32_t channel_index() { return threadIdx.x % kGroupThreads; }

// One step's change of the state: S = S * decay + outer(update, key).
struct alignas(16) Entry {
  float key[kHeadDim], update[kHeadDim], decay[kHeadDim];
};

template <typename Config>
struct alignas(16) Shared {
  float vector[3][kHeadDim];             // q and k, not yet normalised, and the block's rows of v
  float decay[kHeadDim];
  float squares[2][kGroupWarps];         // of q and k, by warp
  float4 sums[2][Config::kKeysLast ? 1 : Config::kGroups * kGroupWarps][kTileRows / 4];
  float output[Config::kRows];           // before the norm
  float output_squares[kHeadTiles];
  ptx::Barrier output_squares_arrived;
  float beta;
};

__device__ __forceinline__ float warp_sum(float x) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) x = __fadd_rn(x, __shfl_xor_sync(kAllLanes, x, distance));
  return x;
}

__device__ __forceinline__ float sum_of_four(const float* x) {
  const float4 four = *reinterpret_cast<const float4*>(x);
  return (four.x + four.y) + (four.z + four.w);
}

}  // namespace pla::decode
