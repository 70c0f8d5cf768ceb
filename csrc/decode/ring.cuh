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

// In shared memory, an entry with one decay for all channels ends after a sector, in which each warp that folds
// has its own copy of the decay.
static_assert(kGroupWarps <= kSectorFloats && kMaxRingCapacity <= 32);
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
    // A warp copies its own 32 channels, of four entries at a time in the usual form.
    constexpr int kWidth = Config::kUsual ? kLaneChannels : 1, kEntryLanes = 32 / kWidth;
    const uint32_t channel = threadIdx.x % kGroupThreads, decay_index = decay_per_channel() ? channel : channel / 32;
    const uint32_t lane = lane_index(), first = channel - lane + lane % kEntryLanes * kWidth;
    const auto source = [&](const auto& values, uint32_t head) { return values.at(place.row, head, 0, first); };
    char *key = source(ring_.keys, head_of_keys(place)), *update = source(ring_.updates, place.head);
    char* decay = source(ring_.decays, place.head);
    const auto copy = [&](HeadVector& to, const char* from) {
      if constexpr (Config::kUsual) ptx::start_copy_if(true, reinterpret_cast<uint4&>(to.quad(first)), from);
      else ptx::start_copy(to.at[first], from);
    };
    const bool has_key = group_of<Config>(place) == 0, has_update = group_of<Config>(place) == Config::kGroups - 1;
#pragma unroll 1
    for (uint32_t i = lane / kEntryLanes; i < count(); i += kWidth) {
      if (has_key) copy(entry(i).key, ptx::advance(key, i, ring_.keys.stride[2]));
      if (has_update) copy(entry(i).update, ptx::advance(update, i, ring_.updates.stride[2]));
      if (has_key && decay_per_channel()) copy(entry(i).decay, ptx::advance(decay, i, ring_.decays.stride[2]));
    }
    if (has_key && !decay_per_channel() && lane < count())
      ptx::start_copy(entry(lane).decay.at[decay_index], ptx::advance(decay, lane, ring_.decays.stride[2]));
    __syncwarp();
    tiles.fill_behind_entries();
    if (is_full()) tiles.fill_spare({ring_.spare_offset});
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

  // The next tile of the true state, for a ring that is not empty. The entries are summed first, while the stored
  // tile is on its way. A small batch waits for the blocks that do this, so the reads run an entry ahead.
  __device__ __forceinline__ Tile take_true_tile(const TileQueue<Config>& tiles, int level, uint32_t first_row,
                                                 const Share<Config>& share, PendingDecay& total) const {
    Tile tile = {};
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
    tile.finish();
    const Tile stored = tiles.take(level, share, {ring_.spare_offset});
    tile.add_decayed(stored, share.keys_of(total.high), share.keys_of(total.low));
    tiles.release(level, {ring_.spare_offset});
    return tile;
  }

  // Of the heads that share a key, the first stores it. The others read only earlier entries, so none waits.
  __device__ __forceinline__ void append_key_and_decay(const Place& place, const Shared<Config>& shared,
                                                       uint32_t group) const {
    const uint32_t channel = threadIdx.x;
    if (channel >= kHeadDim) return;
    if (!ring_.shares_keys || place.head == place.key_head * group)
      append(ring_.keys, place.row, head_of_keys(place), channel, shared.vector[kKey].at[channel]);
    if (channel == 0 || decay_per_channel())
      append(ring_.decays, place.row, place.head, channel, shared.decay.at[channel]);
  }

  __device__ __forceinline__ void append_update(const Place& place, uint32_t row, float update) const {
    append(ring_.updates, place.row, place.head, row, update);
  }

 private:
  const Ring& ring_;
  int count_;  // as stored, so perhaps out of range

  __device__ __forceinline__ bool decay_per_channel() const { return ring_.decays.stride[3]; }

  __device__ __forceinline__ uint32_t head_of_keys(const Place& place) const {
    return ring_.shares_keys ? place.key_head : place.head;
  }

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

  __device__ __forceinline__ void append(const auto& values, uint32_t row, uint32_t head, uint32_t channel,
                                         float x) const {
    *reinterpret_cast<float*>(values.at(row, head, count(), channel)) = x;
  }
};

}  // namespace pla::decode
