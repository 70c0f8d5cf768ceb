// A head's state in shared memory, as the pool has it: 128 lines, which are rows if it is k-last and keys otherwise.
#pragma once

#include "ptx/tma.cuh"
#include "speculative/params.cuh"

namespace pla::speculative {

using Stored = PLA_STORED;
constexpr bool kKeysLast = PLA_KEYS_LAST;
constexpr int kLineBytes = kHeadDim * sizeof(Stored);

// All other layers run before a written state is read again, so it is first in line to leave L2.
constexpr ptx::CachePolicy kStatePolicy = ptx::CachePolicy::kEvictFirst;

// Four neighbours in a line.
using StoredQuad = std::conditional_t<sizeof(Stored) == 4, uint4, uint2>;

template <typename Element = Stored, typename Bits>
__device__ __forceinline__ Quad widen(Bits bits) {
  if constexpr (sizeof(Element) == 4) {
    return bit_cast<Quad>(bits);
  } else {
    const float2 low = unpack<Element>(bits.x), high = unpack<Element>(bits.y);
    return {low.x, low.y, high.x, high.y};
  }
}

template <typename Element = Stored>
__device__ __forceinline__ auto round_for_pool(const Quad& x) {
  if constexpr (sizeof(Element) == 4) return bit_cast<uint4>(x);
  else return uint2{pack<Element>(x.at[0], x.at[1]), pack<Element>(x.at[2], x.at[3])};
}

__device__ __forceinline__ StoredQuad& resident_quad(uint32_t line, uint32_t quad) {
  return reinterpret_cast<StoredQuad*>(dynamic_shared() + line * kLineBytes)[quad];
}

__device__ __forceinline__ int64_t line_pitch(const View<5>& pool) { return pool.stride[kKeysLast ? 3 : 4]; }

// Needs no operand, so it comes first. The block must meet before it waits for `arrived`.
__device__ __forceinline__ void set_up_arrival(ptx::Barrier& arrived) {
  if (threadIdx.x == 0) {
    arrived.init(1);
    ptx::fence_async_proxy();
  }
}

// Its first `kLines` lines, a multiple of 32.
template <int kLines = kHeadDim>
__device__ __forceinline__ void request_head(const char* head, int64_t pitch, ptx::Barrier& arrived) {
  if (warp_index()) return;
  if (lane_index() == 0) arrived.expect_bytes(kLines * kLineBytes);
  arrived.arrive_as_warp();
  const int lines = pitch == kLineBytes ? 32 : 1;  // of one copy
#pragma unroll 1
  for (int line = 0; line < kLines; line += lines) {
    char* to = dynamic_shared() + line * kLineBytes;
    if (ptx::elect_one()) ptx::tma_load(to, head + line * pitch, lines * kLineBytes, arrived);
  }
}

// For products, four lanes this far apart share four rows. Each takes a quarter of the keys, and finishes one row.
constexpr int kLaneGap = kKeysLast ? 1 : 8;

__device__ __forceinline__ uint32_t key_quarter() { return threadIdx.x / kLaneGap % 4; }
__device__ __forceinline__ uint32_t row_quad() {
  return kKeysLast ? threadIdx.x / 4 : threadIdx.x / 32 * 8 + threadIdx.x % 8;
}
__device__ __forceinline__ uint32_t own_row() { return row_quad() * 4 + key_quarter(); }

// Of two lanes, one gets the sum of their `first` and the other that of their `second`.
__device__ __forceinline__ float trade_sums(int distance, bool takes_second, float first, float second) {
  return (takes_second ? second : first) + __shfl_xor_sync(kAllLanes, takes_second ? first : second, distance);
}

__device__ __forceinline__ float sum_for_own_row(const Quad& sums) {
  const float even = trade_sums(2 * kLaneGap, key_quarter() & 2, sums.at[0], sums.at[2]);
  const float odd = trade_sums(2 * kLaneGap, key_quarter() & 2, sums.at[1], sums.at[3]);
  return trade_sums(kLaneGap, key_quarter() & 1, even, odd);
}

// The products of the thread's own row with each probe: (S key, S query).
template <bool kQueries>
__device__ __forceinline__ void project(const Probe* probes, float2 (&products)[kGroup]) {
  Quad key_sums[kGroup] = {}, query_sums[kGroup] = {};
#pragma unroll 2
  for (uint32_t step = 0; step < kHeadDim / 16; ++step) {
    // Rows of a k-last head start in one bank, so neighbours take their keys in different orders.
    const uint32_t key_quad = (kKeysLast ? step ^ row_quad() % 4 : step) * 4 + key_quarter();
    Quad lines[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      lines[i] =
          widen(kKeysLast ? resident_quad(row_quad() * 4 + i, key_quad) : resident_quad(key_quad * 4 + i, row_quad()));
    }
    const auto accumulate = [&](Quad& sums, const Quad factors) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int row = i % 4, key = i / 4;
        sums.at[row] = fmaf(kKeysLast ? lines[row].at[key] : lines[key].at[row], factors.at[key], sums.at[row]);
      }
    };
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      accumulate(key_sums[i], probes[i].key.quads[key_quad]);
      if constexpr (kQueries) accumulate(query_sums[i], probes[i].query.quads[key_quad]);
    }
  }
