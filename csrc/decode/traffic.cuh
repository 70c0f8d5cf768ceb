// A head's tiles on their way from the pool and back.
//
// They come in through shared memory: loads into registers would hold up the work on the inputs, since a warp waits
// for its loads together. A warp copies just the lines that it will read, so it waits for no other.
#pragma once

#include "decode/tile.cuh"

namespace pla::decode {

template <typename Config>
__device__ __forceinline__ uint64_t line_pitch(const Operand<Config::kUsual, 3>& pool) {
  return Config::kUsual ? kHeadDim * sizeof(typename Config::Stored) : pool.stride[2];
}

// Aligned, since a copy to shared memory that starts in the middle of a sector reads each sector from L2 twice.
__device__ __forceinline__ char* dynamic_shared() {
  extern __shared__ __align__(128) uint4 memory[];
  return reinterpret_cast<char*>(memory);
}

// The tiles of a warpgroup, in order. It keeps up to 32 KiB in flight, at the start of the dynamic shared memory.
template <typename Config>
class TileQueue {
  static constexpr int kElementBytes = sizeof(typename Config::Stored);
  static constexpr int kStages = std::min(Config::kDepth, 8 / kElementBytes);
  // A ring's entries cannot be asked for until their count has come, and arrive after all that was asked for earlier.
  // So only 16 KiB go before them, which keep the memory busy meanwhile.
  static constexpr int kFirstStages = Config::kRing ? std::min(kStages, 4 / kElementBytes) : kStages;
  static constexpr int kLines = (Config::kKeysLast ? kTileRows : kHeadDim) / kGroupWarps;  // of a warp
  static constexpr int kLineBytes = (Config::kKeysLast ? kHeadDim : kTileRows) * kElementBytes;
  static constexpr int kStageBytes = kLines * kLineBytes;
  static constexpr int kLinePieces = kLineBytes / sizeof(uint4);
  // Other blocks have the rest of a v-last line, and memory is faster if the first of them fetches more than its own
  // part. That undoes what a streaming launch gains, so only the others do it.
  static constexpr bool kSharesLines = !Config::kKeysLast && !Config::kWholeHead;

 public:
  static constexpr int kBytes = Config::kGroups * kGroupWarps * kStages * kStageBytes;

  __device__ __forceinline__ TileQueue(const typename Config::Params& params, const Place& place)
      : pitch_(line_pitch<Config>(params.initial.pool)), is_wide_(params.policy == ptx::CachePolicy::kEvictNormal) {
    const uint32_t lane = lane_index(), line = threadIdx.x % kGroupThreads / 32 * kLines + lane / kLinePieces;
    source_ = ptx::advance(params.initial.pool.data, place.head, params.initial.pool.stride[1]) +
              first_tile<Config>(place) * tile_pitch() + line * pitch_ + lane % kLinePieces * sizeof(uint4);
  }

  __device__ __forceinline__ void start(const typename Config::Params& params, const Place& place) {
    source_ = ptx::advance(source_, place.row, params.initial.pool.stride[0]);
#pragma unroll
    for (int level = 0; level < kFirstStages; ++level) {
      request(level, place.is_live);
      ptx::commit_copies();
    }
  }

  // With a ring. Fills the other stages, and waits for the copies that were started before them.
  __device__ __forceinline__ void fill_behind_entries() const {
    ptx::commit_copies();
#pragma unroll
    for (int level = kFirstStages; level < kStages; ++level) {
      request(level, true);
      ptx::commit_copies();
    }
    ptx::wait_for_copy_groups<kStages - kFirstStages>();
  }

  __device__ __forceinline__ Tile take(int level, const Share<Config>& share) const {
    ptx::wait_for_copy_groups<kStages - 1>();
    __syncwarp();
    const uint32_t row = Config::kKeysLast ? share.row % kLines : share.row;
    const uint32_t key = Config::kKeysLast ? share.key : share.key % kLines;
    return Runs<Config>::load(stage(level) + Runs<Config>::offset(row, key, kLineBytes), kLineBytes);
  }

  // Once after each `take`. Even an empty group is committed, so that `take` always waits for the same count.
  __device__ __forceinline__ void release(int level) const {
    if constexpr (kStages < Config::kDepth) {
      __syncwarp();
      if (level + kStages < Config::kDepth) request(level + kStages, true);
    }
    if constexpr (Config::kDepth > 1) ptx::commit_copies();
  }

 private:
  char* source_;
  uint64_t pitch_;
  bool is_wide_;

  __device__ __forceinline__ uint64_t tile_pitch() const { return Runs<Config>::offset(kTileRows, 0, pitch_); }

  __device__ __forceinline__ static char* stage(uint32_t level) {
    return dynamic_shared() + (threadIdx.x / 32 * kStages + level % kStages) * kStageBytes;
  }

  __device__ __forceinline__ void request(uint32_t level, bool exists) const {
    uint4* pieces = reinterpret_cast<uint4*>(stage(level)) + lane_index();
    const char* from = source_ + level * tile_pitch();
#pragma unroll
    for (int line = 0; line < kLines; line += 32 / kLinePieces) {
      if constexpr (kSharesLines)
        ptx::start_copy_if(exists, pieces[line * kLinePieces], from + line * pitch_, is_wide_);
      else ptx::start_copy_if(exists, pieces[line * kLinePieces], from + line * pitch_);
    }
  }
};

// A final pool may have another dtype and layout than the one that the kernel was built to read.
template <typename Config>
__device__ __forceinline__ void store_tile(const typename Config::Params& params, const Tile& tile, uint32_t pool_row,
                                           uint32_t head, uint32_t row, uint32_t key) {
  const auto& pool = Config::kInPlace ? params.initial.pool : params.final.pool;
  const auto store = [&]<typename Layout>(Layout) {
    const uint64_t pitch = line_pitch<Config>(pool);
    char* corner = pool.at(pool_row, head) + Layout::offset(row, key, pitch);
    Layout::store(tile, corner, pitch, params.policy);
  };
  const auto store_as = [&]<typename Stored>(Stored) {
    if (params.final_keys_last) store(Runs<Config, Stored, true>());
    else store(Runs<Config, Stored, false>());
  };
  if constexpr (Config::kInPlace) store(Runs<Config>());
  else if (pool.dtype == kFloat32) store_as(float{});
  else if (pool.dtype == kBFloat16) store_as(nv_bfloat16{});
  else store_as(half{});
}

}  // namespace pla::decode
