// Arithmetic that has no intrinsic, and a hint to the compiler.
#pragma once

namespace pla::ptx {

// One instruction each, within 2 ulp. They take and give numbers below 2^-126 as zero.
#define PLA_APPROXIMATE(NAME, INSTRUCTION)                         \
  __device__ __forceinline__ float NAME(float x) {                 \
    float y;                                                       \
    asm(INSTRUCTION ".approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); \
    return y;                                                      \
  }
PLA_APPROXIMATE(exp2, "ex2")
PLA_APPROXIMATE(rsqrt, "rsqrt")
PLA_APPROXIMATE(reciprocal, "rcp")
#undef PLA_APPROXIMATE

// A choice that the compiler cannot turn into a branch.
__device__ __forceinline__ float select(bool condition, float if_true, float if_false) {
  float x;
  asm("{ .reg .pred p; setp.ne.u32 p, %3, 0; selp.f32 %0, %1, %2, p; }"
      : "=f"(x)
      : "f"(if_true), "f"(if_false), "r"(unsigned{condition}));
  return x;
}

// Hides where a value came from, so that what is derived from it is neither hoisted out of a loop into scarce
// registers nor multiplied out again.
__device__ __forceinline__ unsigned opaque(unsigned x) {
  asm volatile("" : "+r"(x));
  return x;
}

__device__ __forceinline__ unsigned opaque(int x) { return opaque(static_cast<unsigned>(x)); }

__device__ __forceinline__ float opaque(float x) {
  asm volatile("" : "+f"(x));
  return x;
}

__device__ __forceinline__ char* opaque(char* x) {
  asm volatile("" : "+l"(x));
  return x;
}

// ptxas moves arithmetic down to its first use, even past a wait that it was meant to hide behind. It cannot move it
// out of a branch, and does not know that this one is always taken.
__device__ __forceinline__ void run_here(auto work) {
  if (opaque(gridDim.x)) work();
}

}  // namespace pla::ptx
