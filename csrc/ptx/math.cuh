// Arithmetic that has no intrinsic, and a hint to the compiler.
#pragma once

namespace pla::ptx {

// One instruction each, within 2 ulp. They take and give numbers below 2^-126 as zero.
#define PLA_APPROXIMATE(NAME, INSTRUCTION)                       \
  __device__ __forceinline__ float NAME(float x) {               \
    float y;                                                     \
    asm(INSTRUCTION ".approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); \
    return y;                                                    \
  }
PLA_APPROXIMATE(exp2, "ex2")
PLA_APPROXIMATE(rsqrt, "rsqrt")
PLA_APPROXIMATE(reciprocal, "rcp")
#undef PLA_APPROXIMATE

// Hides where a value came from, so that what is derived from it is neither hoisted out of a loop into scarce
// registers nor multiplied out again.
__device__ __forceinline__ unsigned opaque(unsigned x) {
  asm volatile("" : "+r"(x));
  return x;
}

__device__ __forceinline__ char* opaque(char* x) {
  asm volatile("" : "+l"(x));
  return x;
}

}  // namespace pla::ptx
