// KDA's products K K^T and Q K^T, in which every channel has a decay of its own between two tokens. The fast way.
//
// Each half of the chunk has a pivot in its middle. The decay from token j to token i of that half is that from j to
// the pivot times that from the pivot to i, so one product serves the half. Either factor may exceed 1, by the decay
// of at most 16 tokens. That needs fp32's range, and tf32 has it with fp16's precision.
//
// A warpgroup takes a half, and a warp a strip of it, whose keys and queries are its 16 rows of the product.
#pragma once

#include "prefill/channel_gates.cuh"
#include "prefill/rescale.cuh"
#include "prefill/strip_publisher.cuh"
#include "ptx/wgmma.cuh"

namespace pla::prefill {

// The log decays of the chunk's four tiles of tokens.
struct TileSums {
  // Enough for a gate bounded at -5.
  static constexpr float kLeast = -116.0f;

  Quad tiles[kChunkTiles];

  __device__ __forceinline__ explicit TileSums(const RecordSpace& space) {
    const uint32_t lane = ptx::opaque(lane_index());
#pragma unroll
    for (int tile = 0; tile < kChunkTiles; ++tile)
      tiles[tile] = space.strip_sums[2 * tile][lane] + space.strip_sums[2 * tile + 1][lane];
  }

  // The same in every warp.
  __device__ __forceinline__ bool fit_halves() const {
    bool fit = true;
#pragma unroll
    for (int i = 0; i < kChunkTiles * kLaneChannels; ++i) fit &= tiles[i / 4].at[i % 4] >= kLeast;
    return __all_sync(kAllLanes, fit);
  }
};

__device__ __forceinline__ Quad exp2_of(const Quad& x) {
  return {ptx::exp2(x.at[0]), ptx::exp2(x.at[1]), ptx::exp2(x.at[2]), ptx::exp2(x.at[3])};
}

// By value, as a choice between two references would put both in local memory.
__device__ __forceinline__ Quad choose(bool first, const Quad& a, const Quad& b) {
  const auto at = [&](int c) { return ptx::select(first, a.at[c], b.at[c]); };
  return {at(0), at(1), at(2), at(3)};
}

// As a square, so that it may be subnormal. The build must not flush those to zero.
__device__ __forceinline__ Quad tiny_exp2_of(const Quad& x) {
  const Quad root = exp2_of(x * repeated(0.5f));
  return root * root;
}

__device__ __forceinline__ uint2 rounded(const Quad& x) {
  return {pack<half>(x.at[0], x.at[1]), pack<half>(x.at[2], x.at[3])};
}

// Multiplies a half's later tokens by the `kColumns` earlier ones, and writes the warp's part of the triangles.
template <int kColumns>
__device__ __forceinline__ void multiply_half(const auto& later, const auto& earlier, const StripPublisher& publisher,
                                              auto meanwhile) {
  float products[kColumns / 2];
  const auto rows = ptx::Descriptor::swizzled(ptx::shared_address(later));
  const auto columns = ptx::Descriptor::swizzled(ptx::shared_address(earlier));
  ptx::wgmma_fence();
  ptx::wgmma<float, kColumns, false>(products, rows, columns);
#pragma unroll
  for (int step = 1; step < kHeadDim / 8; ++step) {
    const uint32_t panel = step / 4, within = step % 4 * 32;
    ptx::wgmma<float, kColumns>(products, rows + (panel * sizeof(later[0]) + within),
                                columns + (panel * sizeof(earlier[0]) + within));
  }
  ptx::wgmma_commit();
  ptx::run_here(meanwhile);
  ptx::wgmma_wait<0>();
  ptx::pin(products);
  meet_other_strips();  // the triangles take the operands' place
  publisher.publish(products);
}

// Calls `coupled` once the warp has written its part of A, and then finishes the record.
template <typename Element>
__device__ __forceinline__ void make_by_halves(const RecordParts& record, RecordSpace& space, const StripGates& gates,
                                               const TileSums& sums, int warp, auto coupled) {
  // Both operands are lifted clear of underflow, and by a further half of what tf32 cuts off on average.
  constexpr float kLift = 8.0005f, kProductUnit = 0x1p-16f;
  constexpr uint32_t kStride = KeysAndQueries::kPanelStride;
  const uint32_t lane = ptx::opaque(lane_index());
  const bool second_half = warp >= kStrips / 2;

  // All are read before any is replaced, or each read would wait for the write before it.
  const auto in_place = [&](int matrix, int t) -> uint2& {
    return four_channels<uint2, kStride>(key_strip(record.readout, warp) + matrix * sizeof(Panel), t, lane);
  };
  uint2 rows[2][kStrip];
#pragma unroll
  for (int i = 0; i < 2 * kStrip; ++i) {
    const int matrix = i / kStrip, t = i % kStrip;
    const uint2 raw = in_place(matrix, t);
    const uint32_t shrink = space.shrinks[warp][matrix][t];
    rows[matrix][t] = {multiply_pairs<Element>(raw.x, shrink), multiply_pairs<Element>(raw.y, shrink)};
  }

  const Quad(&tiles)[kChunkTiles] = sums.tiles;
  const Quad middle = tiles[1] + tiles[2], none = {};
  const Quad from_start = tiny_exp2_of(tiles[0] + choose(second_half, middle, none) + repeated(kReadoutLift - kLift));
  const Quad to_end = tiny_exp2_of(tiles[3] + choose(second_half, none, middle) - repeated(kLift));
  const Quad to_boundary = exp2_of(tiles[1]), from_boundary = exp2_of(tiles[2]);
  if (warp == 0) {
    // From the sum, since a product of 64 approximate exponentials would bias a slow decay.
    const Quad decay = exp2_of(tiles[0] + middle + tiles[3]);
    PerToken& decays = record.coefficients.channel_decay[lane / 16];
    reinterpret_cast<float2&>(decays[lane % 16 * 4]) = {decay.at[0], decay.at[1]};
    reinterpret_cast<float2&>(decays[lane % 16 * 4 + 2]) = {decay.at[2], decay.at[3]};
  }

  // From the pivot to the token before the strip.
  Quad log_decay = none;
  if (warp % 2) log_decay = space.strip_sums[warp - 1][lane];
  if (warp % 4 < 2) log_decay = log_decay - choose(second_half, tiles[2], tiles[0]);
  log_decay = log_decay + repeated(kLift);

  HalfOperands& operands = space.halves;
  Strip(&later)[2] = operands.later[second_half][0][warp % 4];
  constexpr uint32_t kWideStride = sizeof(operands.before_second[0]);
  Quad earlier[kStrip];
#pragma unroll
  for (int t = 0; t < kStrip; ++t) {
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) log_decay.at[c] = fmaf(gates.tokens[t].at[c], gates.unit, log_decay.at[c]);
    const Quad from_pivot = exp2_of(log_decay);
    const Quad to_pivot = exp2_of(repeated(2 * kLift) - log_decay);
#pragma unroll
    for (int matrix = 0; matrix < 2; ++matrix) {
      const Quad row = unpack_quad<Element>(rows[matrix][t]), decayed = row * from_pivot;
      four_channels<Quad, kWideStride>(&later[matrix], t, lane) = decayed;
      in_place(matrix, t) = rounded(decayed * from_start);
      if (matrix == 0) earlier[t] = row * to_pivot;
    }
  }
  if (second_half) {
#pragma unroll
    for (int t = 0; t < kStrip; ++t)
      four_channels<Quad, kWideStride>(&operands.before_second[0][warp], t, lane) = earlier[t];
  } else {
#pragma unroll
    for (int t = 0; t < kStrip; ++t) {
      four_channels<Quad, kWideStride / 2>(&operands.before_first[0][warp], t, lane) = earlier[t];
      // In two steps, whose product could underflow.
      four_channels<Quad, kWideStride>(&operands.before_second[0][warp], t, lane) =
          earlier[t] * to_boundary * from_boundary;
    }
  }
  ptx::fence_async_proxy();
  meet_other_strips();

  // The update's keys take the registers of the earlier ones.
  struct SplitQuad {
    uint2 high, low;
  };
  const auto split_update = [&] {
#pragma unroll
    for (int t = 0; t < kStrip; ++t) {
      const Quad key = earlier[t] * to_end;
      const SplitPair first = split_pair({key.at[0], key.at[1]}), second = split_pair({key.at[2], key.at[3]});
      earlier[t] = bit_cast<Quad>(SplitQuad{{first.high, second.high}, {first.low, second.low}});
    }
  };
  const StripPublisher publisher(record, space, warp, kProductUnit);
  if (second_half) multiply_half<kChunk>(operands.later[1], operands.before_second, publisher, split_update);
  else multiply_half<kChunk / 2>(operands.later[0], operands.before_first, publisher, split_update);
  coupled();
  uint8_t* const high = key_strip(record.update, warp);
#pragma unroll
  for (int t = 0; t < kStrip; ++t) {
    four_channels<uint2, kStride>(high, t, lane) = bit_cast<SplitQuad>(earlier[t]).high;
    four_channels<uint2, kStride>(high + sizeof(Panel), t, lane) = bit_cast<SplitQuad>(earlier[t]).low;
  }
}

}  // namespace pla::prefill
