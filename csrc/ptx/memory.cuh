// Global memory accesses with cache hints, and small asynchronous copies.
#pragma once

#include "ptx/sync.cuh"

namespace pla::ptx {

struct CachePolicy {
  uint64_t bits;

  __device__ __forceinline__ explicit CachePolicy(bool evict_first) {
    if (evict_first) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(bits));
    else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(bits));
  }
};

// Predicated, where the compiler would branch and compute the address twice.
__device__ __forceinline__ uint32_t load_word_or_half(const void* from, bool word) {
  uint32_t x;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u32 %0, [%1]; @!p ld.global.u16 %0, [%1]; }"
               : "=r"(x)
               : "l"(from), "r"(uint32_t{word})
               : "memory");
  return x;
}

__device__ __forceinline__ int2 load_long_or_word(const void* from, bool is_long) {
  int2 x = {0, 0};
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.v2.u32 {%0, %1}, [%2]; @!p ld.global.u32 %0, [%2]; }"
               : "+r"(x.x), "+r"(x.y)
               : "l"(from), "r"(uint32_t{is_long})
               : "memory");
  return x;
}

__device__ __forceinline__ void store(uint4* to, uint4 x, CachePolicy policy) {
  asm volatile("st.global.L2::cache_hint.v4.b32 [%0], {%1, %2, %3, %4}, %5;"
               :
               : "l"(to), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w), "l"(policy.bits));
}

__device__ __forceinline__ void store(uint2* to, uint2 x, CachePolicy policy) {
  asm volatile("st.global.L2::cache_hint.v2.b32 [%0], {%1, %2}, %3;" ::"l"(to), "r"(x.x), "r"(x.y), "l"(policy.bits));
}

__device__ __forceinline__ void prefetch_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// The address and the size are multiples of 16 bytes.
__device__ __forceinline__ void prefetch_l2(const void* address, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

__device__ __forceinline__ void start_copy(float& to_shared, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(&to_shared)), "l"(from) : "memory");
}

// Passes L1 by.
__device__ __forceinline__ void start_copy(uint4& to_shared, const void* from, CachePolicy policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(&to_shared)), "l"(from), "l"(policy.bits)
               : "memory");
}

// Waits for this thread's copies.
__device__ __forceinline__ void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace pla::ptx
