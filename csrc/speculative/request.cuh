// A request's indices, made safe. Constructors only start the loads. What varies by token or entry is kept one to a
// lane, in every warp.
#pragma once

#include "speculative/operands.cuh"

namespace pla::speculative {

class RawRow {
 public:
  __device__ __forceinline__ RawRow(const RowChoice& rows, int request, int column = 0, bool wanted = lane_index() == 0)
      : rows_(rows), index_(rows.indices, request, request, column, wanted) {}

  __device__ __forceinline__ int decode_for_lane() const {
    const int row = index_.decode_for_lane();
    return row >= rows_.first && row < rows_.stop ? row : kNoRow;
  }

  __device__ __forceinline__ int decode() const { return uniform(decode_for_lane()); }

 private:
  const RowChoice& rows_;
  RawIndex index_;
};

// The accepted entries, in order.
struct Path {
  int count, lane_entry;

  __device__ __forceinline__ int entry(int position) const { return __shfl_sync(kAllLanes, lane_entry, position); }

  // How many there are up to and with this one; 0 if it is not among them.
  __device__ __forceinline__ int count_through(int wanted) const {
    return 32 - __clz(__ballot_sync(kAllLanes, lane_index() < count && lane_entry == wanted));
  }
};

class RawPath {
 public:
  __device__ __forceinline__ RawPath(const Accepted& accepted, int request)
      : accepted_(accepted),
        count_(accepted.counts, 0, request),
        entry_(accepted.path, lane_index(), request, lane_index(), lane_index() < accepted.most) {}

  __device__ __forceinline__ Path decode() const {
    const int count = min(count_.decode(), accepted_.most), entry = entry_.decode_for_lane();
    const bool counts = lane_index() < count && entry >= 0 && entry < accepted_.limit;
    return {__clz(__brev(~__ballot_sync(kAllLanes, counts))), entry};
  }

 private:
  const Accepted& accepted_;
  RawIndex count_, entry_;
};

// A request has the tokens [begin, end), of which the first `length` are verified.
struct Span {
  int begin, end, length;
  int first_of_all, end_of_all;
};

// Four lanes read an offset each.
class RawSpan {
 public:
  __device__ __forceinline__ RawSpan(const SpeculativeArguments& call, int request)
      : RawSpan(call.drafts, lane_index() < 2 ? request + lane_index() : lane_index() % 2 * call.requests) {}

  __device__ __forceinline__ Span decode() const {
    const int lane_offset = min(max(index_.decode_for_lane(), 0), drafts_.tokens);
    const auto offset = [&](int lane) { return __shfl_sync(kAllLanes, lane_offset, lane); };
    const int begin = offset(0), end = max(offset(1), begin);
    return {begin, end, min(end - begin, drafts_.window), offset(2), offset(3)};
  }

 private:
  const Drafts& drafts_;
  RawIndex index_;

  __device__ __forceinline__ RawSpan(const Drafts& drafts, int request)
      : drafts_(drafts), index_(drafts.cu_seqlens, request * drafts.window, request, 0, lane_index() < 4) {}
};

class RawParents {
 public:
  __device__ __forceinline__ RawParents(const Drafts& drafts, int request)
      : index_(drafts.parents, -1, request, lane_index(), lane_index() < drafts.window) {}

  // Of the lane's token; -1 for token 0.
  __device__ __forceinline__ int decode() const {
    const int parent = index_.decode_for_lane();
    return parent >= 0 && parent < lane_index() ? parent : lane_index() - 1;
  }

 private:
  RawIndex index_;
};

// A set of tokens has a bit for each.
__device__ __forceinline__ uint32_t tokens_before(int token) { return (1u << token) - 1; }

class Tree {
 public:
  __device__ __forceinline__ Tree(int lane_parent, int length, bool is_chain)
      : lane_ancestors_(is_chain ? tokens_before(lane_index()) : 0) {
    if (is_chain) return;
#pragma unroll 1
    for (int token = 0; token + 1 < length; ++token) {
      const uint32_t line = ancestors(token) | 1u << token;
      if (lane_parent == token) lane_ancestors_ = line;
    }
  }

  __device__ __forceinline__ uint32_t ancestors(int token) const {
    return __shfl_sync(kAllLanes, lane_ancestors_, token);
  }

 private:
  uint32_t lane_ancestors_;
};

}  // namespace pla::speculative
