// The scan role, a warpgroup for each 64 value channels: the serial chain from one chunk's state to the next.
#pragma once

#include "prefill/advance.cuh"
#include "prefill/record.cuh"

namespace pla::prefill {

// After `chunks` chunks of the job's sequence. The lanes search 32 entries at a time.
__device__ __forceinline__ void store_checkpoints(const State& state, const PrefillArguments& call, const Job& job,
                                                  int chunks, int first_channel) {
  if (chunks > job.checkpoint_chunks) return;
  const View<2>& positions = call.checkpoint_positions;
  for (int first = 0; first < call.checkpoint_entries; first += 32) {
    const int entry = first + lane_index();
    bool due = entry < call.checkpoint_entries;
    if (due) {
      const int2 position = fetch_index(positions, job.sequence * positions.stride[0] + entry * positions.stride[1], 0);
      due = decode_index(position, positions.dtype) == chunks * kChunk;
    }
    for (uint32_t lanes = __ballot_sync(kAllLanes, due); lanes; lanes &= lanes - 1) {
      const int row = decode_row(fetch_row(call.checkpoint, job.sequence, first + __ffs(lanes) - 1), call.checkpoint);
      if (row != kNoRow) store_state(state, call.checkpoint.pool, row, job.head, first_channel);
    }
  }
}

// Clears the output rows before the first sequence and after the last, while the pipeline fills.
__device__ __forceinline__ void clear_unowned_rows(const PrefillArguments& call, int warp, int warps) {
  const int2 first = fetch_offset(call, 0), last = fetch_offset(call, call.sequences);
  const int begin = decode_offset(first, call), owned = max(decode_offset(last, call) - begin, 0);
  for (int index = blockIdx.x * warps + warp; index < call.tokens - owned; index += gridDim.x * warps) {
    half* row = static_cast<half*>(call.out.data) + (index < begin ? index : index + owned) * call.out.stride[0];
    for (int head = 0; head < call.value_heads; ++head) {
      reinterpret_cast<uint2*>(row + head * call.out.stride[1])[lane_index()] = {};
    }
  }
}

// A warp's rows of the state.
struct WarpRows {
  int index;  // among the kStateWarps of a head

  __device__ __forceinline__ int first_channel() const { return index * kTile; }
};

// The segment before a cut and the warm-up after it each swap a sketch of their state in. The later one compares.
// That catches whatever the gates cannot tell: a huge state or huge values earlier on, NaN, and keys that carry KDA's
// state from channel to channel.
__device__ __forceinline__ void check_cut(const State& state, const Params& params, const Job& job, int cut,
                                          WarpRows rows) {
  constexpr float kTolerance = 0x1p-8f;  // two runs that agree still differ by their fp16 roundings
  Workspace& workspace = params.workspace();
  const float own = sketch_state(state);
  const uint32_t other = atomicExch(&workspace.sketches[cut][32 * rows.index + lane_index()], __float_as_uint(own));
  // The verdict must not depend on which came later.
  const float bound = kTolerance * warp_max(fmaxf(fabsf(own), fabsf(__uint_as_float(other))));
  const bool agrees = fabsf(own - __uint_as_float(other)) <= bound && isfinite(bound);
  if (other != kNoSketch && !agrees) workspace.rejected[job.split_head] = true;
}

__device__ __forceinline__ void begin_job(State& state, const Params& params, const Job& job, WarpRows rows) {
  const auto [kind, index] = job.source;
  if (kind == Endpoint::kHandOver) ptx::wait_for_flag(params.workspace().handed_over[index][rows.index]);
  if (kind == Endpoint::kNone || kind == Endpoint::kIdentity) {
    clear_state(state, kind == Endpoint::kIdentity, rows.first_channel());
  } else {
    const View<4>& pool = kind == Endpoint::kPool ? params.call.initial.pool : params.saved_states;
    load_state(state, pool, index, job.head, rows.first_channel());
  }
}

__device__ __forceinline__ void end_job(const State& state, const Params& params, const Job& job, WarpRows rows) {
  const auto [kind, index] = job.target;
  if (kind == Endpoint::kSketch) {
    check_cut(state, params, job, index, rows);
  } else if (kind != Endpoint::kNone) {
    const View<4>& pool = kind == Endpoint::kPool ? params.call.final.pool : params.saved_states;
    store_state(state, pool, index, job.head, rows.first_channel());
    if (kind == Endpoint::kHandOver) ptx::raise_flag(params.workspace().handed_over[index][rows.index]);
  }
}

// Scans the chunks of one job.
template <typename Config>
class JobScan {
 public:
  __device__ __forceinline__ JobScan(State& state, const Params& params, Shared<Config>& shared, Turn<Config>& turn,
                                     int chunks, int group, int warp)
      : state_(state),
        params_(params),
        shared_(shared),
        turn_(turn),
        end_(turn.count + chunks),
        group_(group),
        warp_(warp) {
    if (chunks) begin_chunk(turn);
  }

