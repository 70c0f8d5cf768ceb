// A chunk's operands on their way into shared memory, and its output on the way out.
#pragma once

#include "prefill/pipeline.cuh"

namespace pla::prefill {

// K, and with `queries` Q, for the same tokens as a box of values.
__device__ __forceinline__ void request_tiles(KeysAndQueries& tiles, const Params& params, Box value_box, int key_head,
                                              bool queries, ptx::Barrier& loaded) {
  loaded.expect_bytes(queries ? sizeof(tiles) : sizeof(tiles) / 2);
  const Box box = {value_box.row, 0, key_head, value_box.end};
#pragma unroll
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
__device__ __forceinline__ void request_values(const Params& params, Shared<Config>& shared, Turn<Config> turn) {
  const Chunk& chunk = shared.chunk[turn.stage()];
  ptx::Barrier& loaded = shared.values_loaded[turn.value_stage()];
  if (chunk.length && ptx::elect_one()) {
    const Box box = chunk.values_box();
    ptx::tma_wait_store_reads();
    loaded.expect_bytes(sizeof(shared.values[0]));
#pragma unroll
    for (int panel = 0; panel < Config::kScanGroups; ++panel) {
      ptx::tma_load(&shared.values[turn.value_stage()][panel], params.v_map, box.panel(panel), loaded);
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
      ptx::tma_store(params.out_map, box.panel(panel), &shared.values[turn.value_stage()][panel]);
    }
    ptx::tma_commit_stores();
  }
  __syncwarp();
}

__device__ __forceinline__ int gate_panels(const Params& params) {
  return kHeadDim * float_bytes(params.call.g.dtype) / kRowBytes;
}

// KDA's. Called by a whole warp, which then arrives on `loaded`.
__device__ __forceinline__ void request_gates(RecordSpace& space, const Params& params, Box box, ptx::Barrier& loaded) {
  const PrefillArguments& call = params.call;
  const int lane = lane_index(), tokens = box.length(), first_token = box.end - tokens, head = box.head;
  GateTerms& gates = space.terms;
  if (ptx::elect_one()) {
    const int panels = gate_panels(params);
    loaded.expect_bytes(panels * sizeof(Panel));
#pragma unroll 1
    for (int panel = 0; panel < panels; ++panel)
      ptx::tma_load(&space.tiles.g[panel], params.g_map, box.panel(panel), loaded);
    gates.tokens = tokens;
  }

  uint32_t beta[kChunk / 32] = {};
#pragma unroll
  for (int i = 0; i < kChunk / 32; ++i) {
    if (32 * i + lane < tokens)
      beta[i] = fetch_float(call.beta, offset_of(call.beta, first_token + 32 * i + lane, head));
  }
  if (const Gate& gate = call.gate; gate.kind != kActivated) {
    const uint32_t a_log = fetch_float(gate.a_log, offset_of(gate.a_log, head));
    uint32_t dt_bias[kHeadDim / 32];
#pragma unroll
    for (int i = 0; i < kHeadDim / 32; ++i)
      dt_bias[i] = fetch_float(gate.dt_bias, offset_of(gate.dt_bias, head, 32 * i + lane));
#pragma unroll
    for (int i = 0; i < kHeadDim / 32; ++i) gates.dt_bias[32 * i + lane] = decode_float(dt_bias[i], gate.dt_bias.dtype);
    if (lane == 0) gates.rate = fast_exp(decode_float(a_log, gate.a_log.dtype));
  }
#pragma unroll
  for (int i = 0; i < kChunk / 32; ++i) {
    const float activated = params.activation.beta(decode_float(beta[i], call.beta.dtype));
    gates.beta[32 * i + lane] = 32 * i + lane < tokens ? activated : 0.0f;
  }
}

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
