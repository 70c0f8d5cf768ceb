// A warpgroup's tile of the state: 32 rows x 128 keys, of which a thread holds 4 rows x 8 keys.
//
// A thread's keys are two runs of four, 64 apart, so it moves four elements at a time in either layout. The layout
// decides only which threads are neighbours. All arithmetic is spelled out, so that every configuration rounds alike.
#pragma once

#include "decode/block.cuh"
#include "ptx/math.cuh"

namespace pla::decode {

constexpr int kThreadRows = 4, kThreadKeys = 8;
constexpr int kKeyThreads = kHeadDim / kThreadKeys, kRowThreads = kTileRows / kThreadRows;

struct Corner {
  int row, key;  // the thread's first, within the head
};

template <typename Config>
__device__ __forceinline__ Corner thread_corner(int tile) {
  const uint32_t thread = channel_index();
  const int row = Config::kKeysLast ? thread / kKeyThreads : thread % kRowThreads;
  const int key = Config::kKeysLast ? thread % kKeyThreads : thread / kRowThreads;
  return {tile * kTileRows + row * kThreadRows, key * 4};
}

// A thread's share of a per-key vector in shared memory.
struct KeyVector {
  float at[kThreadKeys];

  __device__ __forceinline__ KeyVector(const float* vector, Corner corner) {
    *reinterpret_cast<float4*>(at) = *reinterpret_cast<const float4*>(vector + corner.key);
    *reinterpret_cast<float4*>(at + 4) = *reinterpret_cast<const float4*>(vector + corner.key + kHeadDim / 2);
  }
};

struct alignas(16) RowVector {
  float at[kThreadRows];

  // Each row's result is written by one of the threads that share it.
  __device__ __forceinline__ float own(Corner corner) const {
    return corner.key & 8 ? (corner.key & 4 ? at[3] : at[2]) : (corner.key & 4 ? at[1] : at[0]);
  }
  __device__ __forceinline__ static bool owns_one(Corner corner) { return corner.key < 4 * kThreadRows; }
  __device__ __forceinline__ static int own_row(Corner corner) { return corner.row + corner.key / 4; }
};

struct Tile {
  float at[kThreadRows][kThreadKeys];

  __device__ __forceinline__ void decay(const KeyVector& factors) {
#pragma unroll
    for (int i = 0; i < kThreadRows * kThreadKeys; ++i) at[i / 8][i % 8] = __fmul_rn(at[i / 8][i % 8], factors.at[i % 8]);
  }

  __device__ __forceinline__ void add_outer(const RowVector& update, const KeyVector& key) {
#pragma unroll
    for (int i = 0; i < kThreadRows * kThreadKeys; ++i) at[i / 8][i % 8] = fmaf(update.at[i / 8], key.at[i % 8], at[i / 8][i % 8]);
  }

  // The products of whole rows with a vector. Successive calls must alternate `buffer`.
  template <typename Config>
  __device__ __forceinline__ RowVector times(const KeyVector& vector, Shared<Config>& shared, int buffer) const {
    RowVector sums = {};
#pragma unroll
    for (int i = 0; i < kThreadRows * kThreadKeys; ++i) sums.at[i % 4] = fmaf(at[i % 4][i / 4], vector.at[i / 4], sums.at[i % 4]);

    constexpr int kNearest = Config::kKeysLast ? 1 : kRowThreads, kBeyond = Config::kKeysLast ? kKeyThreads : 32;
#pragma unroll
    for (int distance = kNearest; distance < kBeyond; distance *= 2) {
#pragma unroll
      for (float& sum : sums.at) sum += __shfl_xor_sync(kAllLanes, sum, distance);
    }
    if constexpr (!Config::kKeysLast) {
      const int warp = threadIdx.x / 32, first_warp = warp / kGroupWarps * kGroupWarps, place = threadIdx.x % kRowThreads;
      if (lane_index() < kRowThreads) shared.sums[buffer][warp][place] = bit_cast<float4>(sums);
      __syncthreads();
      RowVector parts[kGroupWarps];
#pragma unroll
      for (int i = 0; i < kGroupWarps; ++i) parts[i] = bit_cast<RowVector>(float4(shared.sums[buffer][first_warp + i][place]));
#pragma unroll
      for (int i = 0; i < kThreadRows; ++i) sums.at[i] = (parts[0].at[i] + parts[1].at[i]) + (parts[2].at[i] + parts[3].at[i]);
    }
    return sums;
  }
};

template <typename Stored, bool kKeysLast>
struct PoolLayout {
  // A thread's elements are eight runs of four along the contiguous axis.
  using Run = std::conditional_t<sizeof(Stored) == 4, uint4, uint2>;
  static constexpr int kRuns = kThreadRows * kThreadKeys / 4;

