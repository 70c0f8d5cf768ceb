// One block's step on one head, from the load of its slot to the last store.
#pragma once

#include "decode/inputs.cuh"
#include "decode/lines.cuh"
#include "decode/ring.cuh"

namespace pla::decode {

// How a block's part of the state reaches it.
template <typename Config>
using Tiles = std::conditional_t<Config::kByLines, LineChunks<Config>, TileQueue<Config>>;

template <typename Config>
__device__ __forceinline__ void write_output(const typename Config::Params& params, const Place& place, uint32_t row,
                                             float output, bool wanted) {
  const bool is_half = !Config::kUsual && params.out.dtype == kFloat16;
  const uint16_t bits = is_half ? __half_as_ushort(output) : __bfloat16_as_ushort(output);
  ptx::store_half_word_if(wanted, params.out.at(place.request, place.head, row), bits);
}

template <typename Config>
__device__ __forceinline__ void clear_output(const typename Config::Params& params, const Place& place) {
  constexpr int kRows = Config::kTiles * kTileRows;
  write_output<Config>(params, place, place.part_of_head * kRows + threadIdx.x, 0.0f, threadIdx.x < kRows);
}

// Called by the whole block, once its inputs are published. A ring is full.
template <typename Config>
__device__ __forceinline__ void step_tiles(const typename Config::Params& params, Shared<Config>& shared,
                                           const Place& place, TileQueue<Config>& tiles,
                                           PendingUpdates<Config>& pending, const Slot& final_slot,
                                           bool meets_cluster) {
  const bool has_norm = Config::kLayer && params.has_norm;
  const bool stores = Config::kInPlace || !final_slot.is_padding(params.final);
  const float key_dot_query = warp_dot(shared.vector[kKey].quad(), shared.vector[kQuery].quad());
  if constexpr (Config::kRing) pending.store_count(place, 0);
  const Share<Config> share;
  KeyVector key, query, decay;
  const auto load_vectors = [&] {
    key = share.keys_of(shared.vector[kKey]);
    query = share.keys_of(shared.vector[kQuery]);
    decay = share.keys_of(shared.decay);
  };
  if constexpr (!Config::kRing) load_vectors();
  const float beta = shared.beta;

#pragma unroll 1
  for (int level = 0; level < Config::kDepth; ++level) {
    const uint32_t first_row = (first_tile<Config>(place) + level) * kTileRows + share.row, row = first_row + share.own;
    const float value = shared.vector[kValue].at[row];
    Tile tile;
    if constexpr (Config::kRing) {
      tile = pending.take_true_tile(tiles, level, first_row, share, shared.ring.decay);
      load_vectors();  // only now, since the entries need their registers
    } else {
      tile = tiles.take(level, share);
    }
    tile.decay(decay);
    const float2 products = tile.row_products(key, query, share, shared, level);
    if constexpr (!Config::kRing) tiles.release(level);

    const float update = params.has_beta ? __fmul_rn(beta, value - products.x) : value;
    const Quad updates = spread_over_rows<Config>(update);
    const float output = __fmul_rn(params.scale, fmaf(update, key_dot_query, products.y));
    if (meets_cluster && level == 0) ptx::cluster_wait();
    if constexpr (Config::kLayer) {
      if (has_norm && share.writes) gather_output(shared, place, row, output);
    }
    write_output<Config>(params, place, row, output, !has_norm && share.writes);
    if (stores) {
      tile.add_outer(updates, key);
      store_tile<Config>(params, tile, final_slot.row, place.head, first_row, share.key);
    }
  }
}

// In place of that while a ring has room. A tile is only multiplied, and at the end a thread finishes each row.
template <typename Config>
__device__ __forceinline__ void defer_step(const typename Config::Params& params, Shared<Config>& shared,
                                           const Place& place, TileQueue<Config>& tiles,
                                           PendingUpdates<Config>& pending, bool meets_cluster) {
  const Share<Config> share;
  const KeyVector decay = share.keys_of(shared.ring.decay.high) * share.keys_of(shared.decay);
  const KeyVector key = share.keys_of(shared.vector[kKey]) * decay,
                  query = share.keys_of(shared.vector[kQuery]) * decay;
  auto& sums = shared.ring.quarter_sums;
  const auto multiply = [&](int level) {
    const Tile tile = tiles.take(level, share);
    tiles.release(level);
    const uint32_t row = (first_tile<Config>(place) + level) * kTileRows + share.row + share.own;
    sums[share.quarter][row] = tile.quarter_products(key, query, share);
  };
  constexpr int kEarly = Config::kDepth > 2;
  if constexpr (kEarly) multiply(0);

  // The queue is full again and its next tile still on the way, which hides this work.
  const float key_dot_query = warp_dot(shared.vector[kKey].quad(), shared.vector[kQuery].quad());
  pending.store_count(place, pending.count() + 1);
  pending.append_key_and_decay(place, shared, params.group);
  pending.publish_overlaps(place, shared);
  __syncthreads();
  const uint32_t row = threadIdx.x % kGroupThreads;
  const float2 correction = pending.correction(row, shared);
#pragma unroll
  for (int level = kEarly; level < Config::kDepth; ++level) multiply(level);
  __syncthreads();

  if (meets_cluster) ptx::cluster_wait();
  if (group_of<Config>(place)) return;
  const float2 products = correction + tree_sum<4>([&](int quarter) { return sums[quarter][row]; });
  const float value = shared.vector[kValue].at[row];
  const float update = params.has_beta ? __fmul_rn(shared.beta, value - products.x) : value;
  const float output = __fmul_rn(params.scale, fmaf(update, key_dot_query, products.y));
  if constexpr (Config::kLayer) gather_output(shared, place, row, output);
  write_output<Config>(params, place, row, output, !(Config::kLayer && params.has_norm));
  pending.append_update(place, row, update);
}

// A block that takes several heads in turn prepares q and k with the first one only.
template <typename Config>
__device__ __forceinline__ void step_head(const typename Config::Params& params, Shared<Config>& shared, Place place,
                                          bool first_head) {
  Tiles<Config> tiles(params, place);
  PendingUpdates<Config> pending(params.ring);
  Window<Config::kUsual> window;

  // Each role has its own copy of these lines, so that its loads overlap the slot's and its arithmetic the state's.
  // They hold ptxas to that order: a __syncwarp() costs nothing and keeps loads in place, and the branch keeps the
  // arithmetic behind the state's copies. The slot must not cross a branch, as all loads that do are awaited together.
  const auto prepare = [&](auto&& role) {
    const Slot slot(params.initial, place.request);
    __syncwarp();
    role.fetch(params, place);
    __syncwarp();
    place.row = slot.row;
    place.is_live = !slot.is_padding(params.initial);
    if constexpr (Config::kRing) pending.fetch_count(place);
    role.fetch_from_row(params, place);
    __syncwarp();
    tiles.start(params, place);
    if (place.is_live) role.publish(params, place, shared);
  };
  constexpr bool kHasSpareWarps = Config::kGroups > 1 || (Config::kLayer && Config::kWholeHead);
  const bool projects = place.warp < kGates && (first_head || place.warp == kValue);
  if (projects) prepare(Projection<Config>(window));
  else if (kHasSpareWarps && place.warp != kGates) prepare(NoInput());
  else if (params.decay_per_channel) prepare(Gates<Config, kLaneChannels>());
  else prepare(Gates<Config, 1>());
  if (!place.is_live) {
    ptx::wait_for_copies();  // their zeros must land while the shared memory is still this block's
    return clear_output<Config>(params, place);
  }

  const Slot final_slot = Config::kInPlace ? Slot(place.row) : Slot(params.final, place.request);
  if constexpr (Config::kRing) pending.load_entries(place, tiles, shared.ring.decay);
  __syncthreads();
  // Only one kernel ahead: blocks that pile up while several wait end up crowded on a few multiprocessors.
  ptx::release_dependents();
  const bool meets_cluster =
      Config::kSendsSums || (Config::kLayer && first_head && (!Config::kWholeHead || params.is_cluster));
  if (meets_cluster) ptx::cluster_arrive();

  if constexpr (Config::kByLines) tiles.step(params, place, shared, final_slot, meets_cluster);
  else if (!Config::kRing || pending.is_full())
    step_tiles(params, shared, place, tiles, pending, final_slot, meets_cluster);
  else if constexpr (Config::kRing) defer_step(params, shared, place, tiles, pending, meets_cluster);

  if constexpr (Config::kLayer) {
    // Every block that reads this history has done so, and the first of them moves it on.
    if (projects && (place.warp == kValue ? place.part_of_head : blockIdx.x) == 0) {
      const Quad newest = window.newest.decode(params.out.dtype);
      window.history.store_shifted(params.layer, place.row, conv_channel(params, place), newest);
    }
    if (!Config::kByLines && params.has_norm) write_normalized(params, shared, place);
  }
}

}  // namespace pla::decode
