// Bulk copies between global and shared memory.
#pragma once

#include <cuda.h>

#include "ptx/sync.cuh"

namespace pla::ptx {

// Where a box starts in a tensor map of five axes, the innermost first.
struct Corner {
  int at[5];
};

// Boxes are the first to leave L2, as they stream through. What is used again then stays: code, plans and states.
#define PLA_EVICT_FIRST "0x12f0000000000000"
#define PLA_CORNER "r"(corner.at[0]), "r"(corner.at[1]), "r"(corner.at[2]), "r"(corner.at[3]), "r"(corner.at[4])

__device__ __forceinline__ void tma_load(void* to, const CUtensorMap& map, Corner corner, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4, %5, %6}], [%7], " PLA_EVICT_FIRST ";"
      :
      : "r"(shared_address(to)), "l"(&map), PLA_CORNER, "r"(shared_address(&barrier))
      : "memory");
}

__device__ __forceinline__ void tma_store(const CUtensorMap& map, Corner corner, const void* from) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group.L2::cache_hint "
      "[%0, {%1, %2, %3, %4, %5}], [%6], " PLA_EVICT_FIRST ";"
      :
      : "l"(&map), PLA_CORNER, "r"(shared_address(from))
      : "memory");
}

__device__ __forceinline__ void tma_prefetch_l2(const CUtensorMap& map, Corner corner) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global.L2::cache_hint [%0, {%1, %2, %3, %4, %5}], " PLA_EVICT_FIRST
               ";" ::"l"(&map),
               PLA_CORNER);
}

#undef PLA_EVICT_FIRST
#undef PLA_CORNER

// These two move contiguous bytes, in multiples of 16.
__device__ __forceinline__ void tma_load(void* to, const void* from, int bytes, Barrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&barrier))
               : "memory");
}

__device__ __forceinline__ void tma_store(void* to, const void* from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
               :
               : "l"(to), "r"(shared_address(from)), "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void tma_commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until this thread's committed stores have read their shared memory.
__device__ __forceinline__ void tma_wait_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

}  // namespace pla::ptx
