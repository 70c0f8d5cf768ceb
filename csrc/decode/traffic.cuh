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

// A copy to shared memory that starts in the middle of a sector reads each sector from L2 twice.
constexpr int kSharedAlignment = 128;

__device__ __forceinline__ char* dynamic_shared() {
  extern __shared__ __align__(kSharedAlignment) uint4 memory[];
  return reinterpret_cast<char*>(memory);
}

// The tiles of a warpgroup, in order. It keeps up to 32 KiB in flight, at the start of the dynamic shared memory, and
// another tile if it is lent a spare stage.
template <typename Config>
class TileQueue {
  static constexpr int kElementBytes = sizeof(typename Config::Stored);
  static constexpr int kStages = std::min(Config::kDepth, 8 / kElementBytes);
  static constexpr int kLines = (Config::kKeysLast ? kTileRows : kHeadDim) / kGroupWarps;  // of a warp
  static constexpr int kLineBytes = (Config::kKeysLast ? kHeadDim : kTileRows) * kElementBytes;
  static constexpr int kStageBytes = kLines * kLineBytes;
  static constexpr int kLinePieces = kLineBytes / sizeof(uint4);
  // In one copy a warpgroup asks for 2 KiB.
  static constexpr int kCopyLines = 32 / kLinePieces, kStageCopies = kLines / kCopyLines;
  static constexpr int kCopies = kStages * kStageCopies;
  // A ring's entries cannot be asked for until their count has come, and they queue behind what any block has asked
  // for. So just enough to keep the memory busy goes before them, and behind them until they are there.
  static constexpr int kCopiesBefore = Config::kRing ? std::min(kCopies, 8) : kCopies;
  static constexpr int kCopiesMeanwhile = std::min(kCopies, kCopiesBefore + 4);
  // Other blocks have the rest of a v-last line, and memory is faster if the first of them fetches more than its own
  // part. That undoes what a streaming launch gains, so only the others do it.
  static constexpr bool kSharesLines = !Config::kKeysLast && !Config::kWholeHead;

 public:
  static constexpr int kBytes = Config::kGroups * kGroupWarps * kStages * kStageBytes;
  static constexpr int kSpareBytes = Config::kRing && kStages < Config::kDepth ? kBytes / kStages : 0;

  struct Spare {
    int offset;  // in the dynamic shared memory, or 0 for none

    __device__ __forceinline__ explicit operator bool() const { return kSpareBytes && offset; }
  };

  __device__ __forceinline__ TileQueue(const typename Config::Params& params, const Place& place)
      : pitch_(line_pitch<Config>(params.initial.pool)), is_wide_(params.policy == ptx::CachePolicy::kEvictNormal) {
    const uint32_t lane = lane_index(), line = threadIdx.x % kGroupThreads / 32 * kLines + lane / kLinePieces;
    source_ = ptx::advance(params.initial.pool.data, place.head, params.initial.pool.stride[1]) +
              first_tile<Config>(place) * tile_pitch() + line * pitch_ + lane % kLinePieces * sizeof(uint4);
  }

  __device__ __forceinline__ void start(const typename Config::Params& params, const Place& place) {
    source_ = ptx::advance(source_, place.row, params.initial.pool.stride[0]);
    fill<0, kCopiesBefore>(place.is_live);
  }

  // With a ring. Waits for the copies that were started since `start`, and fills the rest of the stages.
  __device__ __forceinline__ void fill_behind_entries() const {
    ptx::commit_copies();
    fill<kCopiesBefore, kCopiesMeanwhile>(true);
    ptx::wait_for_copy_groups<kCopiesMeanwhile / kStageCopies - kCopiesBefore / kStageCopies>();
    fill<kCopiesMeanwhile, kCopies>(true);
  }

  // After `fill_behind_entries`, in a step that writes. It then passes the same stage to each `take` and `release`.
  __device__ __forceinline__ void fill_spare(Spare spare) const {
    if (!spare) return;
    request(kStages, spare);
    ptx::commit_copies();
  }

  __device__ __forceinline__ Tile take(int level, const Share<Config>& share, Spare spare = {}) const {
    if (spare) ptx::wait_for_copy_groups<kStages>();
    else ptx::wait_for_copy_groups<kStages - 1>();
    __syncwarp();
    const uint32_t row = Config::kKeysLast ? share.row % kLines : share.row;
    const uint32_t key = Config::kKeysLast ? share.key : share.key % kLines;
    return Runs<Config>::load(stage(level, spare) + Runs<Config>::offset(row, key, kLineBytes), kLineBytes);
  }

  // Once after each `take`. Even an empty group is committed, so that `take` always waits for the same count.
  __device__ __forceinline__ void release(int level, Spare spare = {}) const {
    if constexpr (kStages < Config::kDepth) {
      __syncwarp();
      const int next = level + kStages + bool{spare};
      if (next < Config::kDepth) request(next, spare);
    }
    if constexpr (Config::kDepth > 1) ptx::commit_copies();
  }

 private:
  char* source_;
  uint64_t pitch_;
  bool is_wide_;

  __device__ __forceinline__ uint64_t tile_pitch() const { return Runs<Config>::offset(kTileRows, 0, pitch_); }

  __device__ __forceinline__ static char* stage(uint32_t level, Spare spare) {
    static_assert(Config::kDepth <= 2 * kStages + 1, "the spare is used once");
    if (spare && level == kStages) return dynamic_shared() + spare.offset + threadIdx.x / 32 * kStageBytes;
    const uint32_t turn = spare && level > kStages ? level - 1 : level;
    return dynamic_shared() + (threadIdx.x / 32 * kStages + turn % kStages) * kStageBytes;
  }

  // Some of the copies that first fill the stages. Each stage that is complete becomes a group.
  template <int kFirst, int kEnd>
  __device__ __forceinline__ void fill(bool exists) const {
#pragma unroll
    for (int level = kFirst / kStageCopies; level * kStageCopies < kEnd; ++level) {
      const int first = kFirst - level * kStageCopies, end = kEnd - level * kStageCopies;
      request(level, {}, exists, first > 0 ? first : 0, end < kStageCopies ? end : kStageCopies);
      if (end >= kStageCopies) ptx::commit_copies();
    }
  }

  __device__ __forceinline__ void request(uint32_t level, Spare spare, bool exists = true, int first = 0,
                                          int end = kStageCopies) const {
    uint4* pieces = reinterpret_cast<uint4*>(stage(level, spare)) + lane_index();
    const char* from = source_ + level * tile_pitch();
#pragma unroll
    for (int line = first * kCopyLines; line < end * kCopyLines; line += kCopyLines) {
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
