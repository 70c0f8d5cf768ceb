// The shape of a decode block, which part of the work is its own, and what its threads share.
#pragma once

#include "decode/params.cuh"
#include "ptx/launch.cuh"

namespace pla::decode {

constexpr int kTileRows = 32;
constexpr int kHeadTiles = kHeadDim / kTileRows;
constexpr int kGroupThreads = 128;
constexpr int kGroupWarps = kGroupThreads / 32;
constexpr int kMaxRingCapacity = 16;

template <typename Stored_, bool kKeysLast_, bool kLayer_, bool kUsual_, int kGroups_, int kDepth_, bool kRing_,
          bool kSplitsKeys = false>
struct Config {
  using Stored = Stored_;
  using Params = decode::Params<kUsual_>;
  static constexpr bool kKeysLast = kKeysLast_, kLayer = kLayer_, kUsual = kUsual_, kRing = kRing_;
  static constexpr bool kInPlace = kUsual || kLayer || kRing;
  static constexpr int kGroups = kGroups_, kDepth = kDepth_;
  static constexpr int kThreads = kGroups * kGroupThreads;
  static constexpr int kTiles = kGroups * kDepth;
  static constexpr int kBlocksPerHead = kHeadTiles / kTiles;
  static constexpr bool kWholeHead = kBlocksPerHead == 1;
  // Warps take whole lines of a v-last head instead of tiles. That costs nothing if the block has all of the head.
  static constexpr bool kByLines = !kKeysLast && !kRing && (kSplitsKeys || kWholeHead);
  static constexpr bool kSendsSums = kByLines && !kWholeHead;
  static_assert(kWholeHead || !kRing, "a head's fill count has one owner");
};

// The grid is (the blocks that share a key head, key heads, requests).
struct Place {
  uint32_t request, key_head, head;
  uint32_t part_of_head;  // which of the head's blocks this is
  uint32_t warp;
  uint32_t row;  // of the pool, once the slot has arrived
  bool is_live;  // and not padding
};

template <typename Config>
__device__ __forceinline__ Place place_of_block(const typename Config::Params& params) {
  const uint32_t turns = Config::kLayer && Config::kWholeHead ? params.heads_per_block : 1;
  return {.request = params.first_request + blockIdx.z,
          .key_head = blockIdx.y,
          .head = blockIdx.y * params.group + blockIdx.x / Config::kBlocksPerHead * turns,
          .part_of_head = blockIdx.x % Config::kBlocksPerHead};
}

template <typename Config>
__device__ __forceinline__ Place first_place(const typename Config::Params& params) {
  Place place = place_of_block<Config>(params);
  place.warp = warp_index();
  return place;
}

template <typename Config>
__device__ __forceinline__ uint32_t group_of(const Place& place) {
  return Config::kGroups == 1 ? 0 : place.warp / kGroupWarps;
}

// The first of the tiles that this thread's warpgroup takes in turn.
template <typename Config>
__device__ __forceinline__ uint32_t first_tile(const Place& place) {
  return place.part_of_head * Config::kTiles + group_of<Config>(place) * Config::kDepth;
}

struct alignas(16) HeadVector {
  float at[kHeadDim];

  __device__ __forceinline__ Quad& quad(uint32_t channel = first_channel()) {
    return *reinterpret_cast<Quad*>(at + channel);
  }
};

// The product of a ring's decays: a Carry for each channel.
struct PendingDecay {
  HeadVector high, low;
};

template <typename Config>
struct Shared {
  HeadVector vector[kGates], decay;  // q and k are normalised
  float beta;
  // Each warp's share of S k and S q with a v-last pool. Successive tiles alternate between two sets, so one barrier
  // each is enough. By lines, there is a set for each of a lane's four rows.
  float2 partial_sums[Config::kByLines ? 4 : 2][Config::kKeysLast ? 1 : Config::kGroups * kGroupWarps]
                     [Config::kKeysLast ? 1 : 32];

  struct Nothing {};
  struct ForNorm {
    HeadVector factors;
    ptx::Barrier output_arrived;
  };
  struct ForRing {
    PendingDecay decay;
    // Each row's S k and S q over a quarter of the keys. The padding puts the quarters in different banks.
    float2 quarter_sums[4][kHeadDim + 4];
    float2 overlaps[kMaxRingCapacity];  // of each pending entry's decayed key with k and with q
  };
  struct ForSplitKeys {
    float2 partial_sums[Config::kBlocksPerHead][kGroupThreads];  // from each of the head's blocks
    ptx::Barrier sums_arrived;
  };
  std::conditional_t<Config::kSendsSums, ForSplitKeys, Nothing> split;
  std::conditional_t<Config::kLayer || Config::kByLines, HeadVector, Nothing> output;  // before the norm
  std::conditional_t<Config::kLayer, ForNorm, Nothing> norm;
  std::conditional_t<Config::kRing, ForRing, Nothing> ring;
};

}  // namespace pla::decode
