// Warpgroup matrix products with fp32 accumulators, 64 rows at a time.
#pragma once

#include "ptx/warp_mma.cuh"

namespace pla::ptx {

// Describes an operand in shared memory.
struct Descriptor {
  uint32_t low, high;

  // In a cluster, an address has its block's rank in its top byte.
  __device__ __forceinline__ static uint32_t field(uint32_t address) { return address >> 4 & 0x3fff; }

  // Rows of 128 bytes under TMA's 128-byte swizzle. Only a transposed operand wider than one row has a panel stride.
  __device__ __forceinline__ static Descriptor swizzled(uint32_t address, uint32_t panel_stride = 16) {
    return {field(address) | panel_stride >> 4 << 16, 1024 >> 4 | 1u << 30};
  }

  // Contiguous 8 x 8 quarters of 128 bytes, side by side along the contraction, `row_stride` apart across it.
  __device__ __forceinline__ static Descriptor quartered(uint32_t address, uint32_t row_stride) {
    return {field(address) | 128 >> 4 << 16, row_stride >> 4};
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

#define PLA_D8(C, i) C(d[i]), C(d[i + 1]), C(d[i + 2]), C(d[i + 3]), C(d[i + 4]), C(d[i + 5]), C(d[i + 6]), C(d[i + 7])
#define PLA_D16(C) PLA_D8(C, 0), PLA_D8(C, 8)
#define PLA_D32(C) PLA_D16(C), PLA_D8(C, 16), PLA_D8(C, 24)
#define PLA_D64(C) PLA_D32(C), PLA_D8(C, 32), PLA_D8(C, 40), PLA_D8(C, 48), PLA_D8(C, 56)
#define PLA_R16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define PLA_R32 PLA_R16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define PLA_R64                                                                      \
  PLA_R32                                                                            \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
// A product that does not accumulate must not read `d`, or its unset registers would count as live all along.
#define PLA_WGMMA(TEXT, RESULTS, ...)                                                                               \
  do {                                                                                                              \
    if constexpr (kAccumulate) asm volatile("wgmma.mma_async.sync.aligned.m64" TEXT : RESULTS("+f") : __VA_ARGS__); \
    else asm volatile("wgmma.mma_async.sync.aligned.m64" TEXT : RESULTS("=f") : __VA_ARGS__);                       \
  } while (false)
#define PLA_FROM_REGISTERS(N, OPERANDS, RESULTS)                                                                  \
  PLA_WGMMA("n" #N "k16.f32.f16.f16 " OPERANDS, RESULTS, "r"(a.quarter[0]), "r"(a.quarter[1]), "r"(a.quarter[2]), \
            "r"(a.quarter[3]), "l"(b.bits()), "n"(int{kAccumulate}), "n"(int{kTransposeB}))
#define PLA_FROM_SHARED(TEXT, RESULTS) PLA_WGMMA(TEXT, RESULTS, "l"(a.bits()), "l"(b.bits()), "n"(int{kAccumulate}))

// d[64 x N] (+)= a b^T in fp16, with a in registers and b[N x 16] in shared memory.
// With kTransposeB, b is stored as [16 x N].
template <int kN, bool kAccumulate = true, bool kTransposeB = false>
__device__ __forceinline__ void wgmma(float* d, const Fragment& a, Descriptor b) {
  static_assert(kN == 32 || kN == 64 || kN == 128);
  if constexpr (kN == 32) PLA_FROM_REGISTERS(32, "{" PLA_R16 "}, {%16, %17, %18, %19}, %20, %21, 1, 1, %22;", PLA_D16);
  if constexpr (kN == 64) PLA_FROM_REGISTERS(64, "{" PLA_R32 "}, {%32, %33, %34, %35}, %36, %37, 1, 1, %38;", PLA_D32);
  if constexpr (kN == 128)
    PLA_FROM_REGISTERS(128, "{" PLA_R64 "}, {%64, %65, %66, %67}, %68, %69, 1, 1, %70;", PLA_D64);
}

// d[64 x N] (+)= a b^T, with both operands in shared memory. It contracts 32 bytes of each row.
// Floats are cut to 10 bits of mantissa.
template <typename Element, int kN, bool kAccumulate = true>
__device__ __forceinline__ void wgmma(float* d, Descriptor a, Descriptor b) {
  static_assert(kN == 64 || kN == (std::is_same_v<Element, float> ? 32 : 128));
  if constexpr (kN == 128 && std::is_same_v<Element, half>) {
    PLA_FROM_SHARED("n128k16.f32.f16.f16 {" PLA_R64 "}, %64, %65, %66, 1, 1, 0, 0;", PLA_D64);
  } else if constexpr (kN == 128) {
    PLA_FROM_SHARED("n128k16.f32.bf16.bf16 {" PLA_R64 "}, %64, %65, %66, 1, 1, 0, 0;", PLA_D64);
  } else if constexpr (std::is_same_v<Element, half>) {
    PLA_FROM_SHARED("n64k16.f32.f16.f16 {" PLA_R32 "}, %32, %33, %34, 1, 1, 0, 0;", PLA_D32);
  } else if constexpr (std::is_same_v<Element, nv_bfloat16>) {
    PLA_FROM_SHARED("n64k16.f32.bf16.bf16 {" PLA_R32 "}, %32, %33, %34, 1, 1, 0, 0;", PLA_D32);
  } else if constexpr (kN == 64) {
    PLA_FROM_SHARED("n64k8.f32.tf32.tf32 {" PLA_R32 "}, %32, %33, %34, 1, 1;", PLA_D32);
  } else {
    PLA_FROM_SHARED("n32k8.f32.tf32.tf32 {" PLA_R16 "}, %16, %17, %18, 1, 1;", PLA_D16);
  }
}

}  // namespace pla::ptx
