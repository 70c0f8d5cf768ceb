// A job: some chunks of one value head, or of half of one, with the state that they start from and where it goes.
#pragma once

#include "prefill/params.cuh"

namespace pla::prefill {

struct Endpoint {
  enum Kind {
    kNone,      // zero, or nowhere
    kIdentity,  // a source only, of a job that takes its values as zero
    kPool,      // a row of the call's initial or final pool
    kSaved,     // a row of the workspace's states
    kHandOver,  // the same, with the flag of the block that saves it
    kSketch,    // a target only: the block whose segment comes next
  } kind;
  int index;
};

constexpr int kScrapRow = kNoRow;  // as a pool's row in an Endpoint, it stands for the workspace's scrap

struct alignas(16) Job {
  int chunks;             // negative after the block's last job
  int silent_chunks;      // the first ones, which have no output
  int first_chunk;        // in its sequence
  int checkpoint_chunks;  // of the sequence, at whose ends a checkpoint may lie
  Endpoint source, target;
  int sequence, head;
  int first_panel;  // of the block's value channels
  int warms_up;     // its state is checked after the silent chunks
  int split_head;   // its index in `rejected`
};

constexpr int kOrdersThread = 32;

// What a block has to do. That thread writes it before the roles start, but for the warm-up (orders.cuh).
struct Orders {
  Share share;
  int warm_up_chunks;
  int redone_split;  // after the share, if it is not negative
};

__device__ __forceinline__ Endpoint saved(const Params& params, Saved kind, int slot, int member) {
  return {Endpoint::kSaved, kind * kMostBlocks + slot * params.call.team + member};
}

// Narrows the job of a whole sequence to a part of split `index`.
__device__ __forceinline__ void narrow_to_part(Job& job, const Params& params, const Split& split, int index, int part,
                                               int member) {
  if (!split.segments) return;
  if (job.source.kind == Endpoint::kPool && params.overwrites_initial)
    job.source = saved(params, kInitial, index, member);
  if (part == kWholeSplit) return;

  const int segment = part < 0 ? ~part : part == kFirstChunks ? -1 : (part - 1) / 2, slot = split.first_slot + segment;
  const bool is_last = segment == split.segments - 1;
  const Endpoint none = {Endpoint::kNone},
                 after_first = saved(params, kMapMatrix, split.first_slot + split.segments - 1, member);
  const int end = min(split.first_chunks + (segment + 1) * split.segment_chunks, job.chunks);
  if (segment >= 0) job.first_chunk = split.first_chunks + segment * split.segment_chunks;

  if (!split.by_maps) {
    job.split_head = index * params.call.team + member;
    if (!is_last) job.target = {Endpoint::kSketch, (slot + 1) * params.call.team + member};
    job.warms_up = segment >= 0;
  } else if (part == kFirstChunks) {
    job.target = after_first;
  } else if (part < 0) {
    job.source = segment ? saved(params, kMapOffset, slot - 1, member) : after_first;
    if (!is_last) job.target = none;
  } else {
    job.silent_chunks = end - job.first_chunk;
    job.source = {part % 2 ? Endpoint::kNone : Endpoint::kIdentity};
    job.target = saved(params, part % 2 ? kMapOffset : kMapMatrix, slot, member);
  }
  job.chunks = end - job.first_chunk;
}

__device__ __forceinline__ void add_warm_up(Job& job, int chunks) {
  job.silent_chunks = chunks;
  job.chunks += chunks;
  job.first_chunk -= chunks;
  if (job.first_chunk) job.source = {Endpoint::kNone};
}

static_assert(kHandedOver == 0, "a block's index is that of its saved state and of its flags");

// Narrows a job to the chunks [begin, end) of it. The blocks of the neighbouring slots run the others.
__device__ __forceinline__ void narrow_to_chunks(Job& job, const Params& params, int begin, int end) {
  if (end != kWholeJob) {
    job.chunks = end;
    job.target = {Endpoint::kHandOver, static_cast<int>(blockIdx.x)};
  }
  if (begin) {
    job.chunks -= begin;
    job.first_chunk += begin;
    job.source = {Endpoint::kHandOver, static_cast<int>(blockIdx.x) - params.call.team};
  }
}

}  // namespace pla::prefill
