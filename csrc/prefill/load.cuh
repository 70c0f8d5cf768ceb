// The load role, one warp: walks the schedule, moves every tile with TMA, and activates and sums the gates.
#pragma once

#include "prefill/schedule.cuh"
#include "prefill/state.cuh"
#include "prefill/token_map.cuh"

namespace pla::prefill {

// Any decay below this is zero in fp32. The floor keeps -inf out of the differences of running sums.
constexpr float kLogDecayFloor = -128.0f;

// A padded sequence loads no token, so it computes zeros whatever its inputs hold.
__device__ __forceinline__ int tokens_to_load(const Chunk& chunk) {
  return chunk.flags & Chunk::kPadding ? 0 : chunk.length;
}

// A lane's two neighbouring tokens.
struct RawGates {
  uint32_t g[2], beta[2], a_log, dt_bias;
};

__device__ __forceinline__ RawGates fetch_gates(const PrefillArguments& call, const Chunk& chunk) {
  RawGates raw = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int index = 2 * lane_index() + i;
    if (index < tokens_to_load(chunk)) {
      const int64_t token = chunk.token + index;
      raw.g[i] = fetch_float(call.g, token * call.g.stride[0] + chunk.head * call.g.stride[1]);
      raw.beta[i] = fetch_float(call.beta, token * call.beta.stride[0] + chunk.head * call.beta.stride[1]);
    }
  }
  if (call.gate.kind != kActivated && chunk.length) {
    raw.a_log = fetch_float(call.gate.a_log, chunk.head * call.gate.a_log.stride[0]);
    raw.dt_bias = fetch_float(call.gate.dt_bias, chunk.head * call.gate.dt_bias.stride[0]);
  }
  return raw;
}

__device__ __forceinline__ void publish_gates(const Params& params, const Chunk& chunk, const RawGates& raw,
                                              Coefficients& coefficients) {
  const PrefillArguments& call = params.call;
  const int lane = lane_index();
  const float rate = __expf(decode_float(raw.a_log, call.gate.a_log.dtype));
  const float dt_bias = decode_float(raw.dt_bias, call.gate.dt_bias.dtype);
  float log_decay[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const bool present = 2 * lane + i < tokens_to_load(chunk);
    const float g = kLog2E * params.activation.log_decay(decode_float(raw.g[i], call.g.dtype), rate, dt_bias);
    const float beta = params.activation.beta(decode_float(raw.beta[i], call.beta.dtype));
    log_decay[i] = !present ? 0.0f : g < kLogDecayFloor ? kLogDecayFloor : g;  // NaN passes, unlike in fmaxf
    coefficients.value[2 * lane + i] = present ? beta : 0.0f;
  }
  float sum = log_decay[0] + log_decay[1];
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const float earlier = __shfl_up_sync(kAllLanes, sum, distance);
    if (lane >= distance) sum += earlier;
  }
  const float before = __shfl_up_sync(kAllLanes, sum, 1);
  coefficients.log_decay[2 * lane] = (lane ? before : 0.0f) + log_decay[0];
  coefficients.log_decay[2 * lane + 1] = sum;
}

template <typename Config>
__device__ __forceinline__ void request_keys_and_queries(const Params& params, Shared<Config>& shared, Turn turn,
                                                         const Chunk& chunk) {
  const int head = chunk.head / (static_cast<int>(params.call.value_heads) / static_cast<int>(params.call.heads));
  ptx::Barrier& loaded = shared.loaded[turn.stage()];
  loaded.expect_bytes(sizeof(KeysAndQueries));
#pragma unroll
  for (int panel = 0; panel < kHeadPanels; ++panel) {
    const int4 box = box_at(chunk.token, tokens_to_load(chunk), head, panel);
    ptx::tma_load(&shared.keys_and_queries[turn.stage()].panel[panel].k, params.k_map, box, loaded);
    ptx::tma_load(&shared.keys_and_queries[turn.stage()].panel[panel].q, params.q_map, box, loaded);
  }
  // The values wait for a free buffer until one chunk before their use, too late for a trip to DRAM.
#pragma unroll
  for (int group = 0; group < Config::kScanGroups; ++group) {
    ptx::tma_prefetch_l2(params.v_map, box_at(chunk.token, tokens_to_load(chunk), chunk.head, chunk.first_panel + group));
  }
}

template <typename Config>
__device__ __forceinline__ void request_values(const Params& params, Shared<Config>& shared, Turn turn) {
  const Chunk chunk = shared.chunk[turn.stage()];
  ptx::Barrier& loaded = shared.values_loaded[turn.value_stage()];
  if (chunk.length && ptx::elect_one()) {
    ptx::tma_wait_store_reads();
    loaded.expect_bytes(Config::kScanGroups * sizeof(Panel));
#pragma unroll
    for (int group = 0; group < Config::kScanGroups; ++group) {
      const int4 box = box_at(chunk.token, tokens_to_load(chunk), chunk.head, chunk.first_panel + group);
      ptx::tma_load(&shared.values[turn.value_stage()][group], params.v_map, box, loaded);
    }
  }
  loaded.arrive_as_warp();
}

template <typename Config>
__device__ __forceinline__ void store_output(const Params& params, Shared<Config>& shared, Turn turn) {
  const Chunk chunk = shared.chunk[turn.stage()];
  shared.scanned[turn.stage()].wait(turn.phase());
  if (chunk.length && ptx::elect_one()) {
#pragma unroll
    for (int group = 0; group < Config::kScanGroups; ++group) {
      const int4 box = box_at(chunk.token, chunk.length, chunk.head, chunk.first_panel + group);
      ptx::tma_store(params.out_map, box, &shared.values[turn.value_stage()][group]);
    }
    ptx::tma_commit_stores();
  }
  __syncwarp();
}

// Turn n retires chunk n - 4, which frees the stage for chunk n and the value buffer for chunk n - 2.
template <typename Config>
__device__ __forceinline__ void run_load(const Params& params, Shared<Config>& shared) {
  Schedule<Config> schedule;
  for (Turn turn = {0};; ++turn.count) {
    schedule.advance(params.call);
    const Chunk& chunk = schedule.chunk;
    const RawGates gates = fetch_gates(params.call, chunk);

    if (turn.count >= kStages) {
      if (shared.chunk[turn.stage()].flags & Chunk::kEnd) break;
      store_output(params, shared, {turn.count - kStages});
    }
    if (ptx::elect_one()) {
      if (chunk.length) request_keys_and_queries(params, shared, turn, chunk);
      shared.chunk[turn.stage()] = chunk;
    }
    publish_gates(params, chunk, gates, shared.coefficients[turn.stage()]);
    shared.loaded[turn.stage()].arrive_as_warp();

    if (turn.count >= kStages - kValueStages) request_values(params, shared, {turn.count - (kStages - kValueStages)});
    if (chunk.flags & Chunk::kFirst && chunk.initial_row != kNoRow && ptx::elect_one()) {
      prefetch_state(params.call.initial.pool, chunk.initial_row, chunk.head);
    }
  }
  ptx::tma_wait_store_reads();
}

}  // namespace pla::prefill
