// One warp's 16 x 16 tiles of 16-bit values: moving them and multiplying them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace pla::ptx {

// Four 8 x 8 quarters, in the order top left, bottom left, top right, bottom right.
// Of each, lane l holds row l / 4 and columns 2 (l % 4) and 2 (l % 4) + 1.
struct Fragment {
  uint32_t quarter[4];
};

// Lane l gives the address of row l % 8 of quarter l / 8. kTranspose transposes each quarter where it is.
template <bool kTranspose = false>
__device__ __forceinline__ Fragment load_fragment(uint32_t row_address) {
  Fragment f;
#define PLA_LDMATRIX(TRANS)                                                                     \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" TRANS ".shared.b16 {%0, %1, %2, %3}, [%4];"      \
               : "=r"(f.quarter[0]), "=r"(f.quarter[1]), "=r"(f.quarter[2]), "=r"(f.quarter[3]) \
               : "r"(row_address)                                                               \
               : "memory")
  if constexpr (kTranspose) PLA_LDMATRIX(".trans");
  else PLA_LDMATRIX("");
#undef PLA_LDMATRIX
  return f;
}

template <bool kTranspose = false>
__device__ __forceinline__ void store_fragment(uint32_t row_address, const Fragment& f) {
#define PLA_STMATRIX(TRANS)                                                                                   \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" TRANS ".shared.b16 [%0], {%1, %2, %3, %4};"                    \
               :                                                                                              \
               : "r"(row_address), "r"(f.quarter[0]), "r"(f.quarter[1]), "r"(f.quarter[2]), "r"(f.quarter[3]) \
               : "memory")
  if constexpr (kTranspose) PLA_STMATRIX(".trans");
  else PLA_STMATRIX("");
#undef PLA_STMATRIX
}

// Transposes each quarter where it is.
__device__ __forceinline__ Fragment transpose_quarters(Fragment f) {
#pragma unroll
  for (uint32_t& quarter : f.quarter) asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(quarter));
  return f;
}

// d[16 x 8] += a[16 x 16] b^T, where b_left and b_right are the two quarters of b[8 x 16].
template <typename Element>
__device__ __forceinline__ void mma(float* d, const Fragment& a, uint32_t b_left, uint32_t b_right) {
#define PLA_MMA(TYPE)                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE            \
      ".f32 "                                                           \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                  \
      : "r"(a.quarter[0]), "r"(a.quarter[1]), "r"(a.quarter[2]), "r"(a.quarter[3]), "r"(b_left), "r"(b_right))
  if constexpr (std::is_same_v<Element, half>) PLA_MMA("f16");
  else PLA_MMA("bf16");
#undef PLA_MMA
}

// d[16 x 8] += a[16 x 8] b^T, for single quarters.
template <typename Element>
__device__ __forceinline__ void mma(float* d, uint32_t a_top, uint32_t a_bottom, uint32_t b) {
#define PLA_MMA(TYPE)                                                                                                  \
  asm("mma.sync.aligned.m16n8k8.row.col.f32." TYPE "." TYPE ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                                 \
      : "r"(a_top), "r"(a_bottom), "r"(b))
  if constexpr (std::is_same_v<Element, half>) PLA_MMA("f16");
  else PLA_MMA("bf16");
#undef PLA_MMA
}

}  // namespace pla::ptx