  // A line is contiguous in the pool: a row, or a key's column.
  __device__ static constexpr int line_of(int run) { return kKeysLast ? run % 4 : run % 4 + run / 4 * kHeadDim / 2; }
  __device__ static constexpr int place_of(int run) { return kKeysLast ? run / 4 * kHeadDim / 2 : 0; }
  __device__ __forceinline__ static int64_t line_bytes(const View<4>& pool) { return pool.stride[kKeysLast ? 2 : 3] * sizeof(Stored); }

  template <typename AnyTile>
  __device__ __forceinline__ static auto& element(AnyTile& tile, int run, int i) {
    return kKeysLast ? tile.at[run % 4][run / 4 * 4 + i] : tile.at[i][run];
  }

  __device__ __forceinline__ static char* address(const View<4>& pool, uint32_t row, uint32_t head, Corner corner) {
    const uint32_t line = kKeysLast ? corner.row : corner.key, place = kKeysLast ? corner.key : corner.row;
    char* in_first_row = static_cast<char*>(pool.data) + line * line_bytes(pool) + (head * pool.stride[1] + place) * sizeof(Stored);
    return ptx::opaque(ptx::opaque(in_first_row) + row * pool.stride[0] * sizeof(Stored));
  }

  __device__ __forceinline__ static void store(const Tile& tile, const View<4>& pool, int row, int head, Corner corner,
                                               ptx::CachePolicy policy) {
    char* first = address(pool, row, head, corner);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const float4 four = {element(tile, run, 0), element(tile, run, 1), element(tile, run, 2), element(tile, run, 3)};
      Run* to = reinterpret_cast<Run*>(first + line_of(run) * line_bytes(pool) + place_of(run) * sizeof(Stored));
      if constexpr (sizeof(Stored) == 4) ptx::store(to, bit_cast<uint4>(four), policy);
      else ptx::store(to, {pack<Stored>(four.x, four.y), pack<Stored>(four.z, four.w)}, policy);
    }
  }
};

// A tile in shared memory, as the pool has it. Loading it straight into registers would hold up the work on the
// inputs, since a warp waits for its loads together.
template <typename Config>
class StagedTile {
 public:
  // Called by a warpgroup.
  __device__ __forceinline__ void request(const View<4>& pool, const Place& place, int tile, ptx::CachePolicy policy) {
    constexpr int kPieceElements = sizeof(uint4) / sizeof(Stored), kLinePieces = kLine / kPieceElements;
    const int line = channel_index() / kLinePieces, along = channel_index() % kLinePieces * kPieceElements;
    const Corner corner = {tile * kTileRows + (Config::kKeysLast ? line : along), Config::kKeysLast ? along : line};
    const char* from = Layout::address(pool, place.row, place.head, corner);
#pragma unroll
    for (int first = 0; first < kPieces; first += kGroupThreads) {
      ptx::start_copy(pieces_[first + channel_index()], from, policy);
      from += kGroupThreads / kLinePieces * Layout::line_bytes(pool);
    }
  }

  __device__ __forceinline__ Tile read(Corner corner) const {
    const int row = corner.row % kTileRows;
    const Stored* first = reinterpret_cast<const Stored*>(pieces_) + (Config::kKeysLast ? row * kLine + corner.key : corner.key * kLine + row);
    Tile tile;
#pragma unroll
    for (int run = 0; run < Layout::kRuns; ++run) {
      const auto bits = *reinterpret_cast<const Layout::Run*>(first + Layout::line_of(run) * kLine + Layout::place_of(run));
      RowVector four;
      if constexpr (sizeof(Stored) == 4) {
        four = bit_cast<RowVector>(bits);
      } else {
        const float2 low = unpack<Stored>(bits.x), high = unpack<Stored>(bits.y);
        four = {low.x, low.y, high.x, high.y};
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) Layout::element(tile, run, i) = four.at[i];
    }
    return tile;
  }

 private:
  using Stored = typename Config::Stored;
  using Layout = PoolLayout<Stored, Config::kKeysLast>;
  static constexpr int kLine = Config::kKeysLast ? kHeadDim : kTileRows;
  static constexpr int kPieces = kTileRows * kHeadDim * sizeof(Stored) / sizeof(uint4);

  uint4 pieces_[kPieces];
};

// The final pool may have another dtype and layout than the one that the kernel was built to read.
template <typename Config>
__device__ __forceinline__ void store_tile(const Tile& tile, const View<4>& pool, int row, int head, Corner corner,
                                           ptx::CachePolicy policy) {
  const auto store_as = [&]<typename Stored>(Stored) {
    if (pool.stride[3] == 1) PoolLayout<Stored, true>::store(tile, pool, row, head, corner, policy);
    else PoolLayout<Stored, false>::store(tile, pool, row, head, corner, policy);
  };
  if constexpr (Config::kLayer || Config::kRing) PoolLayout<typename Config::Stored, Config::kKeysLast>::store(tile, pool, row, head, corner, policy);
  else if (pool.dtype == kFloat32) store_as(float{});
  else if (pool.dtype == kBFloat16) store_as(nv_bfloat16{});
  else store_as(half{});
}

}  // namespace pla::decode
