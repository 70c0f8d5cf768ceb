// Records the keys that several heads share, once a folded verify has finished with the old ones.
// A block takes one key head of one request, and a warp one token at a time.
#pragma once

#include "speculative/params.cuh"
#include "speculative/request.cuh"

namespace pla::speculative {

__device__ __forceinline__ void record_shared_keys(const Params& params) {
  const SpeculativeArguments& call = params.call;
  const Drafts& drafts = call.drafts;
  const View<5>& keys = call.records.keys;
  const Place place(params, 0);
  const RawRow raw_slot(call.slots, place.request), raw_row(call.records.rows, place.request);
  const RawSpan raw_span(call, place.request);

  const int slot = raw_slot.decode(), row = raw_row.decode();
  const Span span = raw_span.decode();
  if (slot == kNoRow || row == kNoRow) return;
#pragma unroll 1
  for (int token = warp_index(); token < span.length; token += kGroup) {
    RawQuad raw;
    raw.fetch(address(drafts.k, span.begin + token, place.head, first_channel()), drafts.k.dtype);
    Quad key = raw.decode(drafts.k.dtype);
    if (drafts.normalize_qk && !call.records.betas.data) key = normalized(key);
    store_vector(address(keys, 0, row, place.head, token), keys.stride[4], keys.dtype, key);
  }
}

}  // namespace pla::speculative
