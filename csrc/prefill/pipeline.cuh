// What the roles of a block share: the ring of stages in shared memory, and its barriers.
#pragma once

#include <algorithm>

#include "prefill/jobs.cuh"
#include "prefill/record_space.cuh"
#include "ptx/wgmma.cuh"

namespace pla::prefill {

constexpr int kInvertWarps = kGroupWarps - 1;
constexpr int kValueStages = 2;

// A block that scans half a head has a warpgroup to spare, and prepares two chunks at a time with it.
// KDA's preparation needs more registers than a role could have: the scan's own warps do it, or another kernel.
template <Rule kRule_, typename Element_, int kScanGroups_>
struct Config {
  using Element = Element_;
  static constexpr Rule kRule = kRule_;
  static constexpr int kScanGroups = kScanGroups_;
  static constexpr bool kPlanned = kScanGroups == 2;  // it can follow a plan
  static constexpr bool kMakesRecords = kRule == kKda && kScanGroups == 2;
  // Whether silent chunks have code of their own. KDA's two copies would drive each other out of the instruction cache.
  static constexpr bool kSkipsOutputs = kPlanned && kRule != kKda;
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
  static constexpr int kPrepareRegisters = kScanGroups == 1 ? 112 : 96;
  static constexpr int kRegistersLeft =
      kGroups * kLaunchRegisters - kLoadRegisters - kPrepareGroups * kPrepareRegisters;
  static constexpr int kScanRegisters = std::min(kRegistersLeft / kScanGroups / 8 * 8, 240);
};

// What a stage holds. The loader alone knows the schedule; the other roles follow these and the jobs.
struct alignas(16) Chunk {
  enum Flags { kFirst = 1, kSilent = 2, kPadding = 4, kNoValues = 8, kEnd = 16 };

  Box box;  // of the tokens to load
  int flags;
  int length, end;

  __device__ __forceinline__ bool has_output() const { return !(flags & kSilent); }
  __device__ __forceinline__ bool has_values() const { return length && !(flags & kNoValues); }

  __device__ __forceinline__ Box output_box() const {
    return {has_output() ? kSpan - length : kSpan, box.first_panel, box.head, end};
  }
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

// Only the inputs arrive while the previous chunk is scanned, and only its coefficients are read while the next is
// begun.
template <typename Config>
  requires Config::kMakesRecords
struct Ring<Config> {
  KeysAndQueries readouts[Config::kStages];
  RecordSpace space;
  RecordCoefficients coefficient_ring[Config::kStages];

  __device__ __forceinline__ KeysAndQueries& readout(Turn<Config> turn) { return readouts[turn.stage()]; }
  __device__ __forceinline__ KeysAndQueries& update(Turn<Config>) { return space.tiles.update; }
  __device__ __forceinline__ auto& coefficients(Turn<Config> turn) { return coefficient_ring[turn.stage()]; }
  __device__ __forceinline__ Triangles& triangles(Turn<Config>) { return space.tiles.triangles; }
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
  Job job_ring[2 * kStages];  // one for each stage, one that is being stored, and one that is being opened
  Orders orders;

  ptx::Barrier loaded[kStages], coupled[kStages], prepared[kStages], inverted[kStages], scanned[kStages];
  ptx::Barrier diagonal_inverted[kStages], values_loaded[kValueStages];

  __device__ __forceinline__ Job& job(uint32_t count) { return job_ring[count % (2 * kStages)]; }

  // By the first kStages threads.
  __device__ __forceinline__ void init_barriers(int stage) {
    loaded[stage].init(1);
    coupled[stage].init(Config::kMakesRecords ? kStrips : kGroupWarps);
    prepared[stage].init(Config::kLoadsRecords ? 1 : kGroupWarps);
    inverted[stage].init(Config::kMakesRecords ? kInvertWarps + kStrips : Config::kInverts ? kInvertWarps : 1);
    diagonal_inverted[stage].init(1);
    scanned[stage].init(kGroupWarps * Config::kScanGroups);
    if (stage < kValueStages) values_loaded[stage].init(1);
  }
};

}  // namespace pla::prefill
