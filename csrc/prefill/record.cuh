// What KDA has in place of the prepare role: eight warps make the Record of a chunk, up to the inverse.
//
// With the symbols of kernel.cu, G now has a value for each key channel, and the decays move into the tiles:
//
//   readout = K' 2^G and Q' 2^G                                       [64, K] each
//   update  = K' 2^(G[last] - G), as a high and a low part            [64, K]
//   A, P    = as for GDN, with D inside the dot products (pivots.cuh)
//
// With one part of `update`, near-collinear keys under slow decay lose 2%: nothing corrects what is written off a key.
//
// The warps meet once they have rescaled K and Q, and at three levels of each panel.
#pragma once

#include "prefill/pipeline.cuh"
#include "prefill/rescale.cuh"

namespace pla::prefill {

// Where the parts of a record go. All but `update` are in shared memory.
struct RecordParts {
  KeysAndQueries &readout, &update;  // K and Q arrive in the first
  Triangles& triangles;
  RecordCoefficients& coefficients;
};

// Sets the decays of blocks of one token, and returns the sum of their logarithms, in base 2.
__device__ __forceinline__ float2 activate_gates(DecayingStrip& strip, const Params& params, const ChannelGates& gates,
                                                 int panel, int warp) {
  const PrefillArguments& call = params.call;
  const uint32_t lane = ptx::opaque(lane_index());
  float2 g[kStrip];
  const auto each = [&](auto convert) {
#pragma unroll
    for (int t = 0; t < kStrip; ++t) g[t] = convert(t);
  };
  if (call.g.dtype == kFloat32) {
    const uint8_t* rows = gates.g[2 * panel + lane / 16].bytes + warp * sizeof(Strip);
    each([&](int t) { return *reinterpret_cast<const float2*>(rows + (Panel::offset(t, 0) ^ lane % 16 * 8)); });
  } else {
    StripPairs pairs;
    load_pairs(pairs, ptx::shared_address(&gates.g[panel]) + warp * sizeof(Strip));
    if (call.g.dtype == kBFloat16) each([&](int t) { return unpack<nv_bfloat16>(pairs[t]); });
    else each([&](int t) { return unpack<half>(pairs[t]); });
  }

  const auto activate_as = [&](GateKind kind) {
    Activation activation = params.activation;
    activation.kind = kind;  // a constant, so that the loop has no branch
    const float rate = gates.rate;
    const float2 bias = reinterpret_cast<const float2*>(gates.dt_bias)[panel * 32 + lane];
    each([&](int t) {
      return float2{activation.log_decay(g[t].x, rate, bias.x), activation.log_decay(g[t].y, rate, bias.y)};
    });
  };
  if (call.gate.kind == kBounded) activate_as(kBounded);
  else if (call.gate.kind == kSoftplus) activate_as(kSoftplus);
  const int present = gates.tokens - warp * kStrip;
  if (present < kStrip) each([&](int t) { return t < present ? g[t] : float2{}; });

  float2 sum = {};
#pragma unroll
  for (int t = 0; t < kStrip; ++t) {
    const float2 log_decay = g[t] * float2{kLog2E, kLog2E};
    sum = sum + log_decay;
    strip.from_start[t] = exp2_of(log_decay);
    strip.to_end[t] = {1.0f, 1.0f};
  }
  return sum;
}

// The first four warps take the keys, and the others the queries.
template <typename Element>
__device__ __forceinline__ void rescale_and_publish(const RecordParts& record, const Params& params,
                                                    const ChannelGates& gates, int warp) {
  const bool keys = warp < kChunkTiles;
  const int tile = warp % kChunkTiles;
  auto& first = record.readout.panel[0];
  const float factor = rescale_rows<Element>(keys ? first.k : first.q, tile, params.call.normalize_qk);
  const uint32_t lane = ptx::opaque(lane_index());
  if (lane % 4 >= 2) return;
  const int token = tile * kTile + tile_row(2 * lane, lane);
  if (keys) {
    const float value = gates.beta[token] * factor;
    record.coefficients.value[token] = value;
    record.coefficients.prediction[token] = value * factor;
  } else {
    record.coefficients.output[token] = params.scale * factor;
  }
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

// Writes P and -A, with the zeros above the diagonal.
__device__ __forceinline__ void publish_products(const StripProducts& products, RecordCoefficients& coefficients,
                                                 Triangles& triangles, int warp) {
  const int tile = warp / 2, row = warp % 2 * kStrip + tile_row(0);
  const float strength = -coefficients.prediction[tile * kTile + row];
#pragma unroll
  for (int d = 0; d < kStrips; ++d) {
    if (d >= kStrips / 2 && warp < kStrips / 2) break;
    const int other = warp ^ d;
    const float* block = products.blocks[d];
    const float2 couplings = {strength * block[0], strength * block[1]};
    uint8_t* const at = triangles.bytes + Triangles::tile_offset(tile, other / 2) + warp % 2 * Triangles::kStripBytes +
                        other % 2 * 128 + 4 * lane_index();
    *reinterpret_cast<uint32_t*>(at + Triangles::kScores) = pack<half>(block[2], block[3]);
    if (d < 2) {
      *reinterpret_cast<float2*>(triangles.diagonal_row(tile, row) + other % 2 * kStrip + tile_column(0)) = couplings;
    } else {
      const SplitPair split = split_pair(couplings);
      *reinterpret_cast<uint32_t*>(at + Triangles::kInverseHigh) = split.high;
      *reinterpret_cast<uint32_t*>(at + Triangles::kInverseLow) = split.low;
    }
  }
}

// The gates have been read by the time that any warp writes a triangle.
template <typename Element>
__device__ __forceinline__ void make_record(const RecordParts& record, const Params& params, const ChannelGates& gates,
                                            PivotBuffers& pivots, int warp) {
  rescale_and_publish<Element>(record, params, gates, warp);
  meet_other_strips();

  StripProducts products;
#pragma unroll 1
  for (int panel = 0; panel < kHeadPanels; ++panel) {
    DecayingStrip strip;
    const float2 log_decay = activate_gates(strip, params, gates, panel, warp);
    const uint32_t keys = ptx::shared_address(&record.readout.panel[panel].k) + warp * sizeof(Strip);
    load_pairs(strip.keys, keys);
    strip.query_rows = keys + sizeof(Panel);
    products.add_within(keys, sizeof(Panel), 0);
    const Surroundings around = add_levels(products, strip, log_decay, pivots, panel, warp);

    strip.store_later(keys, strip.query_rows, around.before);
    store_update(record.update, strip, around.after, panel, warp);
    // From the sum, since a product of 64 approximate exponentials would bias a slow decay.
    if (warp == 0)
      reinterpret_cast<float2&>(record.coefficients.channel_decay[panel][2 * lane_index()]) = exp2_of(around.log_total);
  }
  publish_products(products, record.coefficients, record.triangles, warp);
  ptx::fence_async_proxy();
}

}  // namespace pla::prefill
