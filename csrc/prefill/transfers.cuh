// A chunk's operands on their way into shared memory, and its output on the way out.
#pragma once

#include "prefill/pipeline.cuh"

namespace pla::prefill {

// K, and with `queries` Q, for the same tokens as a box of values.
__device__ __forceinline__ void request_tiles(KeysAndQueries& tiles, const Params& params, Box value_box, int key_head,
                                              bool queries, ptx::Barrier& loaded) {
  loaded.expect_bytes(queries ? sizeof(tiles) : sizeof(tiles) / 2);
  const Box box = {value_box.row, 0, key_head, value_box.end};
#pragma unroll 1
  for (int panel = 0; panel < kHeadPanels; ++panel) {
    ptx::tma_load(&tiles.panel[panel].k, params.k_map, box.panel(panel), loaded);
    if (queries) ptx::tma_load(&tiles.panel[panel].q, params.q_map, box.panel(panel), loaded);
  }
}

template <typename Config>
__device__ __forceinline__ void prefetch_values(const Params& params, Box box) {
#pragma unroll
  for (int panel = 0; panel < Config::kScanGroups; ++panel) ptx::tma_prefetch_l2(params.v_map, box.panel(panel));
}

template <typename Config>
__device__ __forceinline__ void request_values(const Params& params, Shared<Config>& shared, Turn<Config> turn,
                                               const Chunk& chunk) {
  ptx::Barrier& loaded = shared.values_loaded[turn.value_stage()];
  if (chunk.length && ptx::elect_one()) {
    const Box box = chunk.value_box();
    ptx::tma_wait_store_reads();
    loaded.expect_bytes(Config::kScanGroups * sizeof(Panel));
#pragma unroll
    for (int panel = 0; panel < Config::kScanGroups; ++panel) {
      ptx::tma_load(&shared.ring.values(turn)[panel], params.v_map, box.panel(panel), loaded);
    }
  }
  loaded.arrive_as_warp();
}

// Of the chunk that has left this turn's stage.
template <typename Config>
__device__ __forceinline__ void store_output(const Params& params, Shared<Config>& shared, Turn<Config> turn, Box box) {
  static_assert(Config::kStages % kValueStages == 0);
  if (box.length() && ptx::elect_one()) {
    ptx::fence_async_proxy();  // for the scan's stores, where it would hold up the serial chain
#pragma unroll
    for (int panel = 0; panel < Config::kScanGroups; ++panel) {
      ptx::tma_store(params.out_map, box.panel(panel), &shared.ring.values(turn)[panel]);
    }
    ptx::tma_commit_stores();
  }
  __syncwarp();
}

__device__ __forceinline__ int gate_panels(const Params& params) {
  return kHeadDim * float_bytes(params.call.g.dtype) / kRowBytes;
}

// KDA's gates, as a whole warp brings them. The small terms are fetched before their space is free, and those of the
// head only if it is a new one.
class GateRequest {
 public:
  __device__ __forceinline__ GateRequest(const Params& params, Box box, bool new_head)
      : params_(params), box_(box), has_head_terms_(new_head && params.call.gate.kind != kActivated) {
    const PrefillArguments& call = params.call;
    const int lane = lane_index(), first_token = box.end - box.length();
#pragma unroll
    for (int i = 0; i < kChunk / 32; ++i) {
      if (32 * i + lane < box.length()) beta_[i] = fetch_scalar(call.beta, first_token + 32 * i + lane, box.head);
    }
    if (!has_head_terms_) return;
    a_log_ = fetch_scalar(call.gate.a_log, box.head);
#pragma unroll
    for (int i = 0; i < kHeadDim / 32; ++i) dt_bias_[i] = fetch_scalar(call.gate.dt_bias, box.head, 32 * i + lane);
  }

  // The warp then arrives on `loaded`.
  __device__ __forceinline__ void deliver(GateTiles& g, GateTerms& terms, ptx::Barrier& loaded) const {
    const PrefillArguments& call = params_.call;
    const int lane = lane_index();
    if (ptx::elect_one()) {
      const int panels = gate_panels(params_);
      loaded.expect_bytes(panels * sizeof(Panel));
#pragma unroll 1
      for (int panel = 0; panel < panels; ++panel) ptx::tma_load(&g[panel], params_.g_map, box_.panel(panel), loaded);
      terms.tokens = box_.length();
    }
#pragma unroll
    for (int i = 0; i < kChunk / 32; ++i) {
      const float activated = params_.activation.beta(beta_[i].decode(call.beta.dtype));
      terms.beta[32 * i + lane] = 32 * i + lane < box_.length() ? activated : 0.0f;
    }
    if (!has_head_terms_) return;
    terms.rate = fast_exp(a_log_.decode(call.gate.a_log.dtype));
#pragma unroll
    for (int i = 0; i < kHeadDim / 32; ++i) terms.dt_bias[32 * i + lane] = dt_bias_[i].decode(call.gate.dt_bias.dtype);
  }

 private:
  const Params& params_;
  Box box_;
  bool has_head_terms_;
  RawScalar beta_[kChunk / 32] = {}, dt_bias_[kHeadDim / 32] = {}, a_log_ = {};
};

// A record comes in two parts, which stand in for the prepare and invert roles.
template <typename Config>
__device__ __forceinline__ void request_record(Shared<Config>& shared, Turn<Config> turn, const Record& from) {
  Record& to = shared.ring.records[turn.stage()];
  ptx::Barrier &prepared = shared.prepared[turn.stage()], &inverted = shared.inverted[turn.stage()];
  constexpr int kLateBytes = sizeof(to.update) + sizeof(to.triangles);
  prepared.expect_bytes(sizeof(to.readout) + sizeof(to.coefficients));
  ptx::tma_load(&to.coefficients, &from.coefficients, sizeof(to.coefficients), prepared);
  ptx::tma_load(&to.readout, &from.readout, sizeof(to.readout), prepared);
  inverted.expect_bytes(kLateBytes);
  ptx::tma_load(&to.update, &from.update, kLateBytes, inverted);
}

}  // namespace pla::prefill
