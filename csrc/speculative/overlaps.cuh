// The recurrence of a window, without the states in between. With D(a, t) the product of the decays after token a
// up to and with token t, and the sums over t's ancestors,
//
//   u_t = beta_t (v_t - S (D(-1, t) k_t) - sum u_a (k_a . D(a, t) k_t))
//   o_t =               S (D(-1, t) q_t) + sum u_a (k_a . D(a, t) q_t) + u_t (k_t . q_t)
//
// The two vectors that meet S are the token's probe, and the dot products are its overlaps. No decay is divided by.
#pragma once

#include "speculative/head.cuh"

namespace pla::speculative {

// A warp's token, as the recurrence takes it.
struct Token {
  Quad key, query, decay;
  float beta;
};

// Called by the whole block, for a group of tokens; `exists` is false in the warps that have none. The token's own
// overlap is (beta, k . q). The block must meet before it uses the results.
template <bool kQueries>
__device__ __forceinline__ void publish_probes(const Shared& shared, const Token& token, int index, bool exists,
                                               uint32_t ancestors) {
  if (exists) {
    shared.key(index).of_lane() = token.key;
    shared.decay(index).of_lane() = token.decay;
  }
  __syncthreads();
  Quad key = token.key * token.decay, query = token.query * token.decay;
  if (exists) {
    float2* overlaps = shared.overlaps(index % kGroup);
    const float2 own = {token.beta, kQueries ? warp_dot(token.key, token.query) : 0.0f};
    if (lane_index() == 0) overlaps[index] = own;
#pragma unroll 1
    while (ancestors) {
      const int nearest = 31 - __clz(ancestors);
      ancestors ^= 1u << nearest;
      const Quad earlier_key = shared.key(nearest).of_lane(), decay = shared.decay(nearest).of_lane();
      const float2 overlap = {warp_dot(earlier_key, key), kQueries ? warp_dot(earlier_key, query) : 0.0f};
      if (lane_index() == 0) overlaps[nearest] = overlap;
      key = key * decay;
      query = query * decay;
    }
  }
  if (shared.probes_replace_keys()) __syncthreads();
  Probe& probe = shared.probes()[index % kGroup];
  probe.key.of_lane() = key;
  if constexpr (kQueries) probe.query.of_lane() = query;
}

struct Solution {
  float update, output;  // the latter before its scale
};

// For the thread's own row, token by token. `place` is the token's in its group.
__device__ __forceinline__ Solution solve(const Shared& shared, int token, int place, uint32_t ancestors,
                                          float2 products, float value, bool has_beta) {
  const float2* overlaps = shared.overlaps(place);
#pragma unroll 1
  while (ancestors) {
    const int nearest = 31 - __clz(ancestors);
    ancestors ^= 1u << nearest;
    const float update = shared.update(nearest)[own_row()];
    const float2 overlap = overlaps[nearest];
    products = {fmaf(update, overlap.x, products.x), fmaf(update, overlap.y, products.y)};
  }
  const float2 own = overlaps[token];
  const float update = has_beta ? __fmul_rn(own.x, value - products.x) : value;
  shared.update(token)[own_row()] = update;
  return {update, fmaf(update, own.y, products.y)};
}

}  // namespace pla::speculative
