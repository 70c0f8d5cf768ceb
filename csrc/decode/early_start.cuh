// How blocks share the device, in a dependent launch also with the kernel before them. The host works this out.
#pragma once

#include <algorithm>
#include <optional>

#include "decode/block.cuh"

namespace pla::decode {

constexpr int kMultiprocessorSharedBytes = 228 * 1024;
constexpr int kMostSharedBytes = kMultiprocessorSharedBytes / 2;  // which keeps a block alone
constexpr int kDriverSharedBytes = 1024;                          // added to each block

// Large clusters need a place more on each multiprocessor, or some would wait for a second round.
constexpr bool is_large_cluster(int size) { return size > 2; }

// Whether blocks with this much shared memory all run in one round.
constexpr bool all_fit_at_once(int64_t blocks, int shared_bytes, int cluster_size, int multiprocessors) {
  const int places = kMultiprocessorSharedBytes / (shared_bytes + kDriverSharedBytes) - is_large_cluster(cluster_size);
  return blocks <= places * multiprocessors;
}

struct EarlyStart {
  int prefetched_bytes;    // of the state, by each block
  int least_shared_bytes;  // of a block, static ones included
};

// For a launch of which a multiprocessor can hold `resident` blocks. Nothing if it should not start early.
template <typename Config>
constexpr std::optional<EarlyStart> early_start(int64_t blocks, int resident, int cluster_size, int multiprocessors) {
  const int even_share = std::min<int64_t>((blocks + multiprocessors - 1) / multiprocessors, resident);

  // Early blocks fill whichever multiprocessors have room first, and the fullest then sets the time. Unused shared
  // memory keeps each to its share.
  const bool has_large_clusters = is_large_cluster(cluster_size);
  const int most_blocks = even_share + has_large_clusters;
  if (has_large_clusters && even_share > 1 && most_blocks == resident) return std::nullopt;  // nothing would limit them
  // With the driver's bytes, one more block just does not fit.
  const int least_shared_bytes = most_blocks < resident ? kMultiprocessorSharedBytes / (most_blocks + 1) : 0;

  // For each multiprocessor: enough to keep the memory busy between two kernels. More would queue in front of the
  // small loads that a step begins with.
  constexpr int kPrefetchBudget = 32 * 1024, kLineBytes = kHeadDim * sizeof(typename Config::Stored);
  const int lines = std::min(kPrefetchBudget / kLineBytes / even_share, kHeadDim / Config::kBlocksPerHead);
  return EarlyStart{.prefetched_bytes = lines * kLineBytes, .least_shared_bytes = least_shared_bytes};
}

// A dependent launch gains by starting beside the kernel before it, for which many bands leave no room.
template <typename Bands>
bool leaves_room(const DecodeArguments& call) {
  const int64_t blocks = int64_t{call.requests} * call.value_heads * Bands::kBlocksPerHead;
  return !call.pdl || 2 * blocks <= call.multiprocessors * Bands::kResidentBlocks;
}

// Behind a running kernel, plain decode is faster with blocks of two tiles than with more than a few of one.
inline int depth_of(const DecodeArguments& call) {
  constexpr int kFew = 3;  // for each multiprocessor
  const int64_t tiles = int64_t{call.requests} * call.value_heads * kHeadTiles;
  const bool is_plain = !call.layer.conv_state.data;
  return call.pdl && is_plain && tiles > kFew * call.multiprocessors ? std::max(call.depth, 2) : call.depth;
}

}  // namespace pla::decode