#pragma unroll
  for (int i = 0; i < kGroup; ++i) {
    products[i] = {sum_for_own_row(key_sums[i]), kQueries ? sum_for_own_row(query_sums[i]) : 0.0f};
  }
}

// For updates, a head is four tiles of 32 lines. A warp has eight whole lines of each, so its stores are contiguous.
class Tile {
  static constexpr int kLines = 8;

  // The thread's part of a vector over keys or over rows, which runs either along the lines or across them.
  template <bool kAlong>
  struct Factors {
    Quad quads[kAlong ? 1 : kLines / 4];

    __device__ __forceinline__ Factors(Vector& vector, uint32_t first_line) {
      quads[0] = kAlong ? vector.of_lane() : vector.quads[first_line / 4];
      if constexpr (!kAlong) quads[1] = vector.quads[first_line / 4 + 1];
    }
    __device__ __forceinline__ float operator()(int line, int i) const {
      return kAlong ? quads[0].at[i] : quads[line / 4].at[line % 4];
    }
  };
  using ByKey = Factors<kKeysLast>;
  using ByRow = Factors<!kKeysLast>;

 public:
  static constexpr int kCount = kHeadDim / (kLines * kThreads / 32);

  __device__ __forceinline__ explicit Tile(int index) : first_line_(index * 32 + threadIdx.x / 32 * kLines) {}

  __device__ __forceinline__ void load() {
#pragma unroll
    for (int line = 0; line < kLines; ++line) lines_[line] = widen(resident_quad(first_line_ + line, lane_index()));
  }

  __device__ __forceinline__ void decay(Vector& decays) {
    const ByKey factor(decays, first_line_);
    for_each([&](float& x, int line, int i) { x = __fmul_rn(x, factor(line, i)); });
  }

  __device__ __forceinline__ void add_decayed(const Tile& other, Vector& decays) {
    const ByKey factor(decays, first_line_);
    for_each([&](float& x, int line, int i) { x = fmaf(other.lines_[line].at[i], factor(line, i), x); });
  }

  __device__ __forceinline__ void add_outer(Vector& updates, Vector& keys) {
    const ByRow update(updates, first_line_);
    const ByKey key(keys, first_line_);
    for_each([&](float& x, int line, int i) { x = fmaf(update(line, i), key(line, i), x); });
  }

  // With kKeep, the head in shared memory becomes what was stored.
  template <bool kKeep = false>
  __device__ __forceinline__ void store(char* head, int64_t pitch) const {
    char* to = head + first_line_ * pitch + lane_index() * sizeof(StoredQuad);
#pragma unroll
    for (int line = 0; line < kLines; ++line, to += pitch) {
      const StoredQuad bits = round_for_pool(lines_[line]);
      ptx::store(reinterpret_cast<StoredQuad*>(to), bits, kStatePolicy);
      if constexpr (kKeep) resident_quad(first_line_ + line, lane_index()) = bits;
    }
  }

 private:
  uint32_t first_line_;
  Quad lines_[kLines];

  __device__ __forceinline__ void for_each(auto visit) {
#pragma unroll
    for (int i = 0; i < kLines * 4; ++i) visit(lines_[i / 4].at[i % 4], i / 4, i % 4);
  }
};

}  // namespace pla::speculative
