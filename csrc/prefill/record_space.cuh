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

// Whatever shares bytes is kept apart by a meeting of the warps.
struct RecordSpace {
  union {
    HalfOperands halves;
    struct {
      KeysAndQueries update;
      GateTiles g;
      union {
        PivotBuffers pivots;
        Triangles triangles;
      };
    } tiles;
  };
  Quad strip_sums[kStrips][32];                      // of the log decays, in base 2
  alignas(16) uint32_t shrinks[kStrips][2][kStrip];  // of the keys and the queries
  GateTerms terms;
};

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

// The warp's strip of K, which that of Q follows by a Panel.
__device__ __forceinline__ uint8_t* key_strip(KeysAndQueries& tiles, int warp) {
  return tiles.panel[0].k.bytes + warp * sizeof(Strip);
}

// Tile `tile` of a strip of keys stacked on a strip of queries.
__device__ __forceinline__ Fragment load_stacked(uint32_t keys, uint32_t to_queries, int tile) {
  const uint32_t lane = lane_index();
  return ptx::load_fragment(keys + lane / 8 % 2 * to_queries + (Panel::offset(lane % 8, lane / 16) ^ 32 * tile));
}

// Writes the warp's rows of -A and P against the strip `other`, from two floats of K K^T and two of Q K^T.
class StripPublisher {
 public:
  // The products are 1 / `unit` times too large.
  __device__ __forceinline__ StripPublisher(const RecordParts& record, RecordSpace& space, int warp, float unit)
      : triangles_(space.tiles.triangles),
        warp_(warp),
        lane_(ptx::opaque(lane_index())),
        unit_(unit * power_of_two(kReadoutLift)) {
    strength_ = -unit_ * record.coefficients.prediction[warp * kStrip + tile_row(0, lane_)];
  }

  __device__ __forceinline__ void publish(int other, const float* block) const {
    const int tile = warp_ / 2, row = tile_row(0, lane_), column = tile_column(0, lane_);
    const auto masked = [&](int i, float factor) {
      return other * kStrip + i % 2 <= warp_ * kStrip + row - column ? block[i] * factor : 0.0f;
    };
    const float2 couplings = {masked(0, strength_), masked(1, strength_)};
    uint8_t* const at = triangles_.bytes + Triangles::tile_offset(tile, other / 2) +
                        warp_ % 2 * Triangles::kStripBytes + other % 2 * 128 + 4 * lane_;
    *reinterpret_cast<uint32_t*>(at + Triangles::kScores) = pack<half>(masked(2, unit_), masked(3, unit_));
    if (other / 2 == tile) {
      float* diagonal = triangles_.diagonal_row(tile, warp_ % 2 * kStrip + row);
      *reinterpret_cast<float2*>(diagonal + other % 2 * kStrip + column) = couplings;
    } else {
      const SplitPair split = split_pair(couplings);
      *reinterpret_cast<uint32_t*>(at + Triangles::kInverseHigh) = split.high;
      *reinterpret_cast<uint32_t*>(at + Triangles::kInverseLow) = split.low;
    }
  }

 private:
  Triangles& triangles_;
  int warp_;
  uint32_t lane_;
  float unit_, strength_;
};

}  // namespace pla::prefill
