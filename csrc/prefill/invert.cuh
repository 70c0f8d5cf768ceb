// The invert role, three warps: replaces N = -A by T = (I - N)^-1, in place, by block substitution.
//
// Warp 1 solves the diagonal tiles in fp32. Warps 2 and 3 then make the rest of each tile row, from right to left:
//
//   T[i, j] = (sum over j < m <= i of T[i, m] N[m, j]) T[j, j]
//
// Every operand is a high and a low fp16 part where a chunk is ill-conditioned. With one part, correlated keys and beta
// near 2 lose several percent, and near-collinear keys about double the state's error. Other chunks need only one.
#pragma once

#include "prefill/pipeline.cuh"
#include "ptx/math.cuh"

namespace pla::prefill {

// One part is enough while no token overshoots, with beta |k|^2 above the first limit, and the squares of the diagonal
// tiles' entries below the diagonal add up to at most the second. One repeated key gives 60 beta / (2 - beta).
constexpr float kMostStrength = 1.125f, kMostCoupling = 16.0f;

// Eight lanes for each tile. A lane solves for a row of its upper strip, and for one of its lower strip.
__device__ __forceinline__ void invert_diagonal_tiles(Triangles& triangles) {
  constexpr int kHalf = kTile / 2;
  const uint32_t lane = ptx::opaque(threadIdx.x) % 32, tile = lane / kHalf, row = lane % kHalf;
  const float strength =
      -fminf(triangles.diagonal_row(tile, row)[row], triangles.diagonal_row(tile, kHalf + row)[kHalf + row]);
  float upper[kHalf], lower[kTile] = {};
#pragma unroll
  for (int j = 0; j < kHalf; ++j) upper[j] = lower[kHalf + j] = j == row;
#pragma unroll
  for (int m = kTile - 1; m > 0; --m) {
#pragma unroll
    for (int first = 0; first < m; first += 4) {
      const Quad couplings = reinterpret_cast<const Quad*>(triangles.diagonal_row(tile, m))[first / 4];
#pragma unroll
      for (int j = first; j < min(first + 4, m); ++j) {
        lower[j] += lower[m] * couplings.at[j - first];
        if (m < kHalf) upper[j] += upper[m] * couplings.at[j - first];
      }
    }
  }
  __syncwarp();

  const auto store = [&](bool high, bool low) {
    const auto store_quarter = [&](int strip, int side, const SplitFragment& split) {
      uint8_t* at = triangles.bytes + Triangles::tile_offset(tile, tile) + strip * Triangles::kStripBytes + side * 128;
      if (high) reinterpret_cast<uint4*>(at + Triangles::kInverseHigh)[row] = bit_cast<uint4>(split.high);
      if (low) reinterpret_cast<uint4*>(at + Triangles::kInverseLow)[row] = bit_cast<uint4>(split.low);
    };
    store_quarter(0, 0, split_tile(upper));
    store_quarter(0, 1, {});
    store_quarter(1, 0, split_tile(lower));
    store_quarter(1, 1, split_tile(lower + kHalf));
  };
  // KDA's scan waits for this warp, so it does not wait to learn whether the low part is needed.
  constexpr bool kEagerLow = PLA_RULE == kKda;
  store(true, kEagerLow);

  float squares = -2.0f;  // less the diagonal's
  half2 pairs = {};
#pragma unroll
  for (const Fragment& entries : {round_tile(upper), round_tile(lower), round_tile(lower + kHalf)}) {
#pragma unroll
    for (const uint32_t pair : entries.quarter) pairs = __hfma2(bit_cast<half2>(pair), bit_cast<half2>(pair), pairs);
  }
  squares += __low2float(pairs) + __high2float(pairs);
  constexpr float kUnit = 1 << 10;
  const float coupling = strength <= kMostStrength ? fminf(squares, 2 * kMostCoupling) : 2 * kMostCoupling;
  const bool has_one_part =
      __reduce_add_sync(kAllLanes, __float2int_rn(coupling * kUnit)) <= int(kMostCoupling * kUnit);
  triangles.has_one_part() = has_one_part;
  if (!kEagerLow && !has_one_part) store(false, true);
}

template <bool kLow, bool kTranspose = false>
__device__ __forceinline__ SplitFragment load_split(uint32_t address) {
  return {ptx::load_fragment<kTranspose>(address + Triangles::kInverseHigh),
          kLow ? ptx::load_fragment<kTranspose>(address + Triangles::kInverseLow) : Fragment{}};
}

// Called by two warps: `last` is 2 for the tile rows 1 and 2, or 3 for that alone.
// A warp joins in at its row, so that all run one copy of the code.
template <bool kLow>
__device__ __forceinline__ void solve_tile_rows(Triangles& triangles, int last) {
  constexpr int kLastRow = kChunkTiles - 1;
  // KDA has no register in which to keep this from one chunk to the next.
  const uint32_t base = triangles.fragment_address(PLA_RULE == kKda ? ptx::opaque(lane_index()) : lane_index());
  // A tile's registers hold its sum, and then its part of T.
  struct Sum {
    float values[8];
  } tiles[kChunkTiles] = {};
  const auto add_product = [&](Sum& sum, const SplitFragment& left, int row, int column) {
    multiply_add<half, kLow>(sum.values, left, load_split<kLow, true>(base + Triangles::tile_offset(row, column)));
  };
  const auto store = [&](int row, int j, const Sum& tile) {
    const SplitFragment inverse = bit_cast<SplitFragment>(tile);
    ptx::store_fragment(base + Triangles::tile_offset(row, j) + Triangles::kInverseHigh, inverse.high);
    if (kLow) ptx::store_fragment(base + Triangles::tile_offset(row, j) + Triangles::kInverseLow, inverse.low);
  };
#pragma unroll 1
  for (int row = last == 2 ? 1 : 3;; ++row) {
#pragma unroll
    for (int j = 0; j < kLastRow; ++j) tiles[j] = {};
#pragma unroll
    for (int m = kLastRow; m > 0; --m) {
      if (m > row) continue;
      if (m == row) tiles[m] = bit_cast<Sum>(load_split<kLow>(base + Triangles::tile_offset(m, m)));
#pragma unroll
      for (int j = m - 1; j >= 0; --j) add_product(tiles[j], bit_cast<SplitFragment>(tiles[m]), m, j);
      Sum finished = {};
      add_product(finished, split_tile(tiles[m - 1].values), m - 1, m - 1);
      tiles[m - 1] = bit_cast<Sum>(split_tile(finished.values));
    }
    if (row == last) break;
    // Row 1 waits in the zero tile above the diagonal.
    store(0, 1, tiles[0]);
  }

  ptx::sync_threads(kInvertBarrier, 64);  // the lower rows have read this row's -A
#pragma unroll
  for (int j = 0; j < kLastRow; ++j) {
    if (j < last) store(last, j, tiles[j]);
  }
  if (last == 2) {
    store(1, 0, bit_cast<Sum>(load_split<kLow>(base + Triangles::tile_offset(0, 1))));
    store(0, 1, {});
  }
}

// Called by the warps 1, 2 and 3.
__device__ __forceinline__ void invert(Triangles& triangles, ptx::Barrier& diagonal_inverted, uint32_t phase,
                                       int warp) {
  if (warp == 1) {
    invert_diagonal_tiles(triangles);
    diagonal_inverted.arrive_as_warp();
  } else {
    diagonal_inverted.wait(phase);
    if (uniform(triangles.has_one_part())) solve_tile_rows<false>(triangles, warp);
    else solve_tile_rows<true>(triangles, warp);
  }
  ptx::fence_async_proxy();
}

// With several chunks in flight, the first warp is a chunk ahead of the other two.
template <typename Config>
__device__ __forceinline__ void run_invert(Shared<Config>& shared) {
  for (Turn<Config> turn = Turn<Config>::first_own();; turn.count += Config::kPreparingBlocks) {
    const uint32_t stage = turn.stage();
    const int warp = uniform(ptx::opaque(threadIdx.x)) / 32;
    shared.coupled[stage].wait(turn.phase());
    if (shared.chunk[stage].flags & Chunk::kEnd) return;
    invert(shared.ring.triangles(turn), shared.diagonal_inverted[stage], turn.phase(), warp);
    shared.inverted[stage].arrive_as_warp();
  }
}

}  // namespace pla::prefill
