// A head's pending updates (u_i, k_i, d_i). With D_i the product of the decays after entry i, and D that of them all,
//
//   S_true = S D + sum_i outer(u_i, D_i k_i)
//
// A step that writes, and a flush, apply that to the tile. A step that defers its write leaves the tile alone, and
// applies it to S k and S q.
#pragma once

#include "common/carry.cuh"
#include "decode/traffic.cuh"

namespace pla::decode {

// In shared memory, an entry with one decay for all channels ends after a quad, in which each warp that folds
// has its own copy of the decay.
static_assert(kGroupWarps <= kLaneChannels);
struct Entry {
  HeadVector key, update, decay;
};

template <typename Config>
class PendingUpdates {
  using Ring = typename Config::Params::Ring;

 public:
  __device__ __forceinline__ explicit PendingUpdates(const Ring& ring) : ring_(ring) {}

  __device__ __forceinline__ void fetch_count(const Place& place) {
    count_ = ptx::load_word_if(place.is_live, stored_count(place), 0);
  }
  __device__ __forceinline__ int count() const { return min(max(count_, 0), ring_.capacity); }
  __device__ __forceinline__ bool is_full() const { return count_ >= ring_.capacity; }

  // Only once all of the block's threads have the old one.
  __device__ __forceinline__ void store_count(const Place& place, int count) const {
    if (threadIdx.x == 0) *stored_count(place) = count;
  }

  // Called by the whole block, once it has started on the tiles. After its next barrier D is there, and so are the
  // entries, with D_i k_i for their keys.
  __device__ __forceinline__ void load_entries(const Place& place, const TileQueue<Config>& tiles,
                                               PendingDecay& total) const {
    const uint32_t channel = threadIdx.x % kGroupThreads, decay_index = decay_per_channel() ? channel : channel / 32;
    const auto first = [&](const auto& values) { return values.at(place.row, place.head, 0, channel); };
    char *key = first(ring_.keys), *update = first(ring_.updates), *decay = first(ring_.decays);
    const bool has_key = group_of<Config>(place) == 0, has_update = group_of<Config>(place) == Config::kGroups - 1;
    const bool has_decay = has_key && (decay_per_channel() || lane_index() == 0);
#pragma unroll 1
    for (uint32_t i = 0; i < count(); ++i) {
      if (has_key) ptx::start_copy(entry(i).key.at[channel], ptx::advance(key, i, ring_.keys.stride[2]));
      if (has_update) ptx::start_copy(entry(i).update.at[channel], ptx::advance(update, i, ring_.updates.stride[2]));
      if (has_decay) ptx::start_copy(entry(i).decay.at[decay_index], ptx::advance(decay, i, ring_.decays.stride[2]));
    }
    tiles.fill_behind_entries();
    __syncwarp();
    if (has_key) fold_decays(channel, decay_index, total);
  }

  // Called by the whole block, whose warps take the entries in rotation. The results are there after its next barrier.
  __device__ __forceinline__ void publish_overlaps(const Place& place, Shared<Config>& shared) const {
    const Quad decay = shared.decay.quad();
    const Quad key = shared.vector[kKey].quad() * decay, query = shared.vector[kQuery].quad() * decay;
#pragma unroll 1
    for (int i = place.warp; i < count(); i += Config::kThreads / 32) {
      const Quad pending_key = entry(i).key.quad();
      shared.ring.overlaps[i] = {warp_dot(pending_key, key), warp_dot(pending_key, query)};
    }
  }

  // The entries' share of a row's (S k, S q).
  __device__ __forceinline__ float2 correction(uint32_t row, const Shared<Config>& shared) const {
    float2 sums = {};
#pragma unroll 2
    for (int i = 0; i < count(); ++i) {
      const float update = entry(i).update.at[row];
      const float2 overlaps = shared.ring.overlaps[i];
      sums = {fmaf(update, overlaps.x, sums.x), fmaf(update, overlaps.y, sums.y)};
    }
    return sums;
  }

  // For a ring that is not empty. A small batch waits for the blocks that do this, so the reads run an entry ahead.
  __device__ __forceinline__ void apply(Tile& tile, uint32_t first_row, const Share<Config>& share,
                                        PendingDecay& total) const {
    tile.decay(share.keys_of(total.high), share.keys_of(total.low));
    Quad update = entry(0).update.quad(first_row);
    KeyVector key = share.keys_of(entry(0).key);
#pragma unroll 3
    for (int i = 1; i < count(); ++i) {
      const Quad next_update = entry(i).update.quad(first_row);
      const KeyVector next_key = share.keys_of(entry(i).key);
      tile.add_outer(update, key);
      update = next_update;
      key = next_key;
    }
    tile.add_outer(update, key);
  }

  __device__ __forceinline__ void append_key_and_decay(const Place& place, const Shared<Config>& shared) const {
    const uint32_t channel = threadIdx.x;
    if (channel >= kHeadDim) return;
    append(ring_.keys, place, channel, shared.vector[kKey].at[channel]);
    if (channel == 0 || decay_per_channel()) append(ring_.decays, place, channel, shared.decay.at[channel]);
  }

  __device__ __forceinline__ void append_update(const Place& place, uint32_t row, float update) const {
    append(ring_.updates, place, row, update);
  }

 private:
  const Ring& ring_;
  int count_;  // as stored, so perhaps out of range

  __device__ __forceinline__ bool decay_per_channel() const { return ring_.decays.stride[3]; }

  __device__ __forceinline__ int* stored_count(const Place& place) const {
    return reinterpret_cast<int*>(ring_.fill.at(place.row, place.head));
  }

  __device__ __forceinline__ Entry& entry(int i) const {
    return *reinterpret_cast<Entry*>(dynamic_shared() + TileQueue<Config>::kBytes + i * ring_.entry_bytes);
  }

  // On what the thread's own warp has copied.
  __device__ __forceinline__ void fold_decays(uint32_t channel, uint32_t decay_index, PendingDecay& total) const {
    Carry carry;
#pragma unroll 2
    for (int i = count() - 1; i >= 0; --i) {
      float& key = entry(i).key.at[channel];
      key = carry.take(key, entry(i).decay.at[decay_index]);
    }
    total.high.at[channel] = carry.high;
    total.low.at[channel] = carry.low;
  }

  __device__ __forceinline__ void append(const auto& values, const Place& place, uint32_t channel, float x) const {
    *reinterpret_cast<float*>(values.at(place.row, place.head, count(), channel)) = x;
  }
};

}  // namespace pla::decode
