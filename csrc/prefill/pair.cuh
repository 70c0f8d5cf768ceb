// The two blocks of a GDN head are a cluster. Each prepares and inverts every other chunk, and copies it into the same
// stage of the other, whose barriers count the bytes.
//
//   role    threads  waits for                         moves                          signals
//   load    1 warp   scanned; if own, other_scanned    if own, Q, K, G and beta       loaded; else other_scanned there
//   send    1 warp   prepared; inverted                K', Q' 2^u; T and P            prepared and inverted there
//   store   1 warp   loaded, scanned (2 chunks back)   O out and V in                 values_loaded
#pragma once

#include "prefill/transfers.cuh"
#include "ptx/launch.cuh"

namespace pla::prefill {

__device__ __forceinline__ uint32_t other_block() { return blockIdx.x % 2 ^ 1; }

// The other block's stage is free, or this one's would not have been loaded.
template <typename Config>
__device__ __forceinline__ void run_send(Shared<Config>& shared) {
  for (auto turn = Turn<Config>::first_own();; turn.count += Config::kClusterBlocks) {
    shared.loaded[turn.stage()].wait(turn.phase());
    if (shared.chunk[turn.stage()].flags & Chunk::kEnd) return;
    const auto send = [&](ptx::Barrier& barrier, const auto&... parts) {
      barrier.wait(turn.phase());
      if (ptx::elect_one()) {
        ptx::fence_async_proxy();
        (ptx::send_bytes(other_block(), &parts, sizeof(parts), barrier), ...);
      }
      __syncwarp();
    };
    auto& ring = shared.ring;
    send(shared.prepared[turn.stage()], ring.coefficients(turn), ring.readout(turn));
    send(shared.inverted[turn.stage()], ring.triangles(turn));
  }
}

// By the load role of the other block.
template <typename Config>
__device__ __forceinline__ void expect_chunk(Shared<Config>& shared, Turn<Config> turn) {
  ptx::Barrier &prepared = shared.prepared[turn.stage()], &inverted = shared.inverted[turn.stage()];
  if (ptx::elect_one()) {
    if (turn.count >= Config::kStages) ptx::arrive_in(other_block(), shared.other_scanned[turn.stage() / 2]);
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
    if (turn.count >= kValueStages) {
      const Turn<Config> finished = {turn.count - kValueStages};
      shared.scanned[finished.stage()].wait(finished.phase());
      store_output(params, shared, finished, earlier.output_box());
    }
    request_values(params, shared, turn);
    earlier = previous;
    previous = chunk;
  }
  ptx::tma_wait_store_reads();
}

}  // namespace pla::prefill
