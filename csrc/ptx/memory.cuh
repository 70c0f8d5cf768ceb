// Global memory accesses with cache hints, and small asynchronous copies.
#pragma once

#include "ptx/sync.cuh"

namespace pla::ptx {

// What `createpolicy.fractional.L2` gives on sm_90. As constants, the host can choose one.
enum class CachePolicy : uint64_t { kEvictNormal = 0x16f0'0000'0000'0000, kEvictFirst = 0x12f0'0000'0000'0000 };

// A widening multiply-add on a global address. From C++, the compiler adds a product of the zero high words.
__device__ __forceinline__ char* advance(char* address, uint32_t steps, uint32_t stride) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(address) : "r"(steps), "r"(stride));
  __builtin_assume(__isGlobal(address));
  return address;
}

__device__ __forceinline__ char* advance(char* address, uint32_t steps, uint64_t stride) {
  return address + steps * stride;
}

// Predicated, where the compiler would branch and compute the address twice.
__device__ __forceinline__ int2 load_long_or_word(const void* from, bool is_long) {
  int2 x = {0, 0};
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.v2.u32 {%0, %1}, [%2]; @!p ld.global.u32 %0, [%2]; }"
               : "+r"(x.x), "+r"(x.y)
               : "l"(from), "r"(uint32_t{is_long})
               : "memory");
  return x;
}

__device__ __forceinline__ uint32_t load_half_word(const void* from) {
  uint32_t x;
  asm volatile("ld.global.u16 %0, [%1];" : "=r"(x) : "l"(from) : "memory");
  return x;
}

__device__ __forceinline__ uint32_t load_half_word_if(bool condition, const void* from, uint32_t otherwise) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u16 %0, [%1]; }"
               : "+r"(otherwise)
               : "l"(from), "r"(uint32_t{condition})
               : "memory");
  return otherwise;
}

__device__ __forceinline__ uint32_t load_word_if(bool condition, const void* from, uint32_t otherwise) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.u32 %0, [%1]; }"
               : "+r"(otherwise)
               : "l"(from), "r"(uint32_t{condition})
               : "memory");
  return otherwise;
}

// Zeros otherwise.
__device__ __forceinline__ uint2 load_two_words_if(bool condition, const void* from) {
  uint2 x = {0, 0};
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.global.v2.u32 {%0, %1}, [%2]; }"
               : "+r"(x.x), "+r"(x.y)
               : "l"(from), "r"(uint32_t{condition})
               : "memory");
  return x;
}

__device__ __forceinline__ void store_half_word_if(bool condition, void* to, uint16_t x) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u16 [%0], %1; }"
               :
               : "l"(to), "h"(x), "r"(uint32_t{condition}));
}

__device__ __forceinline__ void store_word_if(bool condition, void* to, uint32_t x) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u32 [%0], %1; }"
               :
               : "l"(to), "r"(x), "r"(uint32_t{condition}));
}

__device__ __forceinline__ void store(uint4* to, uint4 x, CachePolicy policy) {
  asm volatile("st.global.L2::cache_hint.v4.b32 [%0], {%1, %2, %3, %4}, %5;"
               :
               : "l"(to), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w), "l"(static_cast<uint64_t>(policy)));
}

__device__ __forceinline__ void store(uint2* to, uint2 x, CachePolicy policy) {
  asm volatile("st.global.L2::cache_hint.v2.b32 [%0], {%1, %2}, %3;" ::"l"(to), "r"(x.x), "r"(x.y),
               "l"(static_cast<uint64_t>(policy)));
}

// These two pass L1 by. Without the condition, they leave the result undefined.
__device__ __forceinline__ void load_if(bool condition, float (&x)[2], const void* from, CachePolicy policy) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %2, 0;"
      "  @p ld.global.L1::no_allocate.L2::cache_hint.v2.f32 {%0, %1}, [%3], %4; }"
      : "=f"(x[0]), "=f"(x[1])
      : "r"(uint32_t{condition}), "l"(from), "l"(static_cast<uint64_t>(policy))
      : "memory");
}

__device__ __forceinline__ void load_if(bool condition, float (&x)[4], const void* from, CachePolicy policy) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %4, 0;"
      "  @p ld.global.L1::no_allocate.L2::cache_hint.v4.f32 {%0, %1, %2, %3}, [%5], %6; }"
      : "=f"(x[0]), "=f"(x[1]), "=f"(x[2]), "=f"(x[3])
      : "r"(uint32_t{condition}), "l"(from), "l"(static_cast<uint64_t>(policy))
      : "memory");
}

constexpr int kPrefetchBytes = 64;  // between the addresses of a run

__device__ __forceinline__ void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The address and the size are multiples of 16 bytes.
__device__ __forceinline__ void prefetch_l2(const void* address, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

__device__ __forceinline__ void start_copy(float& to_shared, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(&to_shared)), "l"(from) : "memory");
}

// Passes L1 by. Without the condition it reads nothing, and writes zeros. It takes no cache policy: with one,
// ptxas 13.0 can emit an illegal instruction, if it finds a uniform part in the shared address.
__device__ __forceinline__ void start_copy_if(bool condition, uint4& to_shared, const void* from) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }"
               :
               : "r"(shared_address(&to_shared)), "l"(from), "r"(uint32_t{condition})
               : "memory");
}

// The same. If it is wide, L2 fetches all the aligned 256 bytes around it.
__device__ __forceinline__ void start_copy_if(bool condition, uint4& to_shared, const void* from, bool is_wide) {
  asm volatile(
      "{ .reg .pred p, wide; setp.eq.u32 p, %2, 0; setp.ne.u32 wide, %3, 0;"
      "  @wide cp.async.cg.shared.global.L2::256B [%0], [%1], 16, p;"
      "  @!wide cp.async.cg.shared.global [%0], [%1], 16, p; }"
      :
      : "r"(shared_address(&to_shared)), "l"(from), "r"(uint32_t{condition}), "r"(uint32_t{is_wide})
      : "memory");
}

// Closes a group of this thread's copies.
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but its latest `kLeft` groups.
template <int kLeft>
__device__ __forceinline__ void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kLeft) : "memory");
}

// Waits for this thread's copies.
__device__ __forceinline__ void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace pla::ptx
