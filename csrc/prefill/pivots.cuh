// KDA's products K K^T and Q K^T for any decays, however strong. half_chunks.cuh has the fast way.
//
// Tokens j < i differ in a highest bit, their level. Between them lies a pivot, where the two blocks of 2^level tokens
// meet, and the decay from j to i is the decay from j to the pivot times that from the pivot to i. Both are at most 1,
// so nothing is divided and nothing overflows, and one matrix product serves all pairs of a level.
//
// A warp owns a strip of 8 tokens, and takes one panel of channels at a time, two channels to a lane. Levels 0 to 2
// stay within the warp. In levels 3 to 5 the warps after a pivot read the keys of those before it.
#pragma once

#include "prefill/channel_gates.cuh"
#include "prefill/rescale.cuh"
#include "prefill/strip_publisher.cuh"

namespace pla::prefill {

// A lane's two channels of each token of its strip, in fp16.
using StripPairs = uint32_t[kStrip];

// ldmatrix and stmatrix take a token's row as one 8 x 8 matrix, which gives each lane two neighbouring channels.
__device__ __forceinline__ uint32_t pairs_address(uint32_t strip, int half) {
  return strip + Panel::offset(4 * half + lane_index() / 8, lane_index() % 8);
}

__device__ __forceinline__ void load_pairs(StripPairs& pairs, uint32_t strip) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Fragment four = ptx::load_fragment(pairs_address(strip, half));
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[4 * half + i] = four.quarter[i];
  }
}

// Stores pair(token) for the eight tokens.
__device__ __forceinline__ void store_pairs(uint32_t strip, auto pair) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int first = 4 * half;
    ptx::store_fragment(pairs_address(strip, half), {pair(first), pair(first + 1), pair(first + 2), pair(first + 3)});
  }
}

__device__ __forceinline__ float2 operator*(float2 a, float2 b) { return {a.x * b.x, a.y * b.y}; }
__device__ __forceinline__ float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }
__device__ __forceinline__ float2 exp2_of(float2 x) { return {ptx::exp2(x.x), ptx::exp2(x.y)}; }

__device__ __forceinline__ uint32_t decayed(uint32_t pair, float2 decay) {
  return bit_cast<uint32_t>(__hmul2(bit_cast<half2>(pair), __float22half2_rn(decay)));
}

// One panel of a strip, with its decays within blocks that double from level to level.
struct DecayingStrip {
  StripPairs keys;
  uint32_t query_rows;        // in shared memory, as there are no registers for them
  float2 from_start[kStrip];  // of the token's block, through the token
  float2 to_end[kStrip];      // of the token's block, from after the token

  __device__ __forceinline__ void double_blocks(int block) {
#pragma unroll
    for (int pivot = block; pivot < kStrip; pivot += 2 * block) {
#pragma unroll
      for (int t = pivot - block; t < pivot; ++t) to_end[t] = to_end[t] * from_start[pivot + block - 1];
#pragma unroll
      for (int t = pivot; t < pivot + block; ++t) from_start[t] = from_start[t] * from_start[pivot - 1];
    }
  }

  // The keys and the queries, decayed from a pivot that lies `before` ahead of the strip.
  __device__ __forceinline__ void store_later(uint32_t key_strip, uint32_t query_strip, float2 before) const {
    store_pairs(key_strip, [&](int t) { return decayed(keys[t], from_start[t] * before); });
    StripPairs queries;
    load_pairs(queries, query_rows);
    store_pairs(query_strip, [&](int t) { return decayed(queries[t], from_start[t] * before); });
  }
};

// A warp's rows of both products. Block d is against strip `own ^ d`, and stays zero if that is a later one.
// Of its four floats, the first two are of K K^T and the others of Q K^T.
struct StripProducts {
  float blocks[kStrips][4] = {};

  // The pairs of one level within the strip. Block 0 gives the diagonal.
  __device__ __forceinline__ void add_within(uint32_t keys, uint32_t to_queries, int block) {
    float sums[4] = {blocks[0][0], blocks[0][1], blocks[0][2], blocks[0][3]};
#pragma unroll
    for (int tile = 0; tile < kPanel / kTile; ++tile) {
      const Fragment rows = load_stacked(keys, to_queries, tile);
      ptx::mma<half>(sums, rows, rows.quarter[0], rows.quarter[2]);
    }
    const uint32_t lane = ptx::opaque(lane_index());
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = tile_row(0, lane), column = tile_column(i, lane), distance = row ^ column;
      if (block ? row > column && distance / block == 1 : distance == 0) blocks[0][i] = sums[i];
    }
  }

  // Against the `span` strips before the pivot.
  __device__ __forceinline__ void add_across(uint32_t keys, uint32_t to_queries, const Strip* earlier, int own,
                                             int span) {
    const uint32_t lane = ptx::opaque(lane_index());
#pragma unroll
    for (int half_panel = 0; half_panel < 2; ++half_panel) {
      const Fragment left = load_stacked(keys, to_queries, 2 * half_panel);
      const Fragment right = load_stacked(keys, to_queries, 2 * half_panel + 1);
#pragma unroll
      for (int d = span; d < 2 * span; ++d) {
        const Fragment columns = ptx::load_fragment(ptx::shared_address(earlier + (own ^ d)) +
                                                    Panel::offset(lane % 8, 4 * half_panel + lane / 8));
        ptx::mma<half>(blocks[d], left, columns.quarter[0], columns.quarter[1]);
        ptx::mma<half>(blocks[d], right, columns.quarter[2], columns.quarter[3]);
      }
    }
  }
};

// The decay of a lane's channels over the rest of the chunk.
struct Surroundings {
  float2 before = {1.0f, 1.0f}, after = {1.0f, 1.0f};
};

