// Verify: a block takes one head of one request.
#pragma once

#include "speculative/drafts.cuh"
#include "speculative/replay.cuh"

namespace pla::speculative {

__device__ __forceinline__ void clear_outputs(const View<3>& out, const Place& place, uint32_t begin, uint32_t end,
                                              uint32_t step) {
#pragma unroll 1
  for (uint32_t token = begin; token < end; token += step) {
    ptx::store_half_word_if(true, address(out, token, place.head, threadIdx.x), 0);
  }
}

__device__ __forceinline__ void clear_unverified(const SpeculativeArguments& call, const Place& place,
                                                 const Span& span) {
  const Drafts& drafts = call.drafts;
  clear_outputs(drafts.out, place, span.begin + span.length, span.end, 1);
  // The requests share out the tokens that belong to none.
  clear_outputs(drafts.out, place, place.request, span.first_of_all, call.requests);
  clear_outputs(drafts.out, place, span.end_of_all + place.request, drafts.tokens, call.requests);
}

// Writes the state after each token. A token that does not follow its parent starts again from the resident head.
__device__ __forceinline__ void save_states(const Params& params, const Place& place, const Tree& tree, int length,
                                            int lane_save_row, char* starting_head) {
  const Drafts& drafts = params.call.drafts;
  const Shared shared(params);
#pragma unroll 1
  for (int index = 0; index < Tile::kCount; ++index) {
    Tile tile(index);
    uint32_t applied = 0;
    tile.load();
#pragma unroll 1
    for (int token = 0; token < length; ++token) {
      const uint32_t line = tree.ancestors(token) | 1u << token;
      if (applied & ~line) {
        tile.load();
        applied = 0;
      }
#pragma unroll 1
      while (applied != line) {
        const int next = __ffs(line & ~applied) - 1;
        applied |= 1u << next;
        tile.decay(shared.decay(next));
        tile.add_outer(shared.update(next), shared.key(next));
      }
      const int row = __shfl_sync(kAllLanes, lane_save_row, token);
      if (row != kNoRow) {
        tile.store(address(drafts.saves, row, token, place.head), line_pitch(drafts.saves));
      }
    }
    if (drafts.update_state) tile.store(starting_head, line_pitch(params.call.state));
  }
}

__device__ __forceinline__ void verify_head(const Params& params, ptx::Barrier& state_arrived,
                                            Quad (&warp_squares)[kGroup]) {
  const SpeculativeArguments& call = params.call;
  const Drafts& drafts = call.drafts;
  const Place place(params, 0);
  const int request = place.request;

  int column = 0;
  if (drafts.start_counts.data) {
    column = min(max(RawIndex(drafts.start_counts, 1, request).decode(), 1), drafts.start_columns) - 1;
  }
  const RawRow raw_slot(call.slots, request, column);
  const RawSpan raw_span(call, request);
  const RawRow raw_record_row(call.records.rows, request);
  const RawPath raw_path(call.accepted, request);

  // The head is requested before it is known to be needed.
  const int slot = raw_slot.decode();
  char* head = address(call.state, 0, slot, place.head);
  if (slot != kNoRow) request_head(head, line_pitch(call.state), state_arrived);
  ptx::release_dependents();

  const int record_row = raw_record_row.decode();
  const Path path = raw_path.decode();
  Span span = raw_span.decode();
  if (slot == kNoRow) span.length = 0;
  const bool folds = record_row != kNoRow && path.count;
  const RawParents raw_parents(drafts, request);
  const RawRow raw_save_row(drafts.save_rows, request, lane_index(), lane_index() < drafts.window);
  clear_unverified(call, place, span);
  if (slot == kNoRow) return;

  const Shared shared(params);
  const Tree tree(raw_parents.decode(), span.length, !drafts.parents.data);
  const Replay replay(params, place, record_row, path);
  const int lane_save_row = raw_save_row.decode_for_lane();
  if (folds) replay.find_updates(state_arrived);
#pragma unroll 1
  for (int first = 0; first == 0 || first < span.length; first += kGroup) {
    const DraftGroup group(params, place, span, first, record_row);
    const bool folds_now = folds && first == 0;
    if (folds_now) {
      replay.gather(path.count);
      __syncthreads();  // the old records have been read
    }
    const int token = first + warp_index();
    const bool exists = token < span.length;
    publish_probes<true>(shared, exists ? group.prepare() : Token{}, token, exists, tree.ancestors(token));
    state_arrived.wait(0);
    if (folds_now) replay.apply<true>(path.count, head, line_pitch(call.state));
    if (!span.length) return;  // only now, since the copy must land while the shared memory is this block's
    __syncthreads();
    float2 products[kGroup];
    project<true>(shared.probes(), products);
    group.finish(shared, tree, products, warp_squares);
  }

  if (drafts.saves.data || drafts.update_state) {
    __syncthreads();
    save_states(params, place, tree, span.length, lane_save_row, head);
  }
}

}  // namespace pla::speculative
