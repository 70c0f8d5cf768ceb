// The chunks of one block, in order. An item is a sequence's head, or half of one.
//
// Items are dealt out to the blocks forwards and backwards in turn. With up to 32 sequences, the longest come first.
#pragma once

#include "common/scalars.cuh"
#include "prefill/token_map.cuh"

namespace pla::prefill {

// Offsets are clamped to the batch, so that bad ones cannot reach other memory.
__device__ __forceinline__ int2 fetch_offset(const PrefillArguments& call, int index) {
  return fetch_index(call.cu_seqlens, offset_of(call.cu_seqlens, index), index == 0 ? 0 : call.tokens);
}

__device__ __forceinline__ int decode_offset(int2 words, const PrefillArguments& call) {
  return min(max(decode_index(words, call.cu_seqlens.dtype), 0), call.tokens);
}

// Sequence n has the records from `its first token / 64 + n` on, which leaves room for all without a running sum.
__device__ __forceinline__ int record_index(int sequence, int token) { return token / kChunk + sequence; }

__device__ __forceinline__ Record* find_record(const PrefillArguments& call, int sequence, int token, int head) {
  return static_cast<Record*>(call.records) + (int64_t{record_index(sequence, token)} * call.value_heads + head);
}

template <typename Config>
class Schedule {
 public:
  Chunk chunk = {.flags = Chunk::kLast};
  int token = 0;  // the chunk's first, counted in the packed batch
  int key_head = 0;

  __device__ __forceinline__ explicit Schedule(const PrefillArguments& call) {
    const int lane = lane_index();
    if (call.sequences > 32 || items(call) <= gridDim.x) return;
    const int n = min(lane, call.sequences - 1);
    const int2 begin = fetch_offset(call, n), end = fetch_offset(call, n + 1);
    const int length = decode_offset(end, call) - decode_offset(begin, call);
    rank_ = lane < call.sequences ? 0 : call.sequences;
#pragma unroll 1
    for (int other = 0; other < call.sequences; ++other) {
      const int rival = __shfl_sync(kAllLanes, length, other);
      rank_ += rival > length || (rival == length && other < lane);
    }
  }

  // A padded sequence loads no token, so it computes zeros whatever its inputs hold.
  __device__ __forceinline__ int tokens_to_load() const { return chunk.flags & Chunk::kPadding ? 0 : chunk.length; }

  // Moves to the next chunk. After the last one, `chunk` is empty and has the flag kEnd.
  __device__ __forceinline__ void advance(const Params& params) {
    const PrefillArguments& call = params.call;
    if (chunk.flags & Chunk::kLast) {
      bool found = false;
      for (; !found && round_ * gridDim.x < items(call); ++round_) {
        const uint32_t item = round_ * gridDim.x + (round_ % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
        found = item < items(call) && open(call, item);
      }
      key_head = chunk.head / params.group;
      if (!found) {
        chunk.flags = Chunk::kEnd;
        end_ = token;
      }
    } else {
      token += kChunk;
      chunk.flags &= ~Chunk::kFirst;
    }
    chunk.length = min(end_ - token, kChunk);
    chunk.position += chunk.length;
    if (token + chunk.length == end_) chunk.flags |= Chunk::kLast;
    chunk.load_box = box_at(token, tokens_to_load(), chunk.head, chunk.first_panel);
    chunk.store_box = box_at(token, chunk.length, chunk.head, chunk.first_panel);
  }

 private:
  uint32_t round_ = 0;
  int rank_ = -1;  // by length, of the sequence with this lane's number, if they are sorted
  int end_ = 0;

  __device__ __forceinline__ static uint32_t items(const PrefillArguments& call) {
    return call.sequences * call.value_heads * Config::kBlocksPerHead;
  }

  // False if the item has nothing to do. An empty sequence whose state must be moved or cleared is one empty chunk.
  __device__ __forceinline__ bool open(const PrefillArguments& call, uint32_t item) {
    const uint32_t head_item = item / Config::kBlocksPerHead, value_heads = call.value_heads;
    const int place = head_item / value_heads;
    const int n = rank_ < 0 ? place : __ffs(__ballot_sync(kAllLanes, rank_ == place)) - 1;
    const int2 begin = fetch_offset(call, n), end = fetch_offset(call, n + 1);
    const int2 initial = fetch_row(call.initial, n), final = fetch_row(call.final, n);
    const auto* has_initial_state = static_cast<const uint8_t*>(call.has_initial_state.data);
    const bool continues = !has_initial_state || __ldca(has_initial_state + offset_of(call.has_initial_state, n));

    const int row = decode_row(initial, call.initial);
    const bool padding = row == kNoRow;
    token = decode_offset(begin, call);
    end_ = max(decode_offset(end, call), token);
    chunk.position = 0;
    chunk.sequence = n;
    chunk.head = head_item % value_heads;
    chunk.initial_row = continues && call.initial.pool.data ? row : kNoRow;
    chunk.final_row = padding ? kNoRow : decode_row(final, call.final);
    chunk.first_panel = item % Config::kBlocksPerHead;
    chunk.flags = Chunk::kFirst | (padding ? Chunk::kPadding : 0);
    return end_ > token || chunk.final_row != kNoRow;
  }
};

}  // namespace pla::prefill
