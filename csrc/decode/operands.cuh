// Loads and stores of the small operands. A fetch leaves raw bits, so that many are in flight before one is needed.
#pragma once

#include "decode/block.cuh"

namespace pla::decode {

class Slot {
 public:
  __device__ __forceinline__ explicit Slot(uint32_t known_row) : row(known_row), high_word_(0) {}

  template <bool kUsual>
  __device__ __forceinline__ Slot(const PoolRows<kUsual>& rows, uint32_t request) {
    const char* address = rows.slots.at(request);
    row = ptx::load_word_if(rows.slots.data, address, request);
    high_word_ = ptx::load_word_if(rows.slots.dtype == kInt64, address + 4, 0);
  }

  template <bool kUsual>
  __device__ __forceinline__ bool is_padding(const PoolRows<kUsual>& rows) const {
    return (high_word_ != 0) | (row - rows.first >= rows.count);
  }

  uint32_t row;

 private:
  uint32_t high_word_;
};

// Four elements, `stride` bytes apart. Packed ones are known to be adjacent bf16. Those that do not exist are zero.
template <bool kPacked>
struct RawQuad {
  RawScalar elements[kLaneChannels];

  __device__ __forceinline__ void fetch(const char* from, uint64_t stride, DType dtype, bool exists = true) {
    *this = {};
    if (!exists) return;
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) elements[i].fetch(from + i * stride, dtype);
  }

  __device__ __forceinline__ Quad decode(DType dtype) const {
    return {elements[0].decode(dtype), elements[1].decode(dtype), elements[2].decode(dtype), elements[3].decode(dtype)};
  }
};

template <>
struct RawQuad<true> {
  uint2 bits;

  __device__ __forceinline__ void fetch(const char* from, uint64_t, DType, bool exists = true) {
    bits = ptx::load_two_words_if(exists, from);
  }

  __device__ __forceinline__ Quad decode(DType) const {
    const float2 low = unpack<nv_bfloat16>(bits.x), high = unpack<nv_bfloat16>(bits.y);
    return {low.x, low.y, high.x, high.y};
  }
};

__device__ __forceinline__ void store_scalar(char* to, DType dtype, float x) {
  if (dtype == kBFloat16) *reinterpret_cast<nv_bfloat16*>(to) = x;
  else if (dtype == kFloat16) *reinterpret_cast<half*>(to) = x;
  else *reinterpret_cast<float*>(to) = x;
}

template <bool kPacked>
__device__ __forceinline__ void store_quad(char* to, uint64_t stride, DType dtype, const Quad& x) {
  if constexpr (kPacked) {
    *reinterpret_cast<uint2*>(to) = {pack<nv_bfloat16>(x.at[0], x.at[1]), pack<nv_bfloat16>(x.at[2], x.at[3])};
  } else {
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) store_scalar(to + i * stride, dtype, x.at[i]);
  }
}

}  // namespace pla::decode
