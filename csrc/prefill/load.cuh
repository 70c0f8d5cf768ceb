// The load role, one warp: walks the schedule, moves the tiles with TMA, and activates and sums the gates.
#pragma once

#include "prefill/pair.cuh"
#include "prefill/rehearsal.cuh"
#include "prefill/schedule.cuh"
#include "prefill/state.cuh"
#include "prefill/token_gates.cuh"
#include "prefill/transfers.cuh"

namespace pla::prefill {

// For the rules with one decay for each token.
template <typename Config>
struct GateSupplier {
  ChunkGates<Config::kRule == kGdn> gates;

  __device__ __forceinline__ void look_ahead(const Params& params, const Schedule<Config>& schedule,
                                             Turn<Config> turn) {
    if (schedule.chunk.flags & Chunk::kFirst) [[unlikely]] {
      const int skipped = turn.is_own() ? 0 : kChunk;  // in a pair, the other block may have the first chunk
      gates.open(params, schedule.token + skipped, schedule.tokens_to_load() - skipped, schedule.chunk.box.head);
    }
  }

  __device__ __forceinline__ void publish_gates(const Params& params, Shared<Config>& shared, Turn<Config> turn) {
    gates.publish(params, shared.ring.coefficients(turn));
    shared.loaded[turn.stage()].arrive_as_warp();
    // In the same turn, as the trip to memory takes most of a chunk's time.
    gates.advance(params, Config::kPreparingBlocks * kChunk);
  }
};

// How each kind of block is supplied with a chunk. `look_ahead` comes before its stage is free, and `supply` after.
// Outside a pair, the latter also stores the `finished` output: after the requests, if the block waits for those.
template <typename Config>
struct Supplier : GateSupplier<Config> {
  // The value buffer that came free is for an earlier chunk.
  __device__ __forceinline__ void supply(const Params& params, const Schedule<Config>& schedule, Shared<Config>& shared,
                                         Turn<Config> turn, Box finished) {
    constexpr int kValueLag = Config::kStages - kValueStages;
    const Chunk& chunk = schedule.chunk;
    ptx::Barrier& loaded = shared.loaded[turn.stage()];
    if (chunk.length && ptx::elect_one())
      request_tiles(shared.ring.readout(turn), params, chunk.box, schedule.key_head, chunk.has_output(), loaded);
    store_output(params, shared, turn, finished);
    const Turn<Config> due = {turn.count - kValueLag};
    const Chunk due_chunk = shared.chunk[due.stage()];  // early, so that the gates hide its latency
    this->publish_gates(params, shared, turn);
    if (turn.count >= kValueLag) request_values(params, shared, due, due_chunk);
    // The values wait for a free buffer until one chunk before their use. Only GDN's lasts long enough for a trip to
    // DRAM.
    if (Config::kRule != kGdn && chunk.has_values() && ptx::elect_one()) prefetch_values<Config>(params, chunk.box);
  }
};

template <typename Config>
  requires Config::kPaired
struct Supplier<Config> : GateSupplier<Config> {
  __device__ __forceinline__ void supply(const Params& params, const Schedule<Config>& schedule, Shared<Config>& shared,
                                         Turn<Config> turn, Box) {
    const Chunk& chunk = schedule.chunk;
    ptx::Barrier& loaded = shared.loaded[turn.stage()];
    if (turn.is_own()) {
      // The buffer's last chunk has been sent if the other block has room for the one after it.
      const Turn<Config> after_last = {turn.count - (Config::kStages - Config::kPreparingBlocks)};
      if (turn.count >= Config::kStages) shared.other_has_room[after_last.stage() / 2].wait(after_last.phase());
      if (chunk.length && ptx::elect_one())
        request_tiles(shared.ring.readout(turn), params, chunk.box, schedule.key_head, true, loaded);
      this->publish_gates(params, shared, turn);
    } else {
      expect_chunk(shared, turn);
      loaded.arrive_as_warp();
    }
    if (chunk.has_values() && ptx::elect_one()) prefetch_values<Config>(params, chunk.box);
  }
};

// The previous chunk is being made. It must not overwrite the output that is being stored, and it frees the space of
// the gates and then of its own values.
template <typename Config>
  requires Config::kMakesRecords
struct Supplier<Config> {
  __device__ __forceinline__ void look_ahead(const Params&, const Schedule<Config>&, Turn<Config>) {}

