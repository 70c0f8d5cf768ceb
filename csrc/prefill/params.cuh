// What every kernel of a prefill call is launched with.
#pragma once

#include "common/gates.cuh"
#include "prefill/arguments.h"
#include "prefill/divisor.cuh"
#include "prefill/token_map.cuh"
#include "prefill/workspace.cuh"

namespace pla::prefill {

enum Rule { kGdn, kKda, kLightning };

// What the lengths of a batch tell the planner. The times are those of costs.cuh.
struct Outlook {
  enum Way { kInTurn, kHalfHeads, kLine, kSplit } way;
  int span;     // an even share of the work
  int longest;  // job
  int in_half_heads;
};

struct Params {
  CUtensorMap q_map, k_map, v_map, out_map, g_map;  // the last for KDA
  PrefillArguments call;
  Activation activation;
  float scale;
  int64_t g_token_bytes, beta_token_bytes;
  Divisor value_heads, team;  // as in the call
  Divisor group;              // value heads for each key head
  Divisor teams;              // that a sequence's value heads make
  Divisor slots;              // teams of blocks in the scan's grid
  Divisor parts;              // slots for each team of a lone sequence, or 1 if there are fewer
  Outlook lone;               // if one sequence has all the tokens. Not kSplit if the call has several
  bool overwrites_initial;    // some state may be written where one is read
  int pass;
  bool leads_to_join;  // the first pass of a call that has a second

  __device__ __forceinline__ Workspace& workspace() const { return *static_cast<Workspace*>(call.workspace); }
};

// By the whole block, before it waits. Serial code would otherwise miss the constant cache once for each line.
template <uint32_t kWarps>
__device__ __forceinline__ void fetch_params(const Params& params, int& untouched) {
  constexpr uint32_t kLineBytes = 64, kLastWord = sizeof(Params) - sizeof(int);
  uint32_t bits = 0;
#pragma unroll
  for (uint32_t first = offsetof(Params, call); first < kLastWord + kLineBytes; first += kWarps * kLineBytes) {
    const uint32_t offset = min(first + threadIdx.x / 32 * kLineBytes, kLastWord);
    bits |= reinterpret_cast<const uint32_t*>(&params)[offset / sizeof(int)];
  }
  if (bits & (gridDim.y - 1)) untouched = 0;  // never, but ptxas must keep the loads
}

// Offsets are clamped to the batch, so that bad ones cannot reach other memory.
__device__ __forceinline__ int2 fetch_offset(const PrefillArguments& call, int index) {
  return fetch_index(call.cu_seqlens, offset_of(call.cu_seqlens, index), index == 0 ? 0 : call.tokens);
}

__device__ __forceinline__ int decode_offset(int2 words, const PrefillArguments& call) {
  return min(max(decode_index(words, call.cu_seqlens.dtype), 0), call.tokens);
}

__host__ __device__ constexpr int divide_up(uint32_t total, uint32_t part) { return (total + part - 1) / part; }

__host__ __device__ constexpr int chunks_of(int tokens) { return divide_up(tokens, kChunk); }

// Sequence n has the records from `its first token / 64 + n` on, which leaves room for all without a running sum.
__device__ __forceinline__ int record_index(int sequence, int token) { return token / kChunk + sequence; }

}  // namespace pla::prefill
