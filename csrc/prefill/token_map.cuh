// Tensor maps that stop at the end of a sequence.
//
// The token axis is described three times, with token = end + row - span, where `row` is in [0, span). A box of 64 rows
// from row span - length then covers tokens [end - length, end), and its other rows are out of bounds: TMA reads them
// as zero and does not write them. No role has to mask a short chunk or a neighbour's NaN.
//
// The third axis subtracts the span, by an offset that wraps around 2^64. Moving the map's origin back would be
// simpler, but a load that is out of bounds faults if the origin is not mapped.
#pragma once

#include "common/driver.cuh"
#include "prefill/operands.cuh"
#include "ptx/tma.cuh"

namespace pla::prefill {

constexpr int kSpanBits = 30, kSpan = 1 << kSpanBits;

// Some tokens of a head, from a panel on. A panel is 128 bytes, whatever the type.
struct alignas(16) Box {
  int row, first_panel, head, end;

  __device__ __forceinline__ int length() const { return kSpan - row; }
  __device__ __forceinline__ ptx::Corner panel(int index) const {
    return {(first_panel + index) * kPanel, row, head, end, kSpan};
  }
};

__device__ __forceinline__ Box box_at(int token, int length, int head, int panel) {
  return {kSpan - length, panel, head, token + length};
}

inline bool encode_token_map(CUtensorMap& map, const auto& view, cuuint64_t tokens, cuuint64_t heads) {
  const cuuint64_t element_bytes = float_bytes(view.dtype);
  // The stride of an axis of one element is arbitrary, and may be one that TMA refuses.
  const cuuint64_t token_bytes = tokens > 1 ? element_bytes * view.stride[0] : 0;
  const cuuint64_t head_bytes = heads > 1 ? element_bytes * view.stride[1] : 0;
  constexpr cuuint64_t kWrap = cuuint64_t{1} << (64 - kSpanBits);
  const cuuint64_t sizes[] = {element_bytes * kHeadDim / 2, kSpan, heads, tokens + 1, kSpan + 1};
  const cuuint64_t strides[] = {token_bytes, head_bytes, token_bytes, kWrap - token_bytes % kWrap};
  const cuuint32_t box[] = {kPanel, kChunk, 1, 1, 1}, steps[] = {1, 1, 1, 1, 1};
  static const auto encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  return encode && encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, view.data, sizes, strides, box, steps,
                          CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

}  // namespace pla::prefill
