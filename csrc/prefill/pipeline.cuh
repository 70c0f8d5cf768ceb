// What the roles of a block share: the ring of stages in shared memory, and its barriers.
#pragma once

#include <algorithm>

#include "prefill/decay_tables.cuh"
#include "prefill/jobs.cuh"
#include "prefill/record_space.cuh"
#include "ptx/wgmma.cuh"

namespace pla::prefill {

constexpr int kInvertWarps = kGroupWarps - 1;
constexpr int kValueStages = 2;

// A block that scans half a head has a warpgroup to spare. GDN's stores and sends, and Lightning's prepares too.
// Most of KDA's preparation needs more registers than a role could have: the scan's own warps do it, or another kernel.
template <Rule kRule_, typename Element_, int kScanGroups_>
struct Config {
  using Element = Element_;
  static constexpr Rule kRule = kRule_;
  static constexpr int kScanGroups = kScanGroups_;
  static constexpr int kScanWarps = kScanGroups * kGroupWarps;
  static constexpr bool kPlanned = kScanGroups == 2;  // it can follow a plan
  static constexpr bool kMakesRecords = kRule == kKda && kScanGroups == 2;
  static constexpr bool kLoadsRecords = kRule == kKda && !kMakesRecords;
  static constexpr bool kPaired = kRule == kGdn && kScanGroups == 1;
  static constexpr bool kInverts = kRule == kGdn || kMakesRecords;
  static constexpr int kPrepareGroups = kLoadsRecords ? 0 : kPaired ? 1 : 3 - kScanGroups;
  static constexpr int kGroups = 1 + kPrepareGroups + kPaired + kScanGroups;
  static constexpr int kThreads = kGroups * kGroupThreads;
  static constexpr int kBlocksPerHead = kHeadPanels / kScanGroups;
  static constexpr int kPreparingBlocks = kPaired ? kBlocksPerHead : 1;
  static constexpr int kStages = kRule == kKda ? 2 : kPaired ? 6 : 4;
  static constexpr int kBuffers = kPaired ? kStages / 2 + 1 : kStages;  // the other block's chunks share one
  static constexpr int kTriangleBuffers = kScanGroups == 1 ? kBuffers : kBuffers - 1;  // the load role needs none

  static constexpr int kLaunchRegisters = kGroups < 4 ? 168 : 128;
  static constexpr int kLoadRegisters = kScanGroups == 1 ? 72 : kInverts ? 64 : 48;  // with the invert role beside it
  static constexpr int kPrepareRegisters = kRule == kKda ? 48 : kPaired ? 128 : kInverts ? 96 : 112;
  static constexpr int kRegistersLeft =
      kGroups * kLaunchRegisters - (1 + kPaired) * kLoadRegisters - kPrepareGroups * kPrepareRegisters;
  static constexpr int kScanRegisters = std::min(kRegistersLeft / kScanGroups / 8 * 8, 240);
};

// What a stage holds. The loader alone knows the schedule; the other roles follow these and the jobs.
struct alignas(16) Chunk {
  enum Flags { kFirst = 1, kSilent = 2, kPadding = 4, kNoValues = 8, kEnd = 16 };

  Box box;  // of the tokens to load
  int flags;
  int length, end;
  int initial_row;  // of the pool, for a first chunk whose state comes from there

  __device__ __forceinline__ bool has_output() const { return !(flags & kSilent); }
  __device__ __forceinline__ bool has_values() const { return length && !(flags & kNoValues); }

  // An empty box arrives as zeros.
  __device__ __forceinline__ Box value_box() const {
    return {flags & kNoValues ? kSpan : box.row, box.first_panel, box.head, box.end};
  }

  __device__ __forceinline__ Box output_box() const {
    return {has_output() ? kSpan - length : kSpan, box.first_panel, box.head, end};
  }
};

// The place of a block's n-th chunk in the rings.
template <typename Config>
struct Turn {
  uint32_t count;

  // The first whose chunk this block prepares. Every kPreparingBlocks-th follows.
  __device__ __forceinline__ static Turn first_own() { return {blockIdx.x % Config::kPreparingBlocks}; }
  __device__ __forceinline__ bool is_own() const { return count % Config::kPreparingBlocks == first_own().count; }

  __device__ __forceinline__ uint32_t stage() const { return count % Config::kStages; }
  __device__ __forceinline__ uint32_t phase() const { return count / Config::kStages % 2; }
  __device__ __forceinline__ uint32_t buffer() const {
    return !Config::kPaired ? stage() : is_own() ? stage() / 2 : Config::kBuffers - 1;
  }
  __device__ __forceinline__ uint32_t value_stage() const { return count % kValueStages; }
  __device__ __forceinline__ uint32_t value_phase() const { return count / kValueStages % 2; }
};

// The operands of the chunks in flight. A chunk's output overwrites its values.
template <typename Config>
struct Ring {
  Panel value_ring[kValueStages][Config::kScanGroups];
  KeysAndQueries keys_and_queries[Config::kBuffers];
  Triangles triangle_ring[Config::kTriangleBuffers];
  Coefficients coefficient_ring[Config::kBuffers];

