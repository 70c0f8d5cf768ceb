// The load role, one warp: walks the schedule, moves every tile with TMA, and activates and sums the gates.
#pragma once

#include "prefill/schedule.cuh"
#include "prefill/state.cuh"

namespace pla::prefill {

// Any decay below this is zero in fp32. The floor keeps -inf out of the differences of running sums.
constexpr float kLogDecayFloor = -128.0f;

// The gates of a lane's two neighbouring tokens, fetched before a stage is free and activated after.
template <bool kHasBeta>
class ChunkGates {
 public:
  // Once for each sequence and head.
  __device__ __forceinline__ void open(const PrefillArguments& call, int token, int head) {
    g_address_ = static_cast<const char*>(float_address(call.g, offset_of(call.g, token + 2 * lane_index(), head, 0)));
    if constexpr (!kHasBeta) return;
    beta_address_ = static_cast<const char*>(float_address(call.beta, offset_of(call.beta, token + 2 * lane_index(), head)));
    if (call.gate.kind == kActivated) return;
    a_log_ = fetch_float(call.gate.a_log, offset_of(call.gate.a_log, head));
    dt_bias_ = fetch_float(call.gate.dt_bias, offset_of(call.gate.dt_bias, head, 0));
  }

  // For each chunk in turn.
  __device__ __forceinline__ void fetch(const Params& params, int tokens) {
    present_ = tokens - 2 * lane_index();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (i < present_) {
        g_[i] = ptx::load_word_or_half(g_address_ + i * params.g_token_bytes, params.call.g.dtype == kFloat32);
        if constexpr (kHasBeta) beta_[i] = ptx::load_word_or_half(beta_address_ + i * params.beta_token_bytes, params.call.beta.dtype == kFloat32);
      }
    }
    g_address_ += kChunk * params.g_token_bytes;
    if constexpr (kHasBeta) beta_address_ += kChunk * params.beta_token_bytes;
  }

  __device__ __forceinline__ void publish(const Params& params, Coefficients& coefficients) const;

 private:
  const char *g_address_, *beta_address_;
  uint32_t g_[2] = {}, beta_[2] = {}, a_log_ = 0, dt_bias_ = 0;
  int present_;
};

