// What the roles of a block share: parameters, the ring of stages in shared memory, and its barriers.
#pragma once

#include <algorithm>

#include "common/gates.cuh"
#include "prefill/arguments.h"
#include "prefill/pivots.cuh"
#include "prefill/token_map.cuh"
#include "ptx/wgmma.cuh"

namespace pla::prefill {

enum Rule { kGdn, kKda, kLightning };

constexpr int kGroupWarps = 4;
constexpr int kGroupThreads = 32 * kGroupWarps;
constexpr int kInvertWarps = kGroupWarps - 1;

constexpr int kValueStages = 2;

struct Params {
  CUtensorMap q_map, k_map, v_map, out_map, g_map;  // the last for KDA
  PrefillArguments call;
  Activation activation;
  float scale;
  uint32_t group;  // value heads for each key head
  int64_t g_token_bytes, beta_token_bytes;
};

// A block that scans half a head has a warpgroup to spare, and prepares two chunks at a time with it.
// KDA's preparation needs more registers than a role could have: the scan's own warps do it, or another kernel.
template <Rule kRule_, typename Element_, int kScanGroups_>
struct Config {
  using Element = Element_;
  static constexpr Rule kRule = kRule_;
  static constexpr int kScanGroups = kScanGroups_;
  static constexpr bool kMakesRecords = kRule == kKda && kScanGroups == 2;
  static constexpr bool kLoadsRecords = kRule == kKda && !kMakesRecords;
  static constexpr bool kInverts = kRule == kGdn || kMakesRecords;
  static constexpr int kPrepareGroups = kRule == kKda ? 0 : 3 - kScanGroups;
  static constexpr int kGroups = 1 + kPrepareGroups + kScanGroups;
  static constexpr int kThreads = kGroups * kGroupThreads;
  static constexpr int kBlocksPerHead = kHeadPanels / kScanGroups;
  static constexpr int kStages = kRule == kKda ? 2 : 4;
  static constexpr int kTriangleStages = kPrepareGroups + 2;  // the load role needs none

  static constexpr int kLaunchRegisters = kRule == kKda ? 168 : 128;
  static constexpr int kLoadRegisters = kScanGroups == 2 ? 64 : 72;  // and for the invert role beside it
  static constexpr int kPrepareRegisters = kScanGroups == 1 ? 112 : kRule == kGdn ? 96 : 80;
  static constexpr int kRegistersLeft =
      kGroups * kLaunchRegisters - kLoadRegisters - kPrepareGroups * kPrepareRegisters;
  static constexpr int kScanRegisters = std::min(kRegistersLeft / kScanGroups / 8 * 8, 240);
};

// One unit of work. The loader alone knows the schedule; the other roles follow these.
struct alignas(16) Chunk {
  enum Flags { kFirst = 1, kLast = 2, kPadding = 4, kEnd = 8 };

  int flags;
  int length;
  int position;     // tokens of the sequence up to this chunk's end
  int first_panel;  // of this block's value channels
  int sequence, head;
  int initial_row, final_row;
  Box load_box, store_box;  // of the values and of the output
};

// The place of a block's n-th chunk in the rings.
template <typename Config>
struct Turn {
  uint32_t count;

  __device__ __forceinline__ uint32_t stage() const { return count % Config::kStages; }
  __device__ __forceinline__ uint32_t phase() const { return count / Config::kStages % 2; }
  __device__ __forceinline__ uint32_t value_stage() const { return count % kValueStages; }
  __device__ __forceinline__ uint32_t value_phase() const { return count / kValueStages % 2; }
};

// The operands of the chunks in flight.
template <typename Config>
struct Ring {
  KeysAndQueries keys_and_queries[Config::kStages];
  Triangles triangle_ring[Config::kTriangleStages];
  Coefficients coefficient_ring[Config::kStages];

  __device__ __forceinline__ KeysAndQueries& readout(Turn<Config> turn) { return keys_and_queries[turn.stage()]; }
  __device__ __forceinline__ KeysAndQueries& update(Turn<Config> turn) { return readout(turn); }
  __device__ __forceinline__ Coefficients& coefficients(Turn<Config> turn) { return coefficient_ring[turn.stage()]; }
  __device__ __forceinline__ Triangles& triangles(Turn<Config> turn) {
    return triangle_ring[turn.count % Config::kTriangleStages];
  }
};

// Only K and Q arrive while the previous chunk is scanned, and only its coefficients are read while the next is begun.
template <typename Config>
  requires Config::kMakesRecords
struct Ring<Config> {
  KeysAndQueries readouts[Config::kStages], update_keys;
  ChannelGates gates;
  PivotBuffers pivots;
  Triangles only_triangles;
  RecordCoefficients coefficient_ring[Config::kStages];

  __device__ __forceinline__ KeysAndQueries& readout(Turn<Config> turn) { return readouts[turn.stage()]; }
  __device__ __forceinline__ KeysAndQueries& update(Turn<Config>) { return update_keys; }
  __device__ __forceinline__ auto& coefficients(Turn<Config> turn) { return coefficient_ring[turn.stage()]; }
  __device__ __forceinline__ Triangles& triangles(Turn<Config>) { return only_triangles; }
};

template <typename Config>
  requires Config::kLoadsRecords
struct Ring<Config> {
  Record records[Config::kStages];

  __device__ __forceinline__ KeysAndQueries& readout(Turn<Config> turn) { return records[turn.stage()].readout; }
  __device__ __forceinline__ KeysAndQueries& update(Turn<Config> turn) { return records[turn.stage()].update; }
  __device__ __forceinline__ auto& coefficients(Turn<Config> turn) { return records[turn.stage()].coefficients; }
  __device__ __forceinline__ Triangles& triangles(Turn<Config> turn) { return records[turn.stage()].triangles; }
};

template <typename Config>
struct Shared {
  static constexpr int kStages = Config::kStages;

  Panel values[kValueStages][Config::kScanGroups];  // each is overwritten by its chunk's output
  Ring<Config> ring;
  Chunk chunk[kStages];

  ptx::Barrier loaded[kStages], prepared[kStages], inverted[kStages], scanned[kStages];
  ptx::Barrier values_loaded[kValueStages];

  __device__ __forceinline__ void init_barriers() {
    for (int stage = 0; stage < kStages; ++stage) {
      loaded[stage].init(1);
      prepared[stage].init(Config::kLoadsRecords ? 1 : Config::kMakesRecords ? kStrips : kGroupWarps);
      inverted[stage].init(Config::kInverts ? kInvertWarps : 1);
      scanned[stage].init(kGroupWarps * Config::kScanGroups);
    }
    for (ptx::Barrier& barrier : values_loaded) barrier.init(1);
  }
};

}  // namespace pla::prefill
