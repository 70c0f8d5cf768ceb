// KDA's gates for a strip of tokens, four channels to a lane.
#pragma once

#include "prefill/params.cuh"
#include "prefill/record_space.cuh"

namespace pla::prefill {

// A token's log decay in base 2 is `unit` times its entry.
struct StripGates {
  Quad tokens[kStrip];
  float unit = kLog2E;

  __device__ __forceinline__ StripGates(const Params& params, RecordSpace& space, int warp) {
    const PrefillArguments& call = params.call;
    const uint32_t lane = ptx::opaque(lane_index());
    void* const rows = space.tiles.g[0].bytes + warp * sizeof(Strip);
    const auto widen = [&]<typename Stored>(Stored) {
#pragma unroll
      for (int t = 0; t < kStrip; ++t) {
        const uint2 pairs = four_channels<uint2, sizeof(Panel)>(rows, t, lane);
        const float2 first = unpack<Stored>(pairs.x), second = unpack<Stored>(pairs.y);
        tokens[t] = {first.x, first.y, second.x, second.y};
      }
    };
    if (call.g.dtype == kBFloat16) {
      widen(nv_bfloat16{});
    } else if (call.g.dtype == kFloat16) {
      widen(half{});
    } else {
#pragma unroll
      for (int t = 0; t < kStrip; ++t) tokens[t] = four_channels<Quad, sizeof(Panel)>(rows, t, lane);
    }

    const Quad bias = reinterpret_cast<const Quad*>(space.terms.dt_bias)[lane];
    const float rate = space.terms.rate;
    if (call.gate.kind == kBounded) {
      const float slope = -kLog2E * rate;
      unit *= params.activation.lower_bound;
      replace([&](float g, int, int c) { return ptx::reciprocal(1.0f + ptx::exp2(g * slope + bias.at[c] * slope)); });
    } else if (call.gate.kind == kSoftplus) {
      Activation activation = params.activation;
      activation.kind = kSoftplus;  // a constant, so that the loop has no branch
      replace([&](float g, int, int c) { return activation.log_decay(g, rate, bias.at[c]); });
    }
    const int present = space.terms.tokens - warp * kStrip;
    if (present < kStrip) [[unlikely]] replace([&](float g, int t, int) { return t < present ? g : 0.0f; });
  }

  __device__ __forceinline__ Quad sum() const {
    Quad sum = tokens[0];
#pragma unroll
    for (int i = kLaneChannels; i < kStrip * kLaneChannels; ++i) sum.at[i % 4] += tokens[i / 4].at[i % 4];
    return sum * repeated(unit);
  }

 private:
  __device__ __forceinline__ void replace(auto convert) {
#pragma unroll
    for (int i = 0; i < kStrip * kLaneChannels; ++i)
      tokens[i / 4].at[i % 4] = convert(tokens[i / 4].at[i % 4], i / 4, i % 4);
  }
};

}  // namespace pla::prefill
