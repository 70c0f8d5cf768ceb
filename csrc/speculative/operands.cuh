// Loads and stores of the small operands. A fetch leaves raw bits, so that many are in flight before one is needed.
// No two loads share a register, since ptxas holds back a load into one that another load may still write.
#pragma once

#include "common/gates.cuh"
#include "common/quads.cuh"
#include "speculative/arguments.h"

namespace pla::speculative {

constexpr int kThreads = kHeadDim;

// The conditional operator would choose between their addresses, and so put them in memory.
__device__ __forceinline__ Quad select(bool condition, const Quad& a, const Quad& b) {
  Quad x;
#pragma unroll
  for (int i = 0; i < 4; ++i) x.at[i] = ptx::select(condition, a.at[i], b.at[i]);
  return x;
}

// Tells the compiler that every lane has this value, so that addresses and branches are worked out once for the warp.
__device__ __forceinline__ int uniform(int x) { return __shfl_sync(kAllLanes, x, 0); }

__device__ __forceinline__ Quad normalized(const Quad& x) {
  return x * repeated(ptx::rsqrt(warp_dot(x, x) + kNormEpsilon));
}

// The kernels see a view with its strides in bytes. Takes the indices of the leading axes.
template <int kRank, typename... Indices>
__device__ __forceinline__ char* address(const View<kRank>& view, Indices... indices) {
  int axis = 0;
  int64_t offset = 0;
  ((offset += static_cast<uint32_t>(indices) * view.stride[axis++]), ...);
  return static_cast<char*>(view.data) + offset;
}

// An index that all lanes share is read by the first. If all read it, ptxas would wait for it at once, to move it to
// a uniform register.
class RawIndex {
 public:
  // Gives `otherwise` if the view is absent. In a lane that does not want it, it is not read and means nothing.
  template <int kRank>
  __device__ __forceinline__ RawIndex(const View<kRank>& view, int otherwise, int row, int column = 0,
                                      bool wanted = lane_index() == 0)
      : low_(otherwise), high_(0), dtype_(view.dtype) {
    if (!view.data) return;
    const char* from = address(view, row) + static_cast<uint32_t>(column) * view.stride[kRank - 1];
    low_ = ptx::load_word_if(wanted, from, 0);
    high_ = ptx::load_word_if(wanted && dtype_ == kInt64, from + 4, 0);
  }

  // Indices that do not fit in [0, INT_MAX] become -1 or INT_MAX, so they stay out of every range.
  __device__ __forceinline__ int decode_for_lane() const {
    const int sign = static_cast<int>(dtype_ == kInt64 ? high_ : low_) >> 31;
    return min(high_ ? UINT32_MAX : low_, uint32_t{INT32_MAX}) | sign;
  }

  __device__ __forceinline__ int decode() const { return uniform(decode_for_lane()); }

 private:
  uint32_t low_, high_;
  DType dtype_;
};

// A RawScalar that is known to be fp32.
struct RawFloat32 {
  uint32_t word;

  __device__ __forceinline__ void fetch(const char* from, DType) { word = ptx::load_word_if(true, from, 0); }
  __device__ __forceinline__ float decode(DType) const { return __uint_as_float(word); }
};

// Four adjacent, aligned elements.
struct RawQuad {
  uint2 first, second;

  __device__ __forceinline__ void fetch(const char* from, DType dtype) {
    first = ptx::load_two_words_if(true, from);
    second = ptx::load_two_words_if(dtype == kFloat32, from + sizeof(uint2));
  }

  __device__ __forceinline__ Quad decode(DType dtype) const {
    if (dtype == kFloat32) return bit_cast<Quad>(*this);
    const float2 low = dtype == kFloat16 ? unpack<half>(first.x) : unpack<nv_bfloat16>(first.x);
    const float2 high = dtype == kFloat16 ? unpack<half>(first.y) : unpack<nv_bfloat16>(first.y);
    return {low.x, low.y, high.x, high.y};
  }
};

// Four elements, `stride` bytes apart.
struct RawStridedQuad {
  RawScalar at[4];

  __device__ __forceinline__ void fetch(const char* from, int64_t stride, DType dtype) {
#pragma unroll
    for (int i = 0; i < 4; ++i) at[i].fetch(from + i * stride, dtype);
  }

  __device__ __forceinline__ Quad decode(DType dtype) const {
    return {at[0].decode(dtype), at[1].decode(dtype), at[2].decode(dtype), at[3].decode(dtype)};
  }
};

__device__ __forceinline__ uint16_t narrowed(float x, DType dtype) {
  return dtype == kFloat16 ? __half_as_ushort(x) : __bfloat16_as_ushort(x);
}

__device__ __forceinline__ void store_scalar(char* to, DType dtype, float x) {
  ptx::store_word_if(dtype == kFloat32, to, __float_as_uint(x));
  ptx::store_half_word_if(dtype != kFloat32, to, narrowed(x, dtype));
}

// The whole warp stores a vector.
__device__ __forceinline__ void store_vector(char* to, int64_t stride, DType dtype, const Quad& x) {
  if (dtype == kFloat32 && stride == sizeof(float) && reinterpret_cast<size_t>(to) % sizeof(Quad) == 0) {
    ptx::store(reinterpret_cast<uint4*>(to) + lane_index(), bit_cast<uint4>(x), ptx::CachePolicy::kEvictNormal);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) store_scalar(to + (first_channel() + i) * stride, dtype, x.at[i]);
  }
}

}  // namespace pla::speculative
