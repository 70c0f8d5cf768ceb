// The shared memory in which KDA makes a Record, and how its eight warps address it.
#pragma once

#include "common/quads.cuh"
#include "prefill/operands.cuh"
#include "ptx/math.cuh"

namespace pla::prefill {

constexpr int kWidePanels = 2 * kHeadPanels;  // that a row of floats fills
constexpr int kStripLevels = 3;               // of pivots within a strip, and as many across strips

// Eight rows of a Panel.
struct alignas(1024) Strip {
  uint8_t bytes[kStrip * kRowBytes];
};

// For half_chunks.cuh, in fp32. Each half of the chunk has its later tokens and all earlier ones, decayed to its pivot.
struct HalfOperands {
  Strip later[2][kWidePanels][kStrips / 2][2];  // a strip's keys, and its queries
  Strip before_second[kWidePanels][kStrips];
  Strip before_first[kWidePanels][kStrips / 2];
};

// For pivots.cuh, in fp16.
struct PivotBuffers {
  Strip own[kStrips][2];  // a warp's keys and queries at one level
  Strip earlier[kStripLevels][kStrips];
  float2 log_decays[kHeadPanels][kStrips][32];  // summed over a strip
};

// Whatever shares bytes is kept apart by a meeting of the warps. The values share theirs with what is written last.
union RecordSpace {
  HalfOperands halves;
  struct {
    KeysAndQueries update;
    union {
      PivotBuffers pivots;
      Triangles triangles;
    };
  } tiles;
  struct {
    uint8_t taken[sizeof(HalfOperands) - sizeof(GateTiles)];
    GateTiles log_decays;
  } for_pivots;
  struct {
    uint8_t taken[offsetof(HalfOperands, before_first)];
    Panel values[kHeadPanels];
  } for_scan;
};

static_assert(sizeof(RecordSpace::tiles) <= sizeof(RecordSpace::for_pivots.taken));
static_assert(sizeof(RecordSpace::for_scan) == sizeof(HalfOperands));

// Where the parts of a record go. All but `update` are in shared memory.
struct RecordParts {
  KeysAndQueries &readout, &update;  // K and Q arrive in the first
  RecordCoefficients& coefficients;
};

__device__ __forceinline__ void meet_other_strips() { ptx::sync_threads(kFirstPrepareBarrier, kRecordThreads); }

// A lane's four channels of token t of a strip. Its panels lie kPanelStride apart.
template <typename Four, uint32_t kPanelStride>
__device__ __forceinline__ Four& four_channels(void* strip, int t, uint32_t lane) {
  constexpr uint32_t kRowLanes = kRowBytes / sizeof(Four);
  const uint32_t within = Panel::offset(t, 0) ^ lane % kRowLanes * sizeof(Four);
  return *reinterpret_cast<Four*>(static_cast<uint8_t*>(strip) + lane / kRowLanes * kPanelStride + within);
}

template <typename Four = Quad>
__device__ __forceinline__ Four& four_gates(GateTiles& g, int strip, int t, uint32_t lane) {
  return four_channels<Four, sizeof(Panel)>(g[0].bytes + strip * sizeof(Strip), t, lane);
}

// The warp's strip of K, which that of Q follows by a Panel.
__device__ __forceinline__ uint8_t* key_strip(KeysAndQueries& tiles, int warp) {
  return tiles.panel[0].k.bytes + warp * sizeof(Strip);
}

// Tile `tile` of a strip of keys stacked on a strip of queries.
__device__ __forceinline__ Fragment load_stacked(uint32_t keys, uint32_t to_queries, int tile) {
  const uint32_t lane = ptx::opaque(lane_index());
  return ptx::load_fragment(keys + lane / 8 % 2 * to_queries + (Panel::offset(lane % 8, lane / 16) ^ 32 * tile));
}

}  // namespace pla::prefill