  __device__ __forceinline__ Panel* values(Turn<Config> turn) { return value_ring[turn.value_stage()]; }
  __device__ __forceinline__ KeysAndQueries& readout(Turn<Config> turn) { return keys_and_queries[turn.buffer()]; }
  __device__ __forceinline__ KeysAndQueries& update(Turn<Config> turn) { return readout(turn); }
  __device__ __forceinline__ Coefficients& coefficients(Turn<Config> turn) { return coefficient_ring[turn.buffer()]; }
  __device__ __forceinline__ Triangles& triangles(Turn<Config> turn) {
    return triangle_ring[Config::kPaired ? turn.buffer() : turn.count % Config::kTriangleBuffers];
  }
};

// A chunk has the space to itself, from when its record is made until it has updated the state.
template <typename Config>
  requires Config::kMakesRecords
struct Ring<Config> {
  KeysAndQueries readouts[Config::kStages];
  GateTiles g;
  RecordSpace space;
  DecayTables tables;
  RecordCoefficients coefficient_ring[Config::kStages];
  GateTerms terms;
  ptx::Barrier gates_loaded[Config::kStages], gates_taken[Config::kStages], stored[Config::kStages];

  __device__ __forceinline__ Panel* values(Turn<Config>) { return space.for_scan.values; }
  __device__ __forceinline__ KeysAndQueries& readout(Turn<Config> turn) { return readouts[turn.stage()]; }
  __device__ __forceinline__ KeysAndQueries& update(Turn<Config>) { return space.tiles.update; }
  __device__ __forceinline__ auto& coefficients(Turn<Config> turn) { return coefficient_ring[turn.stage()]; }
  __device__ __forceinline__ Triangles& triangles(Turn<Config>) { return space.tiles.triangles; }
};

template <typename Config>
  requires Config::kLoadsRecords
struct Ring<Config> {
  Panel value_ring[kValueStages][Config::kScanGroups];
  Record records[Config::kStages];

  __device__ __forceinline__ Panel* values(Turn<Config> turn) { return value_ring[turn.value_stage()]; }
  __device__ __forceinline__ KeysAndQueries& readout(Turn<Config> turn) { return records[turn.stage()].readout; }
  __device__ __forceinline__ KeysAndQueries& update(Turn<Config> turn) { return records[turn.stage()].update; }
  __device__ __forceinline__ auto& coefficients(Turn<Config> turn) { return records[turn.stage()].coefficients; }
  __device__ __forceinline__ Triangles& triangles(Turn<Config> turn) { return records[turn.stage()].triangles; }
};

template <typename Config>
struct Shared {
  static constexpr int kStages = Config::kStages;

  Ring<Config> ring;
  Chunk chunk[kStages];
  Job job_ring[2 * kStages];  // one for each stage, one that is being stored, and one that is being opened
  Orders orders;

  ptx::Barrier loaded[kStages], coupled[kStages], prepared[kStages], inverted[kStages], scanned[kStages];
  ptx::Barrier diagonal_inverted[kStages], values_loaded[kValueStages];
  ptx::Barrier counted;                      // the orders have the length of the warm-up
  ptx::Barrier other_has_room[kStages / 2];  // in a pair, for the chunk in one of this block's own stages

  __device__ __forceinline__ Job& job(uint32_t count) { return job_ring[count % (2 * kStages)]; }

  // By the first kStages threads.
  __device__ __forceinline__ void init_barriers(uint32_t stage) {
    if (Config::kPlanned && stage == 0) counted.init((Config::kGroups - 1) * kGroupWarps);
    loaded[stage].init(1);
    coupled[stage].init(Config::kMakesRecords ? kStrips : kGroupWarps);
    diagonal_inverted[stage].init(1 + Config::kMakesRecords * kStrips);
    // The load role stands in for the roles of another kernel or block.
    const bool arrives_ready = Config::kLoadsRecords || !Turn<Config>{stage}.is_own();
    prepared[stage].init(arrives_ready ? 1 : kGroupWarps);
    inverted[stage].init(arrives_ready ? 1 : kInvertWarps + Config::kMakesRecords * kStrips);
    scanned[stage].init(Config::kScanWarps);
    if (Config::kPaired && !arrives_ready) other_has_room[stage / 2].init(1);
    if (stage < kValueStages) values_loaded[stage].init(1);
    if constexpr (Config::kMakesRecords) {
      ring.gates_loaded[stage].init(1);
      ring.gates_taken[stage].init(kStrips);
      ring.stored[stage].init(1);
    }
  }
};

}  // namespace pla::prefill
