// Warpgroup matrix products: fp16 operands, fp32 accumulators, 64 x N x 16 at a time.
#pragma once

#include "ptx/warp_mma.cuh"

namespace pla::ptx {

// Describes an operand in shared memory.
struct Descriptor {
  uint32_t low, high;

  // Rows of 128 bytes under TMA's 128-byte swizzle. Only a transposed operand wider than one row has a panel stride.
  __device__ __forceinline__ static Descriptor swizzled(uint32_t address, uint32_t panel_stride = 16) {
    return {address >> 4 | panel_stride >> 4 << 16, 1024 >> 4 | 1u << 30};
  }

  // Contiguous 8 x 8 quarters of 128 bytes, side by side along the contraction, `row_stride` apart across it.
  __device__ __forceinline__ static Descriptor quartered(uint32_t address, uint32_t row_stride) {
    return {address >> 4 | 128 >> 4 << 16, row_stride >> 4};
  }

  __device__ __forceinline__ Descriptor operator+(uint32_t bytes) const { return {low + (bytes >> 4), high}; }
  __device__ __forceinline__ uint64_t bits() const { return static_cast<uint64_t>(high) << 32 | low; }
};

// Orders register writes before the next product.
__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kStillPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillPending) : "memory");
}

// Keeps the compiler from moving work on these registers across a fence or a wait.
template <int kCount>
__device__ __forceinline__ void pin(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int kCount>
__device__ __forceinline__ void pin(Fragment (&fragments)[kCount]) {
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) asm volatile("" : "+r"(fragments[i / 4].quarter[i % 4])::"memory");
}

#define PLA_D8(i)                                                                                             \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), \
      "+f"(d[i + 7])
#define PLA_D16 PLA_D8(0), PLA_D8(8)
#define PLA_D32 PLA_D16, PLA_D8(16), PLA_D8(24)
#define PLA_D64 PLA_D32, PLA_D8(32), PLA_D8(40), PLA_D8(48), PLA_D8(56)
#define PLA_R16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define PLA_R32 PLA_R16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define PLA_R64                                                                          \
  PLA_R32                                                                                \
      ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
      ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define PLA_WGMMA(N, OPERANDS, ...)                                                                         \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 " OPERANDS                           \
               : __VA_ARGS__                                                                                \
               : "r"(a.quarter[0]), "r"(a.quarter[1]), "r"(a.quarter[2]), "r"(a.quarter[3]), "l"(b.bits()), \
                 "n"(int{kAccumulate}), "n"(int{kTransposeB}))

// d[64 x N] (+)= a b^T, with a in registers and b[N x 16] in shared memory; with kTransposeB, b is stored as [16 x N].
template <int kN, bool kAccumulate = true, bool kTransposeB = false>
__device__ __forceinline__ void wgmma(float* d, const Fragment& a, Descriptor b) {
  static_assert(kN == 32 || kN == 64 || kN == 128);
  if constexpr (kN == 32) PLA_WGMMA(32, "{" PLA_R16 "}, {%16, %17, %18, %19}, %20, %21, 1, 1, %22;", PLA_D16);
  if constexpr (kN == 64) PLA_WGMMA(64, "{" PLA_R32 "}, {%32, %33, %34, %35}, %36, %37, 1, 1, %38;", PLA_D32);
  if constexpr (kN == 128) PLA_WGMMA(128, "{" PLA_R64 "}, {%64, %65, %66, %67}, %68, %69, 1, 1, %70;", PLA_D64);
}

// d[64 x 128] (+)= a b^T, with both operands in shared memory.
template <bool kAccumulate = true>
__device__ __forceinline__ void wgmma(float (&d)[64], Descriptor a, Descriptor b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" PLA_R64 "}, %64, %65, %66, 1, 1, 0, 0;"
               : PLA_D64
               : "l"(a.bits()), "l"(b.bits()), "n"(int{kAccumulate}));
}

// The same for d[64 x 64].
template <bool kAccumulate = true>
__device__ __forceinline__ void wgmma(float (&d)[32], Descriptor a, Descriptor b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" PLA_R32 "}, %32, %33, %34, 1, 1, 0, 0;"
               : PLA_D32
               : "l"(a.bits()), "l"(b.bits()), "n"(int{kAccumulate}));
}

}  // namespace pla::ptx
