// A head's pending updates. Replaying an entry repeats the step's own arithmetic, so it gives that step's bits.
#pragma once

#include "decode/tile.cuh"

namespace pla::decode {

// Dynamic shared memory: the block's tiles, then room for the ring's entries.
template <typename Config>
struct Staging {
  StagedTile<Config> tiles[Config::kTiles];

  __device__ __forceinline__ Entry* entries() { return reinterpret_cast<Entry*>(this + 1); }
};

__device__ __forceinline__ int* fill_count(const Ring& ring, const Place& place) {
  return static_cast<int*>(ring.fill.data) + offset_of(ring.fill, place.row, place.head);
}

__device__ __forceinline__ float* ring_value(const View<4>& values, const Place& place, int entry, int channel) {
  return static_cast<float*>(values.data) + offset_of(values, place.row, place.head, entry, channel);
}

// Starts copying the pending entries to shared memory, and returns how many there are.
template <typename Config>
__device__ __forceinline__ int request_entries(const Ring& ring, const Place& place, int stored_fill, Entry* entries) {
  const int fill = min(max(stored_fill, 0), ring.capacity), channel = channel_index();
#pragma unroll 1
  for (int entry = threadIdx.x / kGroupThreads; entry < fill; entry += Config::kGroups) {
    ptx::start_copy(entries[entry].key[channel], ring_value(ring.keys, place, entry, channel));
    ptx::start_copy(entries[entry].update[channel], ring_value(ring.updates, place, entry, channel));
    ptx::start_copy(entries[entry].decay[channel], ring_value(ring.decays, place, entry, channel));
  }
  return fill;
}

__device__ __forceinline__ void replay(Tile& tile, const Entry* entries, int fill, Corner corner) {
#pragma unroll 1
  for (const Entry* entry = entries; entry < entries + fill; ++entry) {
    tile.decay(KeyVector(entry->decay, corner));
    tile.add_outer(*reinterpret_cast<const RowVector*>(entry->update + corner.row), KeyVector(entry->key, corner));
  }
}

}  // namespace pla::decode
