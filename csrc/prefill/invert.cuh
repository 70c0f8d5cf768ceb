// The invert role, three warps: replaces N = -A by T = (I - N)^-1, in place, by block substitution.
//
// The diagonal tiles are solved in fp32. Warp i of 1, 2, 3 then makes the rest of tile row i, from right to left:
//
//   T[i, j] = (sum over j < m <= i of T[i, m] N[m, j]) T[j, j]
//
// Every operand is a high and a low fp16 part. With one part, near-collinear keys and beta near 2 lose several percent.
#pragma once

#include "prefill/pipeline.cuh"
#include "ptx/math.cuh"

namespace pla::prefill {

// Half a warp for each tile, one lane for each row.
__device__ __forceinline__ void invert_diagonal_tile(Triangles& triangles, int tile) {
  const int row = ptx::opaque(lane_index()) % kTile;
  float x[kTile];
#pragma unroll
  for (int j = 0; j < kTile; ++j) x[j] = j == row;
#pragma unroll
  for (int m = kTile - 1; m > 0; --m) {
    const float4* couplings = reinterpret_cast<const float4*>(triangles.diagonal_row(tile, m));
#pragma unroll
    for (int j = 0; j < m; j += 4) {
      const float4 n = couplings[j / 4];
      x[j] += x[m] * n.x;
      if (j + 1 < m) x[j + 1] += x[m] * n.y;
      if (j + 2 < m) x[j + 2] += x[m] * n.z;
      if (j + 3 < m) x[j + 3] += x[m] * n.w;
    }
  }
  __syncwarp();

  uint8_t* destination =
      triangles.bytes + Triangles::tile_offset(tile, tile) + row / 8 * Triangles::kStripBytes + row % 8 * 16;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const SplitFragment split = split_tile(x + 8 * side);
    *reinterpret_cast<uint4*>(destination + side * 128 + Triangles::kInverseHigh) = bit_cast<uint4>(split.high);
    *reinterpret_cast<uint4*>(destination + side * 128 + Triangles::kInverseLow) = bit_cast<uint4>(split.low);
  }
}

template <bool kTranspose = false>
__device__ __forceinline__ SplitFragment load_split(uint32_t address) {
  return {ptx::load_fragment<kTranspose>(address + Triangles::kInverseHigh),
          ptx::load_fragment<kTranspose>(address + Triangles::kInverseLow)};
}

// sum += left * (the stored tile at `right_address`)
__device__ __forceinline__ void multiply_add(float (&sum)[8], const SplitFragment& left, uint32_t right_address) {
  const SplitFragment right = load_split<true>(right_address);
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int q = 2 * side;
    ptx::mma<half>(sum + 4 * side, left.high, right.high.quarter[q], right.high.quarter[q + 1]);
    ptx::mma<half>(sum + 4 * side, left.high, right.low.quarter[q], right.low.quarter[q + 1]);
    ptx::mma<half>(sum + 4 * side, left.low, right.high.quarter[q], right.high.quarter[q + 1]);
  }
}

// Makes the tile rows from `first` to `last`, of which only 1 and 2 may go together. `kWarps` warps call it.
// A warp joins in at its own row, so that all run one copy of the code.
template <int kWarps>
__device__ __forceinline__ void invert_tile_rows(Triangles& triangles, int first, int last) {
  constexpr int kLastRow = kChunkTiles - 1;
  const uint32_t base = triangles.fragment_address(lane_index());
  // A tile's registers hold its sum, and then its part of T.
  struct Sum {
    float values[8];
  } tiles[kChunkTiles] = {};
#pragma unroll 1
  for (int row = first;; ++row) {
#pragma unroll
    for (int j = 0; j < kLastRow; ++j) tiles[j] = {};
#pragma unroll
    for (int m = kLastRow; m > 0; --m) {
      if (m > row) continue;
      if (m == row) tiles[m] = bit_cast<Sum>(load_split(base + Triangles::tile_offset(m, m)));
#pragma unroll
      for (int j = m - 1; j >= 0; --j) {
        multiply_add(tiles[j].values, bit_cast<SplitFragment>(tiles[m]), base + Triangles::tile_offset(m, j));
      }
      Sum finished = {};
      multiply_add(finished.values, split_tile(tiles[m - 1].values), base + Triangles::tile_offset(m - 1, m - 1));
      tiles[m - 1] = bit_cast<Sum>(split_tile(finished.values));
    }
    if (kWarps == kLastRow || row == last) break;
    tiles[kLastRow] = tiles[0];  // row 1 waits where row 2 has nothing
  }

  ptx::sync_threads(kInvertBarrier, 32 * kWarps);  // the lower rows have read this row's N
  const auto store = [&](int row, int j, const Sum& tile) {
    const SplitFragment inverse = bit_cast<SplitFragment>(tile);
    ptx::store_fragment(base + Triangles::tile_offset(row, j) + Triangles::kInverseHigh, inverse.high);
    ptx::store_fragment(base + Triangles::tile_offset(row, j) + Triangles::kInverseLow, inverse.low);
  };
#pragma unroll
  for (int j = 0; j < kLastRow; ++j) {
    if (j < last) store(last, j, tiles[j]);
  }
  if (kWarps < kLastRow && first < last) store(1, 0, tiles[kLastRow]);
}

// As soon as can be. Called by the three warps, as rows 1, 2 and 3.
__device__ __forceinline__ void invert(Triangles& triangles, int row) {
  if (row < 3) invert_diagonal_tile(triangles, 2 * (row - 1) + lane_index() / kTile);
  ptx::sync_threads(kInvertBarrier, 32 * kInvertWarps);
  invert_tile_rows<kInvertWarps>(triangles, row, row);
  ptx::fence_async_proxy();
}

// GDN has several chunks in flight, so one warp solves the diagonal tiles a chunk ahead of the other two.
template <typename Config>
__device__ __forceinline__ void run_invert(Shared<Config>& shared) {
  for (Turn<Config> turn = {0};; ++turn.count) {
    const uint32_t stage = turn.stage();
    const int warp = uniform(ptx::opaque(threadIdx.x)) / 32;
    const bool follows = Config::kRule == kGdn && warp > 1;
    (follows ? shared.diagonal_inverted : shared.coupled)[stage].wait(turn.phase());
    const bool ended = uniform(shared.chunk[stage].flags) & Chunk::kEnd;

    Triangles& triangles = shared.ring.triangles(turn);
    if constexpr (Config::kRule != kGdn) {
      if (!ended) invert(triangles, warp);
    } else if (follows) {
      if (!ended) invert_tile_rows<2>(triangles, warp == 2 ? 1 : 3, warp);
    } else {
#pragma unroll 1
      for (int pair = 0; pair < 2 && !ended; ++pair) invert_diagonal_tile(triangles, 2 * pair + lane_index() / kTile);
      shared.diagonal_inverted[stage].arrive_as_warp();
    }
    if (ended) return;
    if constexpr (Config::kRule == kGdn) ptx::fence_async_proxy();
    shared.inverted[stage].arrive_as_warp();
  }
}

}  // namespace pla::prefill
