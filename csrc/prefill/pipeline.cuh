// What the roles of a block share: parameters, the ring of stages in shared memory, and its barriers.
#pragma once

#include "common/gates.cuh"
#include "common/pool.cuh"
#include "common/tiles.cuh"
#include "prefill/arguments.h"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace pla::prefill {

constexpr int kChunk = 64;  // tokens
constexpr int kTile = 16;
constexpr int kPanel = 64;  // 16-bit channels in a swizzled row of 128 bytes
constexpr int kRowBytes = 2 * kPanel;
constexpr int kChunkTiles = kChunk / kTile;
constexpr int kHeadTiles = kHeadDim / kTile;
constexpr int kHeadPanels = kHeadDim / kPanel;

constexpr int kGroupWarps = 4;
constexpr int kGroupThreads = 32 * kGroupWarps;
constexpr int kGroups = 4;
constexpr int kInvertWarps = kGroupWarps - 1;

constexpr int kStages = 4;  // one for each role
constexpr int kValueStages = 2;

// Named barriers.
constexpr int kInvertBarrier = 1;
constexpr int kFirstPrepareBarrier = 2;

struct Params {
  CUtensorMap q_map, k_map, v_map, out_map;
  PrefillArguments call;
  Activation activation;
  float scale;
  uint32_t group;  // value heads for each key head
  int64_t g_token_bytes, beta_token_bytes;
};

// A block that scans half a head has a warpgroup to spare, and prepares two chunks at a time with it.
template <typename Element_, int kScanGroups_>
struct Config {
  using Element = Element_;
  static constexpr int kScanGroups = kScanGroups_;
  static constexpr int kPrepareGroups = kGroups - 1 - kScanGroups;
  static constexpr int kBlocksPerHead = kHeadPanels / kScanGroups;
  static constexpr int kTriangleStages = kPrepareGroups + 2;  // the load role needs none

  static constexpr int kLaunchRegisters = 65536 / (kGroups * kGroupThreads);
  static constexpr int kInvertRegisters = kScanGroups == 2 ? 64 : 72;
  static constexpr int kPrepareRegisters = kScanGroups == 2 ? 96 : 112;
  static constexpr int kScanRegisters =
      (kGroups * kLaunchRegisters - kInvertRegisters - kPrepareGroups * kPrepareRegisters) / kScanGroups;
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
  int4 load_box, store_box;  // of the values and of the output
};

// 64 tokens x 64 channels. The 16-byte piece p of row r lies at piece p ^ (r % 8).
struct alignas(1024) Panel {
  uint8_t bytes[kChunk * kRowBytes];

  __device__ __forceinline__ static uint32_t offset(uint32_t row, uint32_t piece) {
    return row * kRowBytes + (piece ^ (row % 8)) * 16;
  }
};

// K and Q are adjacent in each panel, so that one product takes both as its right operand.
struct KeysAndQueries {
  struct {
    Panel k, q;
  } panel[kHeadPanels];

  static constexpr uint32_t kPanelStride = 2 * sizeof(Panel);

  // The distance to channels 16 tile to 16 tile + 15, for a descriptor.
  __device__ static constexpr uint32_t tile_offset(int tile) { return tile / 4 * kPanelStride + tile % 4 * 2 * kTile; }
};

// Three lower-triangular 64 x 64 fp16 matrices, without their zero top-right quarter, as 16 x 16 tiles column by
// column. Within a tile, each strip of 8 rows holds its left and right 8 x 8 of each matrix.
struct alignas(128) Triangles {
  enum Matrix : uint32_t { kInverseHigh = 0, kInverseLow = 256, kScores = 512 };
  static constexpr uint32_t kStripBytes = 768;
  static constexpr uint32_t kTileBytes = 2 * kStripBytes;

  uint8_t bytes[12 * kTileBytes];

  __device__ static constexpr uint32_t tile_offset(uint32_t row, uint32_t column) {
    return ((column < 2 ? 4 * column : 2 + 2 * column) + row) * kTileBytes;
  }

