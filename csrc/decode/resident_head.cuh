// A whole head of a v-last pool, kept in shared memory until its updates are known.
//
// A tile is a quarter of each line of such a pool, and memory takes the quarters more slowly if they come at different
// times. A block that has the whole head therefore reads and writes whole lines.
#pragma once

#include "decode/traffic.cuh"

namespace pla::decode {

template <typename Config>
class ResidentHead {
  using Stored = typename Config::Stored;
  static constexpr int kLineBytes = kHeadDim * sizeof(Stored), kLinePieces = kLineBytes / sizeof(uint4);

 public:
  static constexpr int kBytes = kHeadDim * kLineBytes;

  __device__ __forceinline__ ResidentHead(const typename Config::Params& params, const Place& place)
      : pitch_(line_pitch<Config>(params.initial.pool)), first_row_(first_tile<Config>(place) * kTileRows) {}

  // The block must wait for the copies and meet before it takes a tile.
  __device__ __forceinline__ void start(const typename Config::Params& params, const Place& place) const {
    const char* from = params.initial.pool.at(place.row, place.head) + threadIdx.x / kLinePieces * pitch_ +
                       threadIdx.x % kLinePieces * sizeof(uint4);
    uint4* pieces = reinterpret_cast<uint4*>(dynamic_shared()) + threadIdx.x;
#pragma unroll
    for (int line = 0; line < kHeadDim; line += Config::kThreads / kLinePieces) {
      ptx::start_copy_if(place.is_live, pieces[line * kLinePieces], from + line * pitch_);
    }
  }

  __device__ __forceinline__ Tile take(int level, const Share<Config>& share) const {
    const uint32_t row = first_row_ + level * kTileRows + share.row;
    return Runs<Config>::load(dynamic_shared() + Runs<Config>::offset(row, share.key, kLineBytes), kLineBytes);
  }

  __device__ __forceinline__ void release(int) const {}

  // With the arithmetic of Tile::decay and Tile::add_outer. Called by the whole block, once it has met.
  __device__ __forceinline__ void store_updated(const typename Config::Params& params, const Place& place,
                                                Shared<Config>& shared, const Quad& updates) const {
    constexpr int kWarpLines = kHeadDim / (Config::kThreads / 32);
    const uint32_t first_line = place.warp * kWarpLines, in_line = first_channel() * sizeof(Stored);
    const char* from = dynamic_shared() + first_line * kLineBytes + in_line;
    char* to = params.initial.pool.at(place.row, place.head) + first_line * pitch_ + in_line;
#pragma unroll 2
    for (int line = 0; line < kWarpLines; line += kLaneChannels) {
      const Quad keys = shared.vector[kKey].quad(first_line + line), decays = shared.decay.quad(first_line + line);
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) {
        Quad state = read(from + (line + i) * kLineBytes) * repeated(decays.at[i]);
#pragma unroll
        for (int j = 0; j < kLaneChannels; ++j) state.at[j] = fmaf(updates.at[j], keys.at[i], state.at[j]);
        write(to + (line + i) * pitch_, state, params.policy);
      }
    }
  }

 private:
  uint64_t pitch_;
  uint32_t first_row_;

  __device__ __forceinline__ static Quad read(const char* from) {
    if constexpr (sizeof(Stored) == 4) {
      return *reinterpret_cast<const Quad*>(from);
    } else {
      const uint2 pairs = *reinterpret_cast<const uint2*>(from);
      const float2 first = unpack<Stored>(pairs.x), second = unpack<Stored>(pairs.y);
      return {first.x, first.y, second.x, second.y};
    }
  }

  __device__ __forceinline__ static void write(char* to, const Quad& x, ptx::CachePolicy policy) {
    if constexpr (sizeof(Stored) == 4) {
      ptx::store(reinterpret_cast<uint4*>(to), bit_cast<uint4>(x), policy);
    } else {
      ptx::store(reinterpret_cast<uint2*>(to), {pack<Stored>(x.at[0], x.at[1]), pack<Stored>(x.at[2], x.at[3])}, policy);
    }
  }
};

// How a block's tiles reach it.
template <typename Config>
using Tiles = std::conditional_t<Config::kResidentHead, ResidentHead<Config>, TileQueue<Config>>;

}  // namespace pla::decode
