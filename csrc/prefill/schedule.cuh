// The chunks of one block, in order, as its load role walks them.
#pragma once

#include "prefill/pipeline.cuh"

namespace pla::prefill {

template <typename Config>
class Schedule {
 public:
  Chunk chunk = {};
  int token = 0;  // the chunk's first, counted in the packed batch
  int key_head = 0;

  __device__ __forceinline__ explicit Schedule(Shared<Config>& shared)
      : shared_(shared), unit_(shared.orders.share.end.unit), part_(shared.orders.share.end.part) {}

  __device__ __forceinline__ const Job& job() const { return shared_.job(jobs_ - 1); }

  // Of the job, from this chunk on.
  __device__ __forceinline__ int tokens_to_load() const { return chunk.flags & Chunk::kPadding ? 0 : end_ - token; }

  // Moves to the next chunk. After the last one, `chunk` is empty and has the flag kEnd.
  __device__ __forceinline__ void advance(const Params& params) {
    token += kChunk;
    chunk.flags &= ~Chunk::kFirst;
    if (token >= end_) [[unlikely]] {
      if (!(chunk.flags & Chunk::kEnd)) next_job(params);
      end_ = max(end_, token);
    }
    chunk.length = min(end_ - token, kChunk);
    if (token >= silent_end_) chunk.flags &= ~Chunk::kSilent;
    // A padded sequence loads no token, so it computes zeros whatever its inputs hold.
    chunk.box = box_at(token, chunk.flags & Chunk::kPadding ? 0 : chunk.length, chunk.box.head, chunk.box.first_panel);
    chunk.end = token + chunk.length;
  }

 private:
  Shared<Config>& shared_;
  uint32_t jobs_ = 0;
  int unit_, part_;  // of the next job
  int end_ = 0, silent_end_ = 0;

  __device__ __forceinline__ void next_job(const Params& params) {
    Orders& orders = shared_.orders;
    Job job = {};
    for (bool found = false; !found;) {
      if (unit_ < orders.share.begin.unit && Config::kPlanned && orders.redone_split >= 0) {
        const Split split = read_plan(params.workspace().splits[orders.redone_split]);
        unit_ = orders.redone_split - orders.share.splits;
        part_ = kWholeSplit;
        __syncwarp();
        orders.share.begin = {unit_, part_, 0};
        orders.share.end = {unit_, part_, kWholeJob};
        orders.share.step = 0;
        orders.share.last = split;
        orders.redone_split = -1;
        __syncwarp();
      }
      if (unit_ < orders.share.begin.unit) {
        job.chunks = -1;
        chunk.flags = Chunk::kEnd;
        end_ = token;
        break;
      }
      found = open(job, params, orders);
    }
    if (ptx::elect_one()) shared_.job(jobs_) = job;
    __syncwarp();
    ++jobs_;
    key_head = chunk.box.head / params.group;
  }

  // Steps back over one job. False if it has nothing to do here.
  __device__ __forceinline__ bool open(Job& job, const Params& params, const Orders& orders) {
    const PrefillArguments& call = params.call;
    const Share& share = orders.share;
    const int unit = unit_, member = Config::kPlanned ? blockIdx.x % params.team : 0;
    const bool is_split = Config::kPlanned && unit < 0;
    const uint32_t head_unit = static_cast<uint32_t>(unit) / Config::kBlocksPerHead;
    const Divisor& teams = Config::kPlanned ? params.teams : params.value_heads;
    Split split = {head_unit / teams, head_unit % teams};
    if (is_split)
      split = unit == share.end.unit ? share.last : read_plan(params.workspace().splits[unit + share.splits]);
    const int n = split.sequence, part = part_;
    const int begin = unit == share.begin.unit ? share.begin.chunk : 0;
    const int end = unit == share.end.unit ? share.end.chunk : kWholeJob;
    if (share.step) unit_ -= share.step;
    else if (part == share.begin.part) --unit_;
    else --part_;
    // A split that goes by maps has nothing on the line.
    if (begin == kWholeJob || end == 0 || (split.by_maps && share.step)) return false;

    const int2 first = fetch_offset(call, n), last = fetch_offset(call, n + 1);
    const int2 initial = fetch_row(call.initial, n), final = fetch_row(call.final, n);
    const auto* has_initial_state = static_cast<const uint8_t*>(call.has_initial_state.data);
    const bool continues = !has_initial_state || __ldca(has_initial_state + offset_of(call.has_initial_state, n));

    const int row = decode_row(initial, call.initial), final_row = decode_row(final, call.final);
    const bool padding = row == kNoRow;
    const int start = decode_offset(first, call), length = max(decode_offset(last, call) - start, 0);
    job = {.chunks = chunks_of(length),
           .checkpoint_chunks = padding ? 0 : length / kChunk,
           .source = {continues && call.initial.pool.data && !padding ? Endpoint::kPool : Endpoint::kNone, row},
           .target = {padding || final_row == kNoRow ? Endpoint::kNone : Endpoint::kPool, final_row},
           .sequence = n,
           .head = Config::kPlanned ? split.team_index * call.team + member : split.team_index,
           .first_panel = unit & Config::kBlocksPerHead - 1};
    if constexpr (Config::kPlanned) {
      if (!is_split && job.chunks > share.long_above) {
        unit_ = n * params.teams.value() - 1;
        return false;
      }
      narrow_to_part(job, params, split, unit + share.splits, part, member);
      narrow_to_chunks(job, params, begin, end);
      if (job.warms_up) {
        shared_.counted.wait(0);
        add_warm_up(job, orders.warm_up_chunks);
      }
    }

    token = start + job.first_chunk * kChunk;
    end_ = min(token + job.chunks * kChunk, start + length);
    silent_end_ = token + job.silent_chunks * kChunk;
    chunk.box = {.first_panel = job.first_panel, .head = job.head};
    chunk.initial_row = job.source.kind == Endpoint::kPool ? job.source.index : kNoRow;
    chunk.flags = Chunk::kFirst | Chunk::kSilent | (padding ? Chunk::kPadding : 0) |
                  (job.source.kind == Endpoint::kIdentity ? Chunk::kNoValues : 0);
    // An empty sequence whose state must be moved or cleared is one empty chunk.
    return job.chunks || job.target.kind != Endpoint::kNone;
  }
};

}  // namespace pla::prefill