// Adds one panel at all six levels. All eight warps call it, with the sum of their strip's log decays.
// It leaves the strip's decays as those of a block of 8.
__device__ __forceinline__ Surroundings add_levels(StripProducts& products, DecayingStrip& strip, float2 log_decay,
                                                   PivotBuffers& buffers, int panel, int warp) {
  const uint32_t keys = ptx::shared_address(buffers.own[warp]), queries = keys + sizeof(Strip);
  buffers.log_decays[panel][warp][lane_index()] = log_decay;
#pragma unroll
  for (int level = 0; level < kStripLevels; ++level) {
    const int block = 1 << level;
    store_pairs(keys, [&](int t) { return decayed(strip.keys[t], t & block ? strip.from_start[t] : strip.to_end[t]); });
    StripPairs plain;
    load_pairs(plain, strip.query_rows);
    store_pairs(queries, [&](int t) { return t & block ? decayed(plain[t], strip.from_start[t]) : plain[t]; });
    __syncwarp();
    products.add_within(keys, sizeof(Strip), block);
    __syncwarp();
    strip.double_blocks(block);
  }

  Surroundings around;
#pragma unroll
  for (int level = 0; level < kStripLevels; ++level) {
    const int span = 1 << level;
    if (warp & span) {
      strip.store_later(keys, queries, around.before);
    } else {
      store_pairs(ptx::shared_address(&buffers.earlier[level][warp]),
                  [&](int t) { return decayed(strip.keys[t], strip.to_end[t] * around.after); });
    }
    meet_other_strips();
    float2 across = buffers.log_decays[panel][warp ^ span][lane_index()];
#pragma unroll
    for (int d = span + 1; d < 2 * span; ++d) across = across + buffers.log_decays[panel][warp ^ d][lane_index()];
    if (warp & span) {
      products.add_across(keys, sizeof(Strip), buffers.earlier[level], warp, span);
      __syncwarp();
      around.before = around.before * exp2_of(across);
    } else {
      around.after = around.after * exp2_of(across);
    }
  }
  return around;
}

// Takes the warp's strip of one panel, and leaves its keys and queries in fp16. Returns the sum of its log decays.
template <typename Element>
__device__ __forceinline__ float2 open_panel(DecayingStrip& strip, uint32_t keys,
                                             const RecordCoefficients& coefficients, const GateTiles& log_decays,
                                             int panel, int warp) {
  const uint32_t lane = ptx::opaque(lane_index());
  strip.query_rows = keys + sizeof(Panel);
#pragma unroll
  for (int matrix = 1; matrix >= 0; --matrix) {
    load_pairs(strip.keys, keys + matrix * sizeof(Panel));
    store_pairs(keys + matrix * sizeof(Panel), [&](int t) {
      return strip.keys[t] = shrunk_to_half<Element>(strip.keys[t], coefficients.shrinks[warp][matrix][t]);
    });
  }
  __syncwarp();

  const uint8_t* rows = log_decays[2 * panel + lane / 16].bytes + warp * sizeof(Strip);
  float2 sum = {};
#pragma unroll
  for (int t = 0; t < kStrip; ++t) {
    const float2 log_decay = *reinterpret_cast<const float2*>(rows + (Panel::offset(t, 0) ^ lane % 16 * 8));
    sum = sum + log_decay;
    strip.from_start[t] = exp2_of(log_decay);
    strip.to_end[t] = {1.0f, 1.0f};
  }
  return sum;
}

// A token's panel is one line, in shared or in global memory.
__device__ __forceinline__ void store_update(KeysAndQueries& update, const DecayingStrip& strip, float2 after,
                                             int panel, int warp) {
  const uint32_t lane = ptx::opaque(lane_index());
  uint8_t* const rows = update.panel[panel].k.bytes + warp * sizeof(Strip);
#pragma unroll
  for (int t = 0; t < kStrip; ++t) {
    const SplitPair key = split_pair(unpack<half>(strip.keys[t]) * (strip.to_end[t] * after));
    uint8_t* const high = rows + (Panel::offset(t, 0) ^ 4 * lane);
    *reinterpret_cast<uint32_t*>(high) = key.high;
    *reinterpret_cast<uint32_t*>(high + sizeof(Panel)) = key.low;
  }
}

template <typename Element>
__device__ __forceinline__ void make_by_pivots(const RecordParts& record, RecordSpace& space, const StripGates& gates,
                                               int warp) {
  // Through shared memory, since a lane has other channels here.
#pragma unroll
  for (int t = 0; t < kStrip; ++t)
    four_gates(space.for_pivots.log_decays, warp, t, ptx::opaque(lane_index())) =
        gates.tokens[t] * repeated(gates.unit);

  StripProducts products;
#pragma unroll 1
  for (int panel = 0; panel < kHeadPanels; ++panel) {
    DecayingStrip strip;
    const uint32_t keys = ptx::shared_address(key_strip(record.readout, warp)) + panel * KeysAndQueries::kPanelStride;
    const float2 log_decay =
        open_panel<Element>(strip, keys, record.coefficients, space.for_pivots.log_decays, panel, warp);
    products.add_within(keys, sizeof(Panel), 0);
    const Surroundings around = add_levels(products, strip, log_decay, space.tiles.pivots, panel, warp);

    const float lift = power_of_two(kReadoutLift);
    strip.store_later(keys, strip.query_rows, around.before * float2{lift, lift});
    store_update(record.update, strip, around.after, panel, warp);
  }
  ptx::fence_async_proxy();
  meet_other_strips();

  StripPublisher(record, space, warp, 1.0f).publish_by_distance(products.blocks);
}

}  // namespace pla::prefill
