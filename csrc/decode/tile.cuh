// A warpgroup's tile of the state: 32 rows x 128 keys, of which a thread holds 4 rows x 8 keys.
//
// A warp holds whole lines of the tile: 8 rows of a k-last pool, or 32 keys of a v-last one. All arithmetic is spelled
// out, so that every configuration rounds alike.
#pragma once

#include "decode/block.cuh"

namespace pla::decode {

constexpr int kThreadRows = 4, kThreadKeys = 8;

// A thread's share of a per-key vector.
struct KeyVector {
  Quad first, second;

  __device__ __forceinline__ float operator[](int i) const { return (i < 4 ? first : second).at[i % 4]; }
  __device__ __forceinline__ KeyVector operator*(const KeyVector& other) const {
    return {first * other.first, second * other.second};
  }
};

// Which elements of a tile are this thread's.
template <typename Config>
struct Share {
  // Its keys are two quads, this far apart, so that neighbouring lanes touch neighbouring memory.
  static constexpr int kQuadGap = Config::kKeysLast && sizeof(typename Config::Stored) == 4 ? kHeadDim / 2 : 4;
  // Four lanes this far apart hold the same rows, and each finishes one of them.
  static constexpr int kLaneGap = Config::kKeysLast ? 1 : 8;

  uint32_t row, key;  // the first of each
  uint32_t own;       // which of its rows it finishes
  uint32_t quarter;   // which it is of the four threads that finish that row
  bool writes;        // the first of them writes the results

  __device__ __forceinline__ Share() {
    const uint32_t thread = threadIdx.x % kGroupThreads;
    row = (Config::kKeysLast ? thread / 16 : thread % 8) * kThreadRows;
    key = (Config::kKeysLast ? thread % 16 : thread / 8) * (kQuadGap == 4 ? 8 : 4);
    own = thread / kLaneGap % kThreadRows;
    quarter = Config::kKeysLast ? thread / kThreadRows % 4 : thread / 32;
    writes = Config::kKeysLast ? thread % 16 < kThreadRows : thread < 32;
  }

  __device__ __forceinline__ KeyVector keys_of(HeadVector& vector) const {
    return {vector.quad(key), vector.quad(key + kQuadGap)};
  }
};

__device__ __forceinline__ float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }

__device__ __forceinline__ float2 from_lane_across(int distance, float2 x) {
  return {__shfl_xor_sync(kAllLanes, x.x, distance), __shfl_xor_sync(kAllLanes, x.y, distance)};
}

// Of two lanes, one gets the sum of their `first` and the other that of their `second`.
__device__ __forceinline__ float2 trade_sums(int distance, bool takes_second, float2 first, float2 second) {
  return (takes_second ? second : first) + from_lane_across(distance, takes_second ? first : second);
}

// The values that the threads have for their own rows, for all of this thread's rows.
template <typename Config>
__device__ __forceinline__ Quad spread_over_rows(float own_value) {
  Quad values;
#pragma unroll
  for (int i = 0; i < kThreadRows; ++i) {
    values.at[i] = Config::kKeysLast ? __shfl_sync(kAllLanes, own_value, i, kThreadRows)
                                     : __shfl_sync(kAllLanes, own_value, lane_index() % 8 + i * 8);
  }
  return values;
}

struct Tile {
  float at[kThreadRows][kThreadKeys];

  template <typename Visitor>
  __device__ __forceinline__ static void for_each(Visitor visit) {
#pragma unroll
    for (int i = 0; i < kThreadRows * kThreadKeys; ++i) visit(i / kThreadKeys, i % kThreadKeys);
  }

  __device__ __forceinline__ void decay(const KeyVector& factors) {
    for_each([&](int i, int j) { at[i][j] = __fmul_rn(at[i][j], factors[j]); });
  }

  // By factors that are each the sum of two floats.
  __device__ __forceinline__ void add_decayed(const Tile& other, const KeyVector& high, const KeyVector& low) {
    for_each([&](int i, int j) { at[i][j] = fmaf(other.at[i][j], high[j], fmaf(other.at[i][j], low[j], at[i][j])); });
  }

  __device__ __forceinline__ void add_outer(const Quad& update, const KeyVector& key) {
    for_each([&](int i, int j) { at[i][j] = fmaf(update.at[i], key[j], at[i][j]); });
  }

  // Keeps the compiler from moving the work so far behind a later wait.
  __device__ __forceinline__ void finish() {
    for_each([&](int i, int j) { at[i][j] = ptx::opaque(at[i][j]); });
  }