  __device__ __forceinline__ int chunks_left() const { return end_ - turn_.count; }

  template <bool kOutputs>
  __device__ __forceinline__ void scan_chunk(bool has_values) {
    const uint32_t stage = turn_.stage();
    if constexpr (Config::kMakesRecords) {
      auto& ring = shared_.ring;
      finish_record<Element>({ring.readout(turn_), ring.update(turn_), ring.coefficients(turn_)}, ring.space, gates_,
                             strip(), [&] { shared_.coupled[stage].arrive_as_warp(); });
      shared_.inverted[stage].arrive_as_warp();
    }
    // This late, so that KDA's state arrives while its record is made.
    if (unscaled_) [[unlikely]]
      choose_scale(state_);
    unscaled_ = params_.call.batch_invariant;  // as in a call that begins with the next chunk
    advance<Config, kOutputs>(state_, shared_, turn_, group_, warp_, has_values, [&] {
      if (chunks_left() > 1) begin_chunk({turn_.count + 1});
      else gates_ = {};  // frees their registers
    });
    shared_.scanned[stage].arrive_as_warp();
    ++turn_.count;
  }

 private:
  using Element = typename Config::Element;
  State& state_;
  const Params& params_;
  Shared<Config>& shared_;
  Turn<Config>& turn_;
  const uint32_t end_;
  const int group_, warp_;
  bool unscaled_ = true;
  StripGates gates_ = {};

  __device__ __forceinline__ int strip() const { return group_ * kGroupWarps + warp_; }

  __device__ __forceinline__ void begin_chunk(Turn<Config> turn) {
    if constexpr (Config::kMakesRecords) {
      auto& ring = shared_.ring;
      shared_.loaded[turn.stage()].wait(turn.phase());
      gates_ = begin_record<Element>(ring.readout(turn), ring.coefficients(turn), ring.space.tiles.g, params_,
                                     ring.space, strip());
    }
  }
};

// An empty job still takes a turn, which the other roles spend on whatever the stage held.
template <typename Config>
__device__ __forceinline__ void pass_turn(Shared<Config>& shared, Turn<Config>& turn) {
  const uint32_t stage = turn.stage();
  if constexpr (Config::kMakesRecords) {
    shared.coupled[stage].arrive_as_warp();
    shared.inverted[stage].arrive_as_warp();
  } else {
    shared.prepared[stage].wait(turn.phase());
  }
  if constexpr (Config::kRule != kLightning) shared.inverted[stage].wait(turn.phase());
  shared.values_loaded[turn.value_stage()].wait(turn.value_phase());
  shared.scanned[stage].arrive_as_warp();
  ++turn.count;
}

template <typename Config>
__device__ __forceinline__ void run_scan(const Params& params, Shared<Config>& shared, int group, int warp) {
  const PrefillArguments& call = params.call;
  if (params.pass == 0) clear_unowned_rows(call, group * kGroupWarps + warp, Config::kScanGroups * kGroupWarps);

  Turn<Config> turn = {0};
  for (uint32_t count = 0;; ++count) {
    shared.loaded[turn.stage()].wait(turn.phase());
    const Job& job = shared.job(count);
    const int chunks = uniform(job.chunks);
    if (chunks < 0) break;
    const auto rows = [&] { return WarpRows{(job.first_panel + group) * kGroupWarps + warp}; };

    State state;
    JobScan<Config> scan(state, params, shared, turn, chunks, group, warp);
    begin_job(state, params, job, rows());
    if (chunks == 0) {
      pass_turn(shared, turn);
    } else {
      const auto has_values = [&] { return !Config::kPlanned || job.source.kind != Endpoint::kIdentity; };
      const auto store_due_checkpoints = [&] {
        if (call.checkpoint_entries) [[unlikely]]
          store_checkpoints(state, call, job, job.first_chunk + job.chunks - scan.chunks_left(),
                            rows().first_channel());
      };
      if constexpr (Config::kSkipsOutputs) {
        for (int left = uniform(job.silent_chunks); left > 0; --left) scan.template scan_chunk<false>(has_values());
        if (job.warms_up) check_cut(state, params, job, blockIdx.x, rows());
        while (scan.chunks_left()) {
          scan.template scan_chunk<true>(true);
          store_due_checkpoints();
        }
      } else {
        for (int silent = Config::kPlanned ? uniform(job.silent_chunks) : 0; scan.chunks_left();) {
          scan.template scan_chunk<true>(silent <= 0 || has_values());
          if (--silent < 0) store_due_checkpoints();
          else if (silent == 0 && job.warms_up) check_cut(state, params, job, blockIdx.x, rows());
        }
      }
    }
    end_job(state, params, job, rows());
  }
  if constexpr (Config::kMakesRecords) shared.coupled[turn.stage()].arrive_as_warp();
}

}  // namespace pla::prefill
