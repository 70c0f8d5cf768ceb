// Which tokens a block has, found with no table in memory.
//
// The batch is N + 2 spans: the rows before the first sequence, the sequences, and the rows after the last. Span s
// starts at chunk `its first token / kChunk + s`. That leaves each one room without a running sum, and gives even an
// empty sequence a first chunk.
#pragma once

#include "common/scalars.cuh"
#include "common/tiles.cuh"
#include "conv/arguments.h"

namespace pla::conv {

constexpr int kChunk = 64;

inline int64_t count_chunks(const ConvArguments& call) { return call.tokens / kChunk + call.sequences + 2; }

struct Chunk {
  int begin, length;  // of its span
  int start;          // within the span; at or past the end for a spare chunk
  int row;            // kNoRow for padding, and outside every sequence
  bool continues;     // from the state in that row
};

// Offsets are clamped to the batch, so that bad ones cannot reach other memory.
__device__ __forceinline__ int span_begin(const ConvArguments& call, int span) {
  if (span == 0) return 0;
  if (span > call.sequences + 1) return call.tokens;
  const int2 words = fetch_index(call.cu_seqlens, offset_of(call.cu_seqlens, span - 1), span == 1 ? 0 : call.tokens);
  return min(max(decode_index(words, call.cu_seqlens.dtype), 0), call.tokens);
}

// A whole warp calls this: each round of the search probes 32 spans.
__device__ __forceinline__ Chunk find_chunk(const ConvArguments& call, int index) {
  int span = 0;
  for (int candidates = call.sequences + 2; candidates > 1;) {
    const int step = (candidates + 31) / 32, probe = span + lane_index() * step;
    const uint32_t begun = __ballot_sync(kAllLanes, span_begin(call, probe) / kChunk + probe <= index);
    span += (31 - __clz(begun)) * step;  // lane 0 probes a span that is known to have begun
    candidates = step;
  }
  Chunk chunk = {.begin = span_begin(call, span), .row = kNoRow};
  chunk.length = max(span_begin(call, span + 1) - chunk.begin, 0);
  chunk.start = (index - chunk.begin / kChunk - span) * kChunk;
  if (span > 0 && span <= call.sequences) {
    const auto* has_initial_state = static_cast<const uint8_t*>(call.has_initial_state.data);
    const int2 row = fetch_row(call.state, span - 1);
    chunk.continues = !has_initial_state || __ldg(has_initial_state + offset_of(call.has_initial_state, span - 1));
    chunk.row = decode_row(row, call.state);
  }
  return chunk;
}

}  // namespace pla::conv
