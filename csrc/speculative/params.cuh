// The call as the kernels read it, and what a block keeps in shared memory.
#pragma once

#include <algorithm>

#include "speculative/operands.cuh"

namespace pla::speculative {

constexpr int kGroup = kThreads / 32;  // tokens that are worked on together, one to a warp

inline int in_whole_groups(int tokens) { return (tokens + kGroup - 1) / kGroup * kGroup; }

struct Vector {
  Quad quads[kHeadDim / 4];

  __device__ __forceinline__ float& operator[](uint32_t channel) { return reinterpret_cast<float*>(quads)[channel]; }
  __device__ __forceinline__ Quad& of_lane() { return quads[lane_index()]; }
};

// A token's key and query, decayed back to the starting state.
struct Probe {
  Vector key, query;
};

// Byte offsets in the dynamic shared memory, which starts with the head's state.
struct Layout {
  int keys, decays, updates, probes, carried_keys, carry, overlaps, bytes;
  int tokens;  // that `keys`, `decays` and a row of `overlaps` have room for
};

// With a window of 4, three fp32 heads fit a multiprocessor in every form but the replay of inputs.
inline Layout plan_shared_memory(const SpeculativeArguments& call) {
  const int entries = call.accepted.most, solved_entries = call.records.betas.data ? entries : 0;
  Layout layout = {.bytes = kHeadDim * kHeadDim * float_bytes(call.state.dtype)};
  const auto take = [&](int count, int size = sizeof(Vector)) { return (layout.bytes += count * size) - count * size; };
  layout.tokens = in_whole_groups(std::max<int>(call.drafts.window, solved_entries));
  layout.keys = take(layout.tokens);
  layout.decays = take(layout.tokens);
  layout.updates = take(std::max(layout.tokens, entries));
  // In a folded verify of one group, nothing needs the keys and decays once the probes are made.
  const bool probes_replace_keys = entries && !solved_entries && layout.tokens == kGroup;
  layout.probes = probes_replace_keys ? layout.keys : take(layout.tokens ? kGroup : 0, sizeof(Probe));
  layout.carried_keys = take(entries);
  layout.carry = take(entries ? 2 : 0);
  layout.overlaps = take(kGroup * layout.tokens, sizeof(float2));
  return layout;
}

struct Params {
  Layout layout;
  Activation activation;
  float scale, norm_eps;
  int blocks_per_request, heads_per_key;
  bool defers_keys;           // a kernel behind verify's records them
  SpeculativeArguments call;  // with strides in bytes
};

template <typename... Views>
void count_strides_in_bytes(Views&... views) {
  const auto convert = [](auto& view) {
    const int bytes = view.dtype == kInt64 ? 8 : view.dtype == kInt32 ? 4 : float_bytes(view.dtype);
    for (int64_t& stride : view.stride) stride *= bytes;
  };
  (convert(views), ...);
}

inline Params make_params(SpeculativeArguments call) {
  Drafts& drafts = call.drafts;
  Records& records = call.records;
  // An absent operand reads the start of `g` and is then ignored, which spares a branch around its load.
  if (drafts.gate.kind == kActivated) {
    drafts.gate.a_log = {drafts.g.data, drafts.g.dtype};
    drafts.gate.dt_bias = {drafts.g.data, drafts.g.dtype};
  }
  count_strides_in_bytes(call.state, records.keys, records.values, records.decays, records.betas, call.conv.convolved);
  count_strides_in_bytes(drafts.q, drafts.k, drafts.v, drafts.g, drafts.beta, drafts.out, drafts.saves);
  count_strides_in_bytes(drafts.gate.a_log, drafts.gate.dt_bias, drafts.norm_weight, drafts.norm_gate);
  count_strides_in_bytes(call.slots.indices, call.accepted.counts, call.accepted.path, records.rows.indices);
  count_strides_in_bytes(drafts.cu_seqlens, drafts.start_counts, drafts.parents, drafts.save_rows.indices);
  count_strides_in_bytes(call.tracking.rows.indices, call.tracking.steps, call.tracking.window_steps);
  count_strides_in_bytes(call.conv.window_rows.indices);
  for (ConvPart& part : call.conv.parts) count_strides_in_bytes(part.weight, part.bias, part.state, part.windows);
  return {.layout = call.state.data ? plan_shared_memory(call) : Layout{},
          .activation = Activation(drafts.gate),
          .scale = static_cast<float>(drafts.scale),
          .norm_eps = static_cast<float>(drafts.norm_eps),
          .heads_per_key = call.is_commit ? 1 : call.value_heads / drafts.heads,
          .defers_keys = !call.is_commit && call.accepted.counts.data && records.key_sharers > 1,
          .call = call};
}

// What a block works on.
struct Place {
  uint32_t layer, request, head;

  __device__ __forceinline__ Place(const Params& params, uint32_t layer_index, uint32_t block = blockIdx.x)
      : layer(layer_index), request(block / params.blocks_per_request), head(block % params.blocks_per_request) {}
};

__device__ __forceinline__ char* dynamic_shared() {
  extern __shared__ __align__(128) uint4 memory[];
  return reinterpret_cast<char*>(memory);
}

class Shared {
 public:
  __device__ __forceinline__ explicit Shared(const Params& params) : layout_(params.layout) {}

  // By token: k as it is used, exp(g), and u. Until a replay is over, the updates are those of its entries.
  __device__ __forceinline__ Vector& key(int token) const { return at<Vector>(layout_.keys)[token]; }
  __device__ __forceinline__ Vector& decay(int token) const { return at<Vector>(layout_.decays)[token]; }
  __device__ __forceinline__ Vector& update(int token) const { return at<Vector>(layout_.updates)[token]; }

  // By a token's place in its group.
  __device__ __forceinline__ Probe* probes() const { return at<Probe>(layout_.probes); }
  __device__ __forceinline__ float2* overlaps(int place) const {
    return at<float2>(layout_.overlaps) + place * layout_.tokens;
  }
  __device__ __forceinline__ bool probes_replace_keys() const { return layout_.probes == layout_.keys; }

  // Of a replay: each entry's key times all later decays, and the product of all decays as the sum of two parts.
  __device__ __forceinline__ Vector& carried_key(int entry) const { return at<Vector>(layout_.carried_keys)[entry]; }
  __device__ __forceinline__ Vector& carry_high() const { return at<Vector>(layout_.carry)[0]; }
  __device__ __forceinline__ Vector& carry_low() const { return at<Vector>(layout_.carry)[1]; }

 private:
  const Layout& layout_;

  template <typename T>
  __device__ __forceinline__ static T* at(int offset) {
    return reinterpret_cast<T*>(dynamic_shared() + offset);
  }
};

}  // namespace pla::speculative
