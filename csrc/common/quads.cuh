// A head's vector as a warp holds it: four neighbouring channels to a lane.
#pragma once

#include "common/pool.cuh"
#include "common/scalars.cuh"
#include "common/tiles.cuh"
#include "ptx/memory.cuh"

namespace pla {

constexpr int kLaneChannels = kHeadDim / 32;

struct alignas(16) Quad {
  float at[kLaneChannels];
};

__device__ __forceinline__ uint32_t first_channel() { return lane_index() * kLaneChannels; }

__device__ __forceinline__ Quad repeated(float x) { return {x, x, x, x}; }

template <typename Element>
__device__ __forceinline__ Quad unpack_quad(uint2 pairs) {
  const float2 first = unpack<Element>(pairs.x), second = unpack<Element>(pairs.y);
  return {first.x, first.y, second.x, second.y};
}

__device__ __forceinline__ Quad operator*(const Quad& a, const Quad& b) {
  return {__fmul_rn(a.at[0], b.at[0]), __fmul_rn(a.at[1], b.at[1]), __fmul_rn(a.at[2], b.at[2]),
          __fmul_rn(a.at[3], b.at[3])};
}

__device__ __forceinline__ Quad operator+(const Quad& a, const Quad& b) {
  return {a.at[0] + b.at[0], a.at[1] + b.at[1], a.at[2] + b.at[2], a.at[3] + b.at[3]};
}

__device__ __forceinline__ Quad operator-(const Quad& a, const Quad& b) {
  return {a.at[0] - b.at[0], a.at[1] - b.at[1], a.at[2] - b.at[2], a.at[3] - b.at[3]};
}

__device__ __forceinline__ float warp_sum(float x) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) x += __shfl_xor_sync(kAllLanes, x, distance);
  return x;
}

__device__ __forceinline__ float warp_dot(const Quad& a, const Quad& b) {
  return warp_sum(fmaf(a.at[3], b.at[3], fmaf(a.at[2], b.at[2], fmaf(a.at[1], b.at[1], __fmul_rn(a.at[0], b.at[0])))));
}

}  // namespace pla
