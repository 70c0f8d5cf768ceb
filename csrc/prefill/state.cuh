// A warp's 16 rows of the state: in registers, in the pool, and the scale between the two.
#pragma once

#include "prefill/params.cuh"
#include "ptx/math.cuh"
#include "ptx/wgmma.cuh"

namespace pla::prefill {

// The registers hold the state times 2^exponent. The exponent follows the data, so that everything rounded to fp16
// has its largest entries in [2^kLeast, 2^(kMost + 1)): room for a chunk's growth above, 15 octaves of full
// precision below. It moves only when they leave that range, which is rare.
struct State {
  static constexpr int kLeast = 1, kTarget = 4, kMost = 6;
  // A state that fades to nothing must not drive the scale so high that the next ordinary value overflows fp32.
  static constexpr int kLeastExponent = -126, kMostExponent = 80;

  float values[8 * kHeadTiles];
  int exponent;

  // Both take the warp's largest scaled magnitude.
  __device__ __forceinline__ static bool in_range(float largest) {
    return largest >= (1 << kLeast) && largest < (2 << kMost);
  }

  // Moves the exponent, and returns the factor that scaled data now need.
  __device__ __forceinline__ float follow(float largest) {
    const int shift =
        max(kLeastExponent - exponent, min(min(kTarget - exponent_of(largest), 126), kMostExponent - exponent));
    exponent += shift;
    return power_of_two(shift);
  }
};

template <int kCount>
__device__ __forceinline__ float largest_magnitude(const float (&values)[kCount]) {
  float largest[4] = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) largest[i % 4] = fmaxf(largest[i % 4], fabsf(values[i]));
  return fmaxf(fmaxf(largest[0], largest[1]), fmaxf(largest[2], largest[3]));
}

template <int kCount>
__device__ __forceinline__ void scale_all(float (&values)[kCount], float factor) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] *= factor;
  ptx::pin(values);
}

constexpr float kLeastHalf = 0x1p-24f;

// Never below what rounds to zero in fp16, since the fp32 values may have been that much.
template <int kCount>
__device__ __forceinline__ float largest_magnitude(const Fragment (&fragments)[kCount]) {
  half2 largest[2] = {__float2half2_rn(kLeastHalf), __float2half2_rn(kLeastHalf)};
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) {
    largest[i % 2] = __hmax2(largest[i % 2], __habs2(bit_cast<half2>(fragments[i / 4].quarter[i % 4])));
  }
  const half2 both = __hmax2(largest[0], largest[1]);
  return __half2float(__hmax(both.x, both.y));
}

__device__ __forceinline__ void* head_address(const View<4>& pool, int row, int head) {
  return float_address(pool, row * pool.stride[0] + head * pool.stride[1]);
}

__device__ __forceinline__ bool has_dense_heads(const View<4>& pool) {
  return pool.stride[2] * pool.stride[3] == kHeadDim;
}

// By a warp, as a bulk prefetch would hold up the tiles. The parts are equal runs of the head's bytes.
__device__ __forceinline__ void prefetch_state(const View<4>& pool, int row, int head, int part = 0, int parts = 1) {
  if (row == kNoRow || !has_dense_heads(pool)) return;
  const int bytes = kHeadDim * kHeadDim * float_bytes(pool.dtype) / parts;
  const char* const first = static_cast<char*>(head_address(pool, row, head)) + part * bytes;
#pragma unroll 1
  for (int offset = 0; offset < bytes; offset += 32 * ptx::kPrefetchBytes)
    ptx::prefetch_l2(first + ptx::kPrefetchBytes * lane_index() + offset);
}

// Calls visit(i, address, step) for each pair values[i], values[i + 1], which lie `step` elements apart in the pool.
template <typename Stored, bool kKeysLast, typename Visitor>
__device__ __forceinline__ void for_each_pair(const View<4>& pool, void* head, int first_channel, Visitor visit) {
  const int64_t value_stride = kKeysLast ? pool.stride[2] : 1, key_stride = kKeysLast ? 1 : pool.stride[3];
  Stored* corner =
      static_cast<Stored*>(head) + (first_channel + tile_row(0)) * value_stride + tile_column(0) * key_stride;
#pragma unroll
  for (int i = 0; i < 8 * kHeadTiles; i += 4, corner += 8 * key_stride) {
    visit(i, corner, key_stride);
    visit(i + 2, corner + 8 * value_stride, key_stride);
  }
}

// With its keys last, an fp32 state moves four floats to a lane, which halves the requests to L2. In KDA, that makes
// ptxas serialise wgmma.
template <typename Stored>
constexpr bool kMovesFours = std::is_same_v<Stored, float> && PLA_RULE != kKda;

// Of a row of a tile, an even lane then has its own and its neighbour's left pairs, and an odd lane both right ones.
// This trades one way or back.
__device__ __forceinline__ float4 trade_pairs(float4 own) {
  const bool is_odd = lane_index() % 2;
  const float x = __shfl_xor_sync(kAllLanes, ptx::select(is_odd, own.x, own.z), 1);
  const float y = __shfl_xor_sync(kAllLanes, ptx::select(is_odd, own.y, own.w), 1);
  return {ptx::select(is_odd, x, own.x), ptx::select(is_odd, y, own.y), ptx::select(is_odd, own.z, x),
          ptx::select(is_odd, own.w, y)};
}

// Calls visit(i, address) for each row of a tile, which the lane holds as values[i], [i + 1], [i + 4] and [i + 5].
__device__ __forceinline__ void for_each_four(const View<4>& pool, void* head, int first_channel, auto visit) {
  const int column = lane_index() % 2 * 8 + lane_index() / 2 % 2 * 4;
  float* const corner = static_cast<float*>(head) + (first_channel + tile_row(0)) * pool.stride[2] + column;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
#pragma unroll
    for (int tile = 0; tile < kHeadTiles; ++tile)
      visit(8 * tile + 2 * side, reinterpret_cast<float4*>(corner + 8 * side * pool.stride[2] + tile * kTile));
  }
}

