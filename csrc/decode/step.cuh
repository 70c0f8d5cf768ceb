// One block's step, from the prefetch before the dependency wait to the last store.
#pragma once

#include "decode/inputs.cuh"
#include "decode/norm.cuh"
#include "decode/ring.cuh"

namespace pla::decode {

template <typename Config>
__device__ __forceinline__ Place first_place(const Params& params) {
  const uint32_t head = blockIdx.x / Config::kBlocksPerHead * (Config::kLayer ? params.heads_per_block : 1);
  return {.request = request_index(),
          .row = kNoRow,
          .head = static_cast<int>(head),
          .key_head = static_cast<int>(head / static_cast<uint32_t>(params.group)),
          .first_value = static_cast<int>(blockIdx.x % Config::kBlocksPerHead * Config::kRows)};
}

// Earlier kernels may still be writing anything, the slots included, so nothing read here outlives this function.
template <typename Config>
__device__ __forceinline__ void prefetch(const Params& params, Place place) {
  const DecodeArguments& call = params.call;
  const int2 slot = fetch_row(call.initial, place.request);
  Inputs<Config> inputs(true);
  inputs.template fetch<Hint>(call, place);
  if constexpr (Config::kLayer) Norm<Config>().template fetch<Hint>(call.layer, place);
  place.row = decode_row(slot, call.initial);
  if (place.row == kNoRow) return;
  if (threadIdx.x == 0) {
    prefetch_state(call.initial.pool, place.row, place.head, blockIdx.x % Config::kBlocksPerHead, Config::kBlocksPerHead);
    if constexpr (Config::kRing) ptx::prefetch_l2(fill_count(call.ring, place));
  }
  inputs.template fetch_history<Hint>(call, place);
}

template <typename Config>
__device__ __forceinline__ void clear_output(const DecodeArguments& call, const Place& place) {
  if (threadIdx.x >= Config::kRows) return;
  store_float(call.out, offset_of(call.out, place.request, place.head, place.first_value + threadIdx.x), 0.0f);
}

// The rest of the ring's new entry, besides the update, and its new count.
template <typename Config>
__device__ __forceinline__ void advance_ring(const Ring& ring, const Shared<Config>& shared, const Place& place,
                                             int fill, float key_factor) {
  const int channel = threadIdx.x;
  if (channel == 0) *fill_count(ring, place) = fill < ring.capacity ? fill + 1 : 0;
  if (channel >= kHeadDim || fill == ring.capacity) return;
  *ring_value(ring.keys, place, fill, channel) = __fmul_rn(shared.vector[kKey][channel], key_factor);
  if (channel == 0 || ring.decays.stride[3]) *ring_value(ring.decays, place, fill, channel) = shared.decay[channel];
}

template <typename Config>
__device__ __forceinline__ void step_head(const Params& params, Shared<Config>& shared, Staging<Config>& staging, Place place,
                                          int2 slot, int2 final_slot, bool first_head) {
  const DecodeArguments& call = params.call;
  const bool has_norm = Config::kLayer && call.layer.norm_weight.data;
  const bool meets_cluster = Config::kLayer && first_head && params.cluster_blocks > 1;
  const ptx::CachePolicy policy(call.streaming);
  const int first_tile = place.first_value / kTileRows, own_tiles = threadIdx.x / kGroupThreads * Config::kDepth;

  Inputs<Config> inputs(first_head);
  Norm<Config> norm;
  inputs.template fetch<Load>(call, place);
  if constexpr (Config::kLayer) norm.template fetch<Load>(call.layer, place);
  place.row = decode_row(slot, call.initial);
  if (place.row == kNoRow) return clear_output<Config>(call, place);

  int fill = Config::kRing ? __ldca(fill_count(call.ring, place)) : 0;
  inputs.template fetch_history<Load>(call, place);
#pragma unroll
  for (int level = 0; level < Config::kDepth; ++level) {
    staging.tiles[own_tiles + level].request(call.initial.pool, place, first_tile + own_tiles + level, policy);
  }
  if constexpr (Config::kRing) fill = request_entries<Config>(call.ring, place, fill, staging.entries());
  inputs.publish(params, shared);
  ptx::wait_for_copies();
  __syncthreads();
  if (meets_cluster) ptx::cluster_arrive();

  const auto normalizer = [&](Part part) {
    return call.normalize_qk ? rsqrtf(sum_of_four(shared.squares[part]) + kNormEpsilon) : 1.0f;
  };
  const float key_factor = normalizer(kKey), output_factor = params.scale * normalizer(kQuery);
  const bool defers = Config::kRing && fill < call.ring.capacity;
  const int final_row = Config::kLayer || Config::kRing ? place.row : decode_row(final_slot, call.final);

#pragma unroll 1
  for (int level = 0; level < Config::kDepth; ++level) {
    const Corner corner = thread_corner<Config>(first_tile + own_tiles + level);
    Tile tile = staging.tiles[own_tiles + level].read(corner);
    if constexpr (Config::kRing) replay(tile, staging.entries(), fill, corner);
    tile.decay(KeyVector(shared.decay, corner));

    KeyVector key(shared.vector[kKey], corner);
#pragma unroll
    for (float& x : key.at) x = __fmul_rn(x, key_factor);
    const RowVector predictions = tile.times(key, shared, 0);
    RowVector update = *reinterpret_cast<const RowVector*>(shared.vector[kValue] + corner.row - place.first_value);
    if (call.beta.data) {
#pragma unroll
      for (int i = 0; i < kThreadRows; ++i) update.at[i] = __fmul_rn(shared.beta, update.at[i] - predictions.at[i]);
    }
    tile.add_outer(update, key);
    if (!defers && final_row != kNoRow) store_tile<Config>(tile, call.final.pool, final_row, place.head, corner, policy);

    const float output = output_factor * tile.times(KeyVector(shared.vector[kQuery], corner), shared, 1).own(corner);
    if (RowVector::owns_one(corner)) {
      const int row = RowVector::own_row(corner);
      if (defers) *ring_value(call.ring.updates, place, fill, row) = update.own(corner);
      if (has_norm) shared.output[row - place.first_value] = output;
      else store_float(call.out, offset_of(call.out, place.request, place.head, row), output);
    }
  }

  if constexpr (Config::kRing) advance_ring(call.ring, shared, place, fill, key_factor);
  if constexpr (Config::kLayer) {
    if (meets_cluster) ptx::cluster_wait();
    inputs.shift_history(call, place);
    if (has_norm) norm.write_output(params, shared, place);
  }
}

}  // namespace pla::decode