  __device__ __forceinline__ void supply(const Params& params, const Schedule<Config>& schedule, Shared<Config>& shared,
                                         Turn<Config> turn, Box finished) {
    const Chunk& chunk = schedule.chunk;
    const Turn<Config> previous = {turn.count - 1};
    ptx::Barrier &loaded = shared.loaded[turn.stage()], &gates_loaded = shared.ring.gates_loaded[turn.stage()];
    store_output(params, shared, turn, finished);
    if (chunk.length && ptx::elect_one())
      request_tiles(shared.ring.readout(turn), params, chunk.box, schedule.key_head, chunk.has_output(), loaded);
    loaded.arrive_as_warp();
    const GateRequest gates(params, chunk.box, chunk.flags & Chunk::kFirst);
    if (turn.count) {
      ptx::tma_wait_store_reads();
      shared.ring.stored[previous.stage()].arrive_as_warp();
      shared.ring.gates_taken[previous.stage()].wait(previous.phase());
    }
    if (chunk.length) gates.deliver(shared.ring.g, shared.ring.terms, gates_loaded);
    gates_loaded.arrive_as_warp();
    if (chunk.has_values() && ptx::elect_one()) prefetch_values<Config>(params, chunk.box);
    if (turn.count) {
      shared.coupled[previous.stage()].wait(previous.phase());
      request_values(params, shared, previous, shared.chunk[previous.stage()]);
    }
  }
};

template <typename Config>
  requires Config::kLoadsRecords
struct Supplier<Config> {
  const Record* record;

  __device__ __forceinline__ void look_ahead(const Params& params, const Schedule<Config>& schedule, Turn<Config>) {
    const Chunk& chunk = schedule.chunk;
    const int64_t index = record_index(schedule.job().sequence, schedule.token);
    record = static_cast<const Record*>(params.call.records) + (index * params.call.value_heads + chunk.box.head);
    if (chunk.length && ptx::elect_one()) {
      ptx::prefetch_l2(record, offsetof(Record, coefficients) + sizeof(RecordCoefficients));
      prefetch_values<Config>(params, chunk.box);
    }
  }

  __device__ __forceinline__ void supply(const Params& params, const Schedule<Config>& schedule, Shared<Config>& shared,
                                         Turn<Config> turn, Box finished) {
    store_output(params, shared, turn, finished);
    if (schedule.chunk.length && ptx::elect_one()) request_record(shared, turn, *record);
    for (ptx::Barrier* barriers : {shared.prepared, shared.inverted, shared.loaded})
      barriers[turn.stage()].arrive_as_warp();
    request_values(params, shared, turn, schedule.chunk);
  }
};

// The flags of the chunks in the ring, in a register. The load role would wait long for each read of shared memory.
template <typename Config>
class RecentFlags {
 public:
  __device__ __forceinline__ void add(int flags) { bits_ = bits_ << kWidth | flags; }

  // The latest is 1 back.
  __device__ __forceinline__ bool has(int back, Chunk::Flags flag) const { return bits_ & flag << kWidth * (back - 1); }

 private:
  static constexpr int kWidth = 5;
  static_assert(Chunk::kEnd >> (kWidth - 1) == 1 && kWidth * Config::kStages < 32);
  uint32_t bits_ = 0;
};

// Each turn retires the chunk in its stage, and puts the next one there.
template <typename Config>
__device__ __forceinline__ void run_load(const Params& params, Shared<Config>& shared) {
  Schedule<Config> schedule(shared);
  Supplier<Config> supplier;
  RecentFlags<Config> recent;
  for (Turn<Config> turn = {0}; !recent.has(Config::kStages, Chunk::kEnd); ++turn.count) {
    schedule.advance(params);
    const Chunk& chunk = schedule.chunk;
    supplier.look_ahead(params, schedule, turn);

    Box finished = box_at(0, 0, 0, 0);
    if (turn.count >= Config::kStages) {
      finished = shared.chunk[turn.stage()].output_box();
      shared.scanned[turn.stage()].wait(turn.phase() ^ 1);
      __syncwarp();
    } else {
      Rehearsal<Config>::await_end(shared, turn);
    }
    if (ptx::elect_one()) shared.chunk[turn.stage()] = chunk;
    supplier.supply(params, schedule, shared, turn, finished);
    // No sooner, since the next kernel's launch seems to prefetch its code, ahead of what this one still needs.
    if (Config::kPlanned && chunk.flags & Chunk::kEnd && params.leads_to_join) ptx::release_dependents();
    recent.add(chunk.flags);
    // A state is prefetched one chunk before the scan loads it. Any earlier, it delays tiles that are due sooner.
    if (turn.count >= Config::kStages - 1 && recent.has(Config::kStages - 1, Chunk::kFirst)) [[unlikely]] {
      const Chunk& soon = shared.chunk[(turn.count - (Config::kStages - 2)) % Config::kStages];
      prefetch_state(params.call.initial.pool, soon.initial_row, soon.box.head, soon.box.first_panel,
                     Config::kBlocksPerHead);
    }
  }
  ptx::tma_wait_store_reads();
}

}  // namespace pla::prefill
