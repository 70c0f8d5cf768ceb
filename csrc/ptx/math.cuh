// Arithmetic that has no intrinsic, and a hint to the compiler.
#pragma once

namespace pla::ptx {

// One instruction, 2 ulp. Results below 2^-126 are zero.
__device__ __forceinline__ float exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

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