  // The two stored tiles above the diagonal are never written again.
  __device__ __forceinline__ void clear_upper_tiles(int thread) {
    if (thread >= kTileBytes / sizeof(uint4)) return;
    reinterpret_cast<uint4*>(bytes + tile_offset(0, 1))[thread] = {};
    reinterpret_cast<uint4*>(bytes + tile_offset(2, 3))[thread] = {};
  }

  // This lane's row address for moving a Fragment, or with kTranspose the Fragment of the tile's transpose.
  template <bool kTranspose = false>
  __device__ __forceinline__ uint32_t fragment_address(uint32_t lane) const {
    const int first = lane / 8 % 2, second = lane / 16;
    const int strip = kTranspose ? second : first, side = kTranspose ? first : second;
    return ptx::shared_address(bytes) + strip * kStripBytes + side * 128 + lane % 8 * 16;
  }

  // Until it is inverted, a diagonal tile is kept in fp32 in the place of its high and low parts.
  __device__ __forceinline__ float* diagonal_row(uint32_t tile, uint32_t row) {
    return reinterpret_cast<float*>(bytes + tile_offset(tile, tile) + row / 8 * kStripBytes) + row % 8 * kTile;
  }
};

// One float for each token, ordered so that a lane reads its four columns of a tile at once.
struct alignas(16) PerToken {
  float values[kChunk];

  struct alignas(16) Columns {
    float values[4];
    __device__ __forceinline__ float operator[](int i) const { return values[i / 4 * 2 + i % 2]; }
  };

  __device__ __forceinline__ float& operator[](int token) {
    return values[(token & 0b110001) | (token & 0b110) << 1 | (token & 0b1000) >> 2];
  }

  // The result is indexed like the floats of a register tile.
  __device__ __forceinline__ Columns columns(int tile, uint32_t lane = lane_index()) const {
    return reinterpret_cast<const Columns*>(values)[4 * tile + lane % 4];
  }
};

// The symbols are those of kernel.cu.
struct Coefficients {
  PerToken log_decay;   // G, in base 2
  PerToken value;       // beta from the loader, then beta a
  PerToken strength;    // -beta a^2
  PerToken prediction;  // beta a^2 2^G
  PerToken from_start;  // 2^G
  PerToken to_end;      // 2^(G[last] - G)
  PerToken output;      // z
};

// The place of a block's n-th chunk in the rings.
struct Turn {
  uint32_t count;

  __device__ __forceinline__ uint32_t stage() const { return count % kStages; }
  __device__ __forceinline__ uint32_t phase() const { return count / kStages % 2; }
  __device__ __forceinline__ uint32_t value_stage() const { return count % kValueStages; }
  __device__ __forceinline__ uint32_t value_phase() const { return count / kValueStages % 2; }
};

template <typename Config>
struct Shared {
  KeysAndQueries keys_and_queries[kStages];
  Panel values[kValueStages][Config::kScanGroups];  // each is overwritten by its chunk's output
  Triangles triangle_ring[Config::kTriangleStages];
  Coefficients coefficients[kStages];
  Chunk chunk[kStages];

  ptx::Barrier loaded[kStages], prepared[kStages], inverted[kStages], scanned[kStages];
  ptx::Barrier values_loaded[kValueStages];

  __device__ __forceinline__ Triangles& triangles(Turn turn) { return triangle_ring[turn.count % Config::kTriangleStages]; }

  __device__ __forceinline__ void init_barriers() {
    for (int stage = 0; stage < kStages; ++stage) {
      loaded[stage].init(1);
      prepared[stage].init(kGroupWarps);
      inverted[stage].init(kInvertWarps);
      scanned[stage].init(kGroupWarps * Config::kScanGroups);
    }
    for (ptx::Barrier& barrier : values_loaded) barrier.init(1);
  }
};

}  // namespace pla::prefill
