// The two blocks of a GDN head are a cluster. Each prepares and inverts every other chunk, and copies it to the other,
// whose barriers count the bytes. A block has three buffers for its own chunks, and one for those that it is sent.
//
//   role    threads  waits for                            moves                      signals
//   load    1 warp   scanned; if own, other_has_room      if own, Q, K, G and beta   loaded
//   send    1 warp   other_has_room, prepared; inverted   K', Q' 2^u; T and P        prepared and inverted there
//   store   1 warp   loaded, scanned (2 chunks back)      O out and V in             values_loaded; the other's room
#pragma once

#include "prefill/transfers.cuh"
#include "ptx/launch.cuh"

namespace pla::prefill {

__device__ __forceinline__ uint32_t other_block() { return blockIdx.x % 2 ^ 1; }

// It waits for room after the last chunk too, or its block could leave while the other still reads or signals.
template <typename Config>
__device__ __forceinline__ void run_send(Shared<Config>& shared) {
  for (auto turn = Turn<Config>::first_own();; turn.count += Config::kPreparingBlocks) {
    shared.loaded[turn.stage()].wait(turn.phase());
    const bool is_end = shared.chunk[turn.stage()].flags & Chunk::kEnd;
    shared.other_has_room[turn.stage() / 2].wait(turn.phase());
    if (is_end) return;
    const auto send = [&](ptx::Barrier& barrier, auto&... buffers) {
      barrier.wait(turn.phase());
      if (ptx::elect_one()) {
        (ptx::send_bytes(other_block(), &buffers[Config::kBuffers - 1], &buffers[turn.stage() / 2], sizeof(buffers[0]),
                         barrier),
         ...);
      }
      __syncwarp();
    };
    auto& ring = shared.ring;
    send(shared.prepared[turn.stage()], ring.coefficient_ring, ring.keys_and_queries);
    send(shared.inverted[turn.stage()], ring.triangle_ring);
  }
}

// By the load role of the other block.
template <typename Config>
__device__ __forceinline__ void expect_chunk(Shared<Config>& shared, Turn<Config> turn) {
  ptx::Barrier &prepared = shared.prepared[turn.stage()], &inverted = shared.inverted[turn.stage()];
  if (ptx::elect_one()) {
    prepared.expect_bytes(sizeof(Coefficients) + sizeof(KeysAndQueries));
    inverted.expect_bytes(sizeof(Triangles));
  }
  prepared.arrive_as_warp();
  inverted.arrive_as_warp();
}

// The load role would not keep up with this work too.
template <typename Config>
__device__ __forceinline__ void run_store(const Params& params, Shared<Config>& shared) {
  Chunk earlier = {}, previous = {};
  for (Turn<Config> turn = {0}; !(earlier.flags & Chunk::kEnd); ++turn.count) {
    shared.loaded[turn.stage()].wait(turn.phase());
    const Chunk chunk = shared.chunk[turn.stage()];
    static_assert(kValueStages == Config::kPreparingBlocks);
    const Turn<Config> finished = {turn.count - kValueStages};
    if (turn.count >= kValueStages) shared.scanned[finished.stage()].wait(finished.phase());
    if (!turn.is_own() && ptx::elect_one()) ptx::arrive_in(other_block(), shared.other_has_room[turn.stage() / 2]);
    store_output(params, shared, finished, earlier.output_box());
    request_values(params, shared, turn, chunk);
    earlier = previous;
    previous = chunk;
  }
  ptx::tma_wait_store_reads();
}

}  // namespace pla::prefill
