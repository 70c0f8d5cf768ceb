// Tensor maps that stop at the end of a sequence.
//
// The token axis is described twice, as `row` in [0, 64) and as `end`, with token = end + row - 64. A box of 64
// rows from row 64 - length then covers tokens [end - length, end), and its other rows are out of bounds:
// TMA reads them as zero and does not write them. No role has to mask a short chunk or a neighbour's NaN.
#pragma once

#include <cuda_runtime.h>

#include "prefill/pipeline.cuh"

namespace pla::prefill {

// The box of some tokens of a head, from this panel on.
__device__ __forceinline__ int4 box_at(int token, int length, int head, int panel) {
  return {kChunk - length, panel, head, token + length};
}

inline auto tensor_map_encoder() {
  static void* const encoder = [] {
    void* found = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, cudaEnableDefault);
    return found;
  }();
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(encoder);
}

// A panel is 128 bytes of a head, whatever the type. A box has `panels` of them.
inline bool encode_token_map(CUtensorMap& map, const auto& view, int64_t tokens, int64_t heads, cuuint32_t panels) {
  const cuuint64_t element_bytes = float_bytes(view.dtype);
  // The stride of an axis of one element is arbitrary, and may be one that TMA refuses.
  const cuuint64_t token_bytes = tokens > 1 ? element_bytes * view.stride[0] : 0;
  const cuuint64_t head_bytes = heads > 1 ? element_bytes * view.stride[1] : 0;
  const cuuint64_t sizes[] = {kPanel, kChunk, element_bytes * kHeadDim / kRowBytes, static_cast<cuuint64_t>(heads),
                              static_cast<cuuint64_t>(tokens + 1)};
  const cuuint64_t strides[] = {token_bytes, kRowBytes, head_bytes, token_bytes};
  const cuuint32_t box[] = {kPanel, kChunk, panels, 1, 1}, steps[] = {1, 1, 1, 1, 1};
  void* const origin = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(view.data) - kChunk * token_bytes);
  const auto encode = tensor_map_encoder();
  return encode && encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 5, origin, sizes, strides, box, steps,
                          CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                          CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

}  // namespace pla::prefill