  // The share of this thread's keys in (S k, S q).
  __device__ __forceinline__ void thread_products(const KeyVector& key, const KeyVector& query,
                                                  float2 (&sums)[kThreadRows]) const {
#pragma unroll
    for (float2& sum : sums) sum = {};
    for_each([&](int i, int j) { sums[i] = {fmaf(at[i][j], key[j], sums[i].x), fmaf(at[i][j], query[j], sums[i].y)}; });
  }

  // (S k, S q) for the thread's own row, over its quarter of the keys.
  template <typename Config>
  __device__ __forceinline__ float2 quarter_products(const KeyVector& key, const KeyVector& query,
                                                     const Share<Config>& share) const {
    float2 sums[kThreadRows];
    thread_products(key, query, sums);

    constexpr int kGap = Share<Config>::kLaneGap;
    const float2 even = trade_sums(2 * kGap, share.own & 2, sums[0], sums[2]);
    const float2 odd = trade_sums(2 * kGap, share.own & 2, sums[1], sums[3]);
    return trade_sums(kGap, share.own & 1, even, odd);
  }

  // The same over all keys. Called by the whole block, with successive values of `turn`.
  template <typename Config>
  __device__ __forceinline__ float2 row_products(const KeyVector& key, const KeyVector& query,
                                                 const Share<Config>& share, Shared<Config>& shared, int turn) const {
    float2 sum = quarter_products(key, query, share);
    if constexpr (Config::kKeysLast) {
      sum = sum + from_lane_across(4, sum);
      return sum + from_lane_across(8, sum);
    } else {
      auto& partial = shared.partial_sums[turn % 2];
      partial[threadIdx.x / 32][lane_index()] = sum;
      __syncthreads();
      const uint32_t first_warp = Config::kGroups == 1 ? 0 : threadIdx.x / kGroupThreads * kGroupWarps;
      const auto of_warp = [&](int warp) { return partial[first_warp + warp][lane_index()]; };
      return (of_warp(0) + of_warp(1)) + (of_warp(2) + of_warp(3));
    }
  }
};

// Moves a thread's share between registers and memory whose lines are `pitch` bytes apart, a run of elements at a time.
template <typename Config, typename Stored = typename Config::Stored, bool kKeysLast = Config::kKeysLast>
class Runs {
 public:
  __device__ __forceinline__ static uint64_t offset(uint32_t row, uint32_t key, uint64_t pitch) {
    return (kKeysLast ? row : key) * pitch + (kKeysLast ? key : row) * sizeof(Stored);
  }

  __device__ __forceinline__ static Tile load(const char* corner, uint32_t pitch) {
    Tile tile;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const auto words = bit_cast<Words>(Run(*reinterpret_cast<const Run*>(corner + run_offset(run, pitch))));
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        if constexpr (sizeof(Stored) == 4) {
          element(tile, run, i) = __uint_as_float(words.at[i]);
        } else {
          const float2 pair = unpack<Stored>(words.at[i]);
          element(tile, run, 2 * i) = pair.x;
          element(tile, run, 2 * i + 1) = pair.y;
        }
      }
    }
    return tile;
  }

  __device__ __forceinline__ static void store(const Tile& tile, char* corner, uint64_t pitch,
                                               ptx::CachePolicy policy) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      Words words;
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        if constexpr (sizeof(Stored) == 4) words.at[i] = __float_as_uint(element(tile, run, i));
        else words.at[i] = pack<Stored>(element(tile, run, 2 * i), element(tile, run, 2 * i + 1));
      }
      ptx::store(reinterpret_cast<Run*>(corner + run_offset(run, pitch)), bit_cast<Run>(words), policy);
    }
  }

 private:
  static constexpr int kQuadGap = Share<Config>::kQuadGap;
  static constexpr int kLength = kKeysLast && sizeof(Stored) == 2 && kQuadGap == 4 ? 8 : 4;
  static constexpr int kRuns = kThreadRows * kThreadKeys / kLength, kWords = kLength * sizeof(Stored) / 4;
  using Run = std::conditional_t<kWords == 4, uint4, uint2>;
  struct Words {
    uint32_t at[kWords];
  };

  __device__ __forceinline__ static uint64_t run_offset(int run, uint64_t pitch) {
    return kKeysLast ? offset(run % 4, run / 4 * kQuadGap, pitch) : offset(0, run % 4 + run / 4 * kQuadGap, pitch);
  }

  __device__ __forceinline__ static auto& element(auto& tile, int run, int i) {
    return kKeysLast ? tile.at[run % 4][run / 4 * 4 + i] : tile.at[i][run];
  }
};

}  // namespace pla::decode
