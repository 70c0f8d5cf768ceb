// A head's pending updates (u_i, k_i, d_i). With D_i the product of the decays after entry i, this step's included, and
// D that of them all, a step that defers its write leaves the tile alone and corrects its two products:
//
//   S_true x = S (D x) + sum_i u_i ((D_i k_i) . x)          for x = k and x = q
//
// A step that writes, and a flush, replay the entries on the tile one at a time. There a product of decays would not
// do: under a constant decay its rounding error is the same in every cycle, and would add up in the pool.
#pragma once

#include "decode/traffic.cuh"

namespace pla::decode {

// In shared memory, an entry with one decay for all channels ends after the first quad of them.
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

  // Called by the whole block, once it has started on the tiles. The entries are there after its next barrier.
  __device__ __forceinline__ void load_entries(const Place& place, const TileQueue<Config>& tiles) const {
    const uint32_t channel = threadIdx.x % kGroupThreads;
    const auto first = [&](const auto& values) { return values.at(place.row, place.head, 0, channel); };
    char *key = first(ring_.keys), *update = first(ring_.updates), *decay = first(ring_.decays);
    const bool has_decay = decay_per_channel() || channel < kLaneChannels;
#pragma unroll 1
    for (uint32_t i = group_of<Config>(place); i < count(); i += Config::kGroups) {
      ptx::start_copy(entry(i).key.at[channel], ptx::advance(key, i, ring_.keys.stride[2]));
      ptx::start_copy(entry(i).update.at[channel], ptx::advance(update, i, ring_.updates.stride[2]));
      if (has_decay) ptx::start_copy(entry(i).decay.at[channel], ptx::advance(decay, i, ring_.decays.stride[2]));
    }
    tiles.fill_behind_entries();
  }

  // D, for the thread's keys.
  __device__ __forceinline__ KeyVector total_decay(const Share<Config>& share, Shared<Config>& shared) const {
    KeyVector decay = share.keys_of(shared.decay);
#pragma unroll 2
    for (int i = 0; i < count(); ++i) decay = decay * decay_of(i, share);
    return decay;
  }

  // Called by the whole block, whose warps take the entries in rotation. The results are there after its next barrier.
  __device__ __forceinline__ void publish_overlaps(const Place& place, Shared<Config>& shared) const {
    const Quad key = shared.vector[kKey].quad(), query = shared.vector[kQuery].quad();
    Quad decay = shared.decay.quad();
#pragma unroll 1
    for (int i = count() - 1; i >= 0; --i) {
      if (i % (Config::kThreads / 32u) == place.warp) {
        const Quad decayed_key = entry(i).key.quad() * decay;
        shared.ring.overlaps[i] = {warp_dot(decayed_key, key), warp_dot(decayed_key, query)};
      }
      decay = decay * entry(i).decay.quad(decay_per_channel() ? first_channel() : 0);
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

  __device__ __forceinline__ void replay(Tile& tile, uint32_t first_row, const Share<Config>& share) const {
#pragma unroll 2
    for (int i = 0; i < count(); ++i) {
      tile.decay(decay_of(i, share));
      tile.add_outer(entry(i).update.quad(first_row), share.keys_of(entry(i).key));
    }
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

  __device__ __forceinline__ KeyVector decay_of(int i, const Share<Config>& share) const {
    const uint32_t first = decay_per_channel() ? share.key : 0, gap = decay_per_channel() ? share.kQuadGap : 0;
    return {entry(i).decay.quad(first), entry(i).decay.quad(first + gap)};
  }

  __device__ __forceinline__ void append(const auto& values, const Place& place, uint32_t channel, float x) const {
    *reinterpret_cast<float*>(values.at(place.row, place.head, count(), channel)) = x;
  }
};

}  // namespace pla::decode