template <bool kHasBeta>
__device__ __forceinline__ void ChunkGates<kHasBeta>::publish(const Params& params, Coefficients& coefficients) const {
  const PrefillArguments& call = params.call;
  const int lane = lane_index();
  float log_decay[2] = {decode_float(g_[0], call.g.dtype), decode_float(g_[1], call.g.dtype)};
  float beta[2] = {decode_float(beta_[0], call.beta.dtype), decode_float(beta_[1], call.beta.dtype)};
  if constexpr (!kHasBeta) {
    beta[0] = beta[1] = 1.0f;
  } else if (params.activation.kind != kActivated) {
    const float rate = fast_exp(decode_float(a_log_, call.gate.a_log.dtype));
    const float dt_bias = decode_float(dt_bias_, call.gate.dt_bias.dtype);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      log_decay[i] = params.activation.log_decay(log_decay[i], rate, dt_bias);
      beta[i] = params.activation.beta(beta[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float g = kLog2E * log_decay[i];
    log_decay[i] = i >= present_ ? 0.0f : g < kLogDecayFloor ? kLogDecayFloor : g;  // NaN passes, unlike in fmaxf
    (&coefficients.value[2 * lane])[i] = i < present_ ? beta[i] : 0.0f;
  }
  float sum = log_decay[0] + log_decay[1];
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const float earlier = __shfl_up_sync(kAllLanes, sum, distance);
    if (lane >= distance) sum += earlier;
  }
  const float before = __shfl_up_sync(kAllLanes, sum, 1);
  reinterpret_cast<float2&>(coefficients.log_decay[2 * lane]) = {(lane ? before : 0.0f) + log_decay[0], sum};
}

// K and Q for the same tokens as a box of values.
__device__ __forceinline__ void request_tiles(KeysAndQueries& tiles, const Params& params, int4 value_box, int key_head,
                                              ptx::Barrier& loaded) {
  loaded.expect_bytes(sizeof(tiles));
#pragma unroll
  for (int panel = 0; panel < kHeadPanels; ++panel) {
    const int4 box = {value_box.x, panel, key_head, value_box.w};
    ptx::tma_load(&tiles.panel[panel].k, params.k_map, box, loaded);
    ptx::tma_load(&tiles.panel[panel].q, params.q_map, box, loaded);
  }
}

template <typename Config>
__device__ __forceinline__ void request_keys_and_queries(const Params& params, Shared<Config>& shared, Turn<Config> turn,
                                                         int4 value_box, int key_head) {
  request_tiles(shared.ring.readout(turn), params, value_box, key_head, shared.loaded[turn.stage()]);
  // The values wait for a free buffer until one chunk before their use, too late for a trip to DRAM.
  ptx::tma_prefetch_l2(params.v_map, value_box);
}

template <typename Config>
__device__ __forceinline__ void request_values(const Params& params, Shared<Config>& shared, Turn<Config> turn) {
  const Chunk& chunk = shared.chunk[turn.stage()];
  ptx::Barrier& loaded = shared.values_loaded[turn.value_stage()];
  if (chunk.length && ptx::elect_one()) {
    const int4 box = chunk.load_box;
    ptx::tma_wait_store_reads();
    loaded.expect_bytes(sizeof(shared.values[0]));
    ptx::tma_load(shared.values[turn.value_stage()], params.v_map, box, loaded);
  }
  loaded.arrive_as_warp();
}

template <typename Config>
__device__ __forceinline__ void store_output(const Params& params, Shared<Config>& shared, Turn<Config> turn) {
  const Chunk chunk = shared.chunk[turn.stage()];
  shared.scanned[turn.stage()].wait(turn.phase());
  if (chunk.length && ptx::elect_one()) {
    ptx::tma_store(params.out_map, chunk.store_box, shared.values[turn.value_stage()]);
    ptx::tma_commit_stores();
  }
  __syncwarp();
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

// Turn n retires the chunk in its stage, which frees the stage for chunk n and a value buffer for an earlier one.
template <typename Config>
__device__ __forceinline__ void run_load(const Params& params, Shared<Config>& shared) {
  constexpr bool kHasRecords = Config::kRule == kKda;
  constexpr int kValueLag = Config::kStages - kValueStages;
  Schedule<Config> schedule;
  [[maybe_unused]] ChunkGates<Config::kRule == kGdn> gates;
  for (Turn<Config> turn = {0};; ++turn.count) {
    schedule.advance(params);
    const Chunk& chunk = schedule.chunk;
    [[maybe_unused]] const Record* record = find_record(params.call, chunk.sequence, schedule.token, chunk.head);
    if (chunk.flags & Chunk::kFirst) {
      if constexpr (!kHasRecords) gates.open(params.call, schedule.token, chunk.head);
      if (chunk.initial_row != kNoRow && ptx::elect_one()) prefetch_state(params.call.initial.pool, chunk.initial_row, chunk.head);
    }
    if constexpr (!kHasRecords) {
      gates.fetch(params, schedule.tokens_to_load());
    } else if (chunk.length && ptx::elect_one()) {
      ptx::prefetch_l2(record, offsetof(Record, coefficients) + sizeof(RecordCoefficients));
      ptx::tma_prefetch_l2(params.v_map, chunk.load_box);
    }

    if (turn.count >= Config::kStages) {
      if (shared.chunk[turn.stage()].flags & Chunk::kEnd) break;
      store_output(params, shared, {turn.count - Config::kStages});
    }
    if (ptx::elect_one()) {
      if (chunk.length) {
        if constexpr (kHasRecords) request_record(shared, turn, *record);
        else request_keys_and_queries(params, shared, turn, chunk.load_box, schedule.key_head);
      }
      shared.chunk[turn.stage()] = chunk;
    }
    if constexpr (kHasRecords) {
      shared.prepared[turn.stage()].arrive_as_warp();
      shared.inverted[turn.stage()].arrive_as_warp();
      shared.loaded[turn.stage()].arrive_as_warp();
      request_values(params, shared, turn);
    } else {
      if (turn.count >= kValueLag) request_values(params, shared, {turn.count - kValueLag});
      gates.publish(params, shared.ring.coefficients(turn));
      shared.loaded[turn.stage()].arrive_as_warp();
    }
  }
  ptx::tma_wait_store_reads();
}

}  // namespace pla::prefill
