// Applies accepted records to a head, all at once:  S = S * D(-1, last) + sum outer(u_j, k_j * D(j, last)).
// Commit and the folded verify share this, and so give the same bits.
#pragma once

#include "common/carry.cuh"
#include "speculative/overlaps.cuh"
#include "speculative/request.cuh"

namespace pla::speculative {

class Replay {
 public:
  __device__ __forceinline__ Replay(const Params& params, const Place& place, int row, const Path& path)
      : records_(params.call.records), shared_(params), place_(place), row_(row), path_(path) {}

  // Once, first. Records of inputs need the state to find their updates, and then leave all in shared memory.
  __device__ __forceinline__ void find_updates(ptx::Barrier& state_arrived) const {
    if (!records_.betas.data) return;
#pragma unroll 1
    for (int first = 0; first < path_.count; first += kGroup) {
      RawScalar values[kGroup];
#pragma unroll
      for (int i = 0; i < kGroup; ++i) fetch(values[i], records_.values, place_.head, entry_at(first + i), own_row());
      const int position = first + warp_index();
      publish_probes<false>(shared_, load_input(entry_at(position)), position, position < path_.count,
                            tokens_before(position));
      __syncthreads();
      state_arrived.wait(0);
      float2 products[kGroup];
      project<false>(shared_.probes(), products);
#pragma unroll
      for (int i = 0; i < kGroup; ++i) {
        if (first + i >= path_.count) break;
        solve(shared_, first + i, i, tokens_before(first + i), products[i], values[i].decode(records_.values.dtype),
              true);
      }
    }
  }

  // Prepares the first `count` entries, a channel to a thread. The block must meet before it applies them.
  __device__ __forceinline__ void gather(int count) const {
    Carry carry;
    if (records_.betas.data) {
#pragma unroll 1
      for (int j = count - 1; j >= 0; --j) {
        shared_.carried_key(j)[threadIdx.x] = carry.take(shared_.key(j)[threadIdx.x], shared_.decay(j)[threadIdx.x]);
      }
    } else {
      const bool all_float32 =
          records_.keys.dtype == kFloat32 && records_.values.dtype == kFloat32 && records_.decays.dtype == kFloat32;
#pragma unroll 1
      for (int first = (count - 1) & -kGroup; first >= 0; first -= kGroup) {
        if (all_float32) gather_updates<RawFloat32>(first, count, carry);
        else gather_updates<RawScalar>(first, count, carry);
      }
    }
    shared_.carry_high()[threadIdx.x] = carry.high;
    shared_.carry_low()[threadIdx.x] = carry.low;
  }

  // The small terms are summed first, so the state is rounded once.
  template <bool kKeep>
  __device__ __forceinline__ void apply(int count, char* head, int64_t pitch) const {
#pragma unroll 1
    for (int index = 0; index < Tile::kCount; ++index) {
      Tile start(index);
      start.load();
      Tile tile = start;
      tile.decay(shared_.carry_low());
#pragma unroll 1
      for (int j = 0; j < count; ++j) tile.add_outer(shared_.update(j), shared_.carried_key(j));
      tile.add_decayed(start, shared_.carry_high());
      tile.store<kKeep>(head, pitch);
    }
  }

 private:
  const Records& records_;
  Shared shared_;
  Place place_;
  int row_;
  Path path_;

  // A position past the end of the path reads the last entry again, which spares a branch around the loads.
  __device__ __forceinline__ int entry_at(int position) const { return path_.entry(min(position, path_.count - 1)); }

  __device__ __forceinline__ uint32_t key_head() const { return place_.head / records_.key_sharers; }

  __device__ __forceinline__ char* locate(const View<5>& view, uint32_t head, int entry, uint32_t channel) const {
    return address(view, place_.layer, row_, head) + channel * view.stride[4] +
           static_cast<uint32_t>(entry) * view.stride[3];
  }

  __device__ __forceinline__ void fetch(auto& raw, const View<5>& view, uint32_t head, int entry,
                                        uint32_t channel) const {
    raw.fetch(locate(view, head, entry, channel), view.dtype);
  }

  // Positions past the end take the last entry without its decay, which changes nothing. With a branch instead, ptxas
  // would load one entry at a time.
  template <typename Raw>
  __device__ __forceinline__ void gather_updates(int first, int count, Carry& carry) const {
    Raw keys[kGroup], values[kGroup], decays[kGroup];
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      const int entry = path_.entry(min(first + i, count - 1));
      fetch(keys[i], records_.keys, key_head(), entry, threadIdx.x);
      fetch(values[i], records_.values, place_.head, entry, threadIdx.x);
      fetch(decays[i], records_.decays, place_.head, entry, threadIdx.x);
    }
    __syncwarp();
#pragma unroll
    for (int i = kGroup - 1; i >= 0; --i) {
      const int position = min(first + i, count - 1);
      const float decay = ptx::select(first + i < count, decays[i].decode(records_.decays.dtype), 1.0f);
      shared_.update(position)[threadIdx.x] = values[i].decode(records_.values.dtype);
      shared_.carried_key(position)[threadIdx.x] = carry.take(keys[i].decode(records_.keys.dtype), decay);
    }
  }

  __device__ __forceinline__ Token load_input(int entry) const {
    const auto& [rows, keys, values, decays, betas, normalize_keys, key_sharers] = records_;
    RawStridedQuad key, log_decay;
    RawScalar beta;
    key.fetch(locate(keys, key_head(), entry, first_channel()), keys.stride[4], keys.dtype);
    log_decay.fetch(locate(decays, place_.head, entry, first_channel()), decays.stride[4], decays.dtype);
    beta.fetch(address(betas, place_.layer, row_, place_.head, entry), betas.dtype);
    Token token = {key.decode(keys.dtype), {}, log_decay.decode(decays.dtype), beta.decode(betas.dtype)};
    if (normalize_keys) token.key = normalized(token.key);
#pragma unroll
    for (float& x : token.decay.at) x = expf(x);
    return token;
  }
};

}  // namespace pla::speculative
