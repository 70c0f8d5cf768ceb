// What the host works out for the kernels of a call.
#pragma once

#include <algorithm>

#include "prefill/costs.cuh"

namespace pla::prefill {

// By the bytes that the pools span.
inline bool may_overlap(const Rows& first, const Rows& second, int heads) {
  const auto begin = [](const Rows& rows) { return reinterpret_cast<uintptr_t>(rows.pool.data); };
  const auto end = [&](const Rows& rows) {
    const int64_t* const stride = rows.pool.stride;
    const int64_t last =
        (rows.stop - 1) * stride[0] + (heads - 1) * stride[1] + (kHeadDim - 1) * (stride[2] + stride[3]);
    return begin(rows) + (last + 1) * float_bytes(rows.pool.dtype);
  };
  return begin(first) && begin(second) && begin(first) < end(second) && begin(second) < end(first);
}

// All but the tensor maps.
inline Params params_for(const PrefillArguments& call) {
  const int teams = call.value_heads / call.team, slots = std::min(call.multiprocessors, kMostBlocks) / call.team;
  Params params = {.call = call,
                   .activation = Activation(call.gate),
                   .scale = static_cast<float>(call.scale),
                   .g_token_bytes = call.g.stride[0] * float_bytes(call.g.dtype),
                   .beta_token_bytes = call.beta.stride[0] * float_bytes(call.beta.dtype),
                   .value_heads = Divisor(call.value_heads),
                   .team = Divisor(call.team),
                   .group = Divisor(call.value_heads / call.heads),
                   .teams = Divisor(teams),
                   .slots = Divisor(slots),
                   .parts = Divisor(std::max(slots / teams, 1)),
                   .overwrites_initial = may_overlap(call.initial, call.final, call.value_heads) ||
                                         may_overlap(call.initial, call.checkpoint, call.value_heads)};
  if (!call.workspace) return params;
  const int chunks = chunks_of(call.tokens);
  const Outlook lone = outlook_for<PLA_RULE>(params, job_cost(chunks), chunks);
  if (call.sequences == 1) params.lone = lone;
  // If half heads are best even with all the tokens in one sequence, no plan is needed.
  if (PLA_RULE != kKda && lone.way == Outlook::kHalfHeads) params.call.workspace = nullptr;
  return params;
}

inline bool encode_maps(Params& params) {
  const PrefillArguments& call = params.call;
  return encode_token_map(params.q_map, call.q, call.tokens, call.heads) &&
         encode_token_map(params.k_map, call.k, call.tokens, call.heads) &&
         encode_token_map(params.v_map, call.v, call.tokens, call.value_heads) &&
         encode_token_map(params.out_map, call.out, call.tokens, call.value_heads) &&
         (PLA_RULE != kKda || encode_token_map(params.g_map, call.g, call.tokens, call.value_heads));
}

}  // namespace pla::prefill