template <typename Stored>
struct alignas(2 * sizeof(Stored)) StoredPair {
  Stored first, second;
};

template <typename Stored>
__device__ __forceinline__ void load_as(State& state, const View<4>& pool, void* head, int first_channel) {
  if (kMovesFours<Stored> && pool.stride[3] == 1) {
    for_each_four(pool, head, first_channel, [&](int i, const float4* address) {
      const float4 own = trade_pairs(*address);
      state.values[i] = own.x;
      state.values[i + 1] = own.y;
      state.values[i + 4] = own.z;
      state.values[i + 5] = own.w;
    });
  } else if (pool.stride[3] == 1) {
    for_each_pair<Stored, true>(pool, head, first_channel, [&](int i, const Stored* address, int64_t) {
      const StoredPair<Stored> pair = *reinterpret_cast<const StoredPair<Stored>*>(address);
      state.values[i] = pair.first;
      state.values[i + 1] = pair.second;
    });
  } else {
    for_each_pair<Stored, false>(pool, head, first_channel, [&](int i, const Stored* address, int64_t step) {
      state.values[i] = address[0];
      state.values[i + 1] = address[step];
    });
  }
}

template <typename Stored>
__device__ __forceinline__ void store_as(const State& state, const View<4>& pool, void* head, int first_channel) {
  const float unscale = power_of_two(-static_cast<int>(ptx::opaque(state.exponent)));
  if (kMovesFours<Stored> && pool.stride[3] == 1) {
    for_each_four(pool, head, first_channel, [&](int i, float4* address) {
      const float* const own = state.values + i;
      *address = trade_pairs({own[0] * unscale, own[1] * unscale, own[4] * unscale, own[5] * unscale});
    });
  } else if (pool.stride[3] == 1) {
    for_each_pair<Stored, true>(pool, head, first_channel, [&](int i, Stored* address, int64_t) {
      *reinterpret_cast<StoredPair<Stored>*>(address) = {state.values[i] * unscale, state.values[i + 1] * unscale};
    });
  } else {
    for_each_pair<Stored, false>(pool, head, first_channel, [&](int i, Stored* address, int64_t step) {
      address[0] = state.values[i] * unscale;
      address[step] = state.values[i + 1] * unscale;
    });
  }
}

// Leaves the state unscaled.
__device__ __forceinline__ void load_state(State& state, const View<4>& pool, void* head, int first_channel) {
  if (pool.dtype == kFloat32) load_as<float>(state, pool, head, first_channel);
  else if (pool.dtype == kBFloat16) load_as<nv_bfloat16>(state, pool, head, first_channel);
  else load_as<half>(state, pool, head, first_channel);
  state.exponent = 0;
}

__device__ __forceinline__ void restore_state(State& state, const SavedRows& rows) {
#pragma unroll
  for (int tile = 0; tile < kHeadTiles; ++tile) {
    const FloatTile saved = rows[tile].read<FloatTile>();
#pragma unroll
    for (int i = 0; i < 8; ++i) state.values[8 * tile + i] = saved.values[i];
  }
  state.exponent = 0;
}

// With `as_matrix`, in the form of the join's right operands.
__device__ __forceinline__ void save_state(const State& state, SavedRows& rows, bool as_matrix = false) {
  const float unscale = power_of_two(-state.exponent);
#pragma unroll
  for (int tile = 0; tile < kHeadTiles; ++tile) {
    FloatTile plain;
#pragma unroll
    for (int i = 0; i < 8; ++i) plain.values[i] = state.values[8 * tile + i] * unscale;
    if (as_matrix) {
      const SplitFragment split = split_tile<nv_bfloat16>(plain.values);
      rows[tile].write(SplitFragment{ptx::transpose_quarters(split.high), ptx::transpose_quarters(split.low)});
    } else {
      rows[tile].write(plain);
    }
  }
}

// Zero, or with `identity` rows of that.
__device__ __forceinline__ void clear_state(State& state, bool identity, int first_channel) {
  const int offset = identity ? first_channel + tile_row(0) - tile_column(0) : kHeadDim * 2;
#pragma unroll
  for (int i = 0; i < 8 * kHeadTiles; ++i) state.values[i] = tile_column(i, 0) - tile_row(i, 0) == offset;
  state.exponent = 0;
}

// Chooses the scale by the state alone, and not by its past.
__device__ __forceinline__ void choose_scale(State& state) {
  scale_all(state.values, power_of_two(-state.exponent));
  state.exponent = 0;
  scale_all(state.values, state.follow(warp_max(largest_magnitude(state.values))));
}

// The weights are scattered over [1, 2), with either sign.
__device__ __forceinline__ float sketch_state(const State& state) {
  float sums[4] = {};
#pragma unroll
  for (uint32_t i = 0; i < 8 * kHeadTiles; ++i) {
    const uint32_t bits = (i + 1) * (i + 1) * 0x9e3779b9u;
    sums[i % 4] += state.values[i] * __uint_as_float((bits & 0x807fffff) | 0x3f800000);
  }
  return (sums[0] + sums[1] + (sums[2] + sums[3])) * power_of_two(-state.exponent);
}

__device__ __forceinline__ void store_state(const State& state, const View<4>& pool, void* head, int first_channel) {
  if (pool.dtype == kFloat32) store_as<float>(state, pool, head, first_channel);
  else if (pool.dtype == kBFloat16) store_as<nv_bfloat16>(state, pool, head, first_channel);
  else store_as<half>(state, pool, head, first_channel);
}

}  // namespace pla::prefill
