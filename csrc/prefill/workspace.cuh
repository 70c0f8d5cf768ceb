// What the kernels of a planned call hand to each other. plan.cuh explains the plan.
//
// A team is some value heads of one key head, and a slot is as many neighbouring blocks. They work on the same tokens
// at the same time, so that q and k come from memory once. A unit is a sequence's team.
#pragma once

#include "prefill/operands.cuh"

namespace pla::prefill {

constexpr int kMostBlocks = 132;
constexpr int kMostPlannedSequences = 8192;
constexpr int kStateWarps = kHeadDim / kTile;
constexpr int kWholeJob = INT32_MAX;

// A long unit: its first chunks, and then segments that start from a state of their own.
struct alignas(16) Split {
  int sequence, team;
  int first_chunks, segment_chunks, segments;
  int first_slot;  // of the segments, which have a slot each
  int by_maps;     // the segments start from affine maps in the second pass, rather than from a warm-up in the first

  // The first chunks, and the two halves of each map. The last segment needs none.
  __device__ __forceinline__ int jobs_on_line() const { return by_maps && segments ? 2 * segments - 1 : 1; }
};

// A point on the line of jobs.
struct Place {
  int unit;   // negative for a Split, which it counts from the last
  int part;   // of a Split: a job on the line, or ~segment
  int chunk;  // of the job, or kWholeJob for its end
};

// A slot's work in one pass. It runs from `end` back to `begin`, and is empty if that comes later.
struct alignas(16) Share {
  Place begin, end;
  int step;          // between units
  int most_chunks;   // of a unit that is not among the splits
  int splits;        // in the plan
  int cuts_any;      // whether any split has segments
};

// Every `slots`-th unit, which needs no plan.
__device__ __forceinline__ Share share_in_turn(int slot, int slots, int units) {
  const int last = slot < units ? slot + (units - 1 - slot) / slots * slots : -1;
  return {{slot}, {last, 0, kWholeJob}, slots, INT32_MAX};
}

// A few random sums of a state, one for each thread that holds it.
struct alignas(16) Sketch {
  float sums[32 * kStateWarps];
};

// Kinds of saved state. Each has a row for each block.
enum Saved {
  kHandedOver,  // by the slot that ran a job's first chunks, to the next
  kOfSplit,     // after the first chunks if it goes by maps, and else the final state until it is verified
  kMapOffset,   // N of a segment's map S -> S M + N, and once the maps are joined its result
  kMapMatrix,   // M
  kSavedKinds
};

struct Workspace {
  float states[kSavedKinds * kMostBlocks][kHeadDim * kHeadDim];
  Sketch reached[kMostBlocks], warmed_up[kMostBlocks];  // at the start of a block's segment
  Split splits[kMostBlocks];
  Share shares[2][kMostBlocks];
  int handed_over[kMostBlocks][kStateWarps];
  int rejected[kMostBlocks];  // a split's head has a warm-up that missed the true state
};

// Reads the plan past L1, which may hold that of an earlier call.
template <typename Record>
__device__ __forceinline__ Record read_plan(const Record& from) {
  int4 words[sizeof(Record) / sizeof(int4)];
#pragma unroll
  for (int i = 0; i < sizeof(words) / sizeof(int4); ++i) words[i] = __ldcg(reinterpret_cast<const int4*>(&from) + i);
  return bit_cast<Record>(words);
}

}  // namespace pla::prefill
