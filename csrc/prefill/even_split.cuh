// The quick plan for one long sequence whose heads forget soon, at about the same pace: each team gets as many slots,
// and is cut at the same tokens. That may leave some slots idle, but takes under half the time that a full plan does.
#pragma once

#include "prefill/survey.cuh"

namespace pla::prefill {

// Called by whole warps, with each head's rate. There are no segments if a full plan is likely to finish sooner.
__device__ __forceinline__ Cut cut_evenly(const Params& params, const int* rates) {
  int sum = 0, slowest = INT32_MAX;
#pragma unroll 1
  for (int head = lane_index(); head < params.call.value_heads; head += 32) {
    sum += chunks_to_forget(rates[head]);
    slowest = min(slowest, rates[head]);
  }
  const int usual = (__reduce_add_sync(kAllLanes, sum) + params.call.value_heads / 2) / params.value_heads;
  slowest = __reduce_min_sync(kAllLanes, slowest);

  // The first chunks have no warm-up, and so get more.
  const int chunks = chunks_of(params.call.tokens), others = params.parts.value() - 1;
  const int lead = kSilentCost * usual / kChunkCost;
  const int segment_chunks = max(chunks - lead + others - 1, 0) / params.parts;
  const int first_chunks = max(segment_chunks + lead, chunks - others * segment_chunks);
  if (first_chunks >= chunks || maps_cost_less(slowest, params.lone.span)) return {};

  const int segment_cost = kCountCost + silent_cost(chunks_to_forget(slowest)) + kChunkCost * segment_chunks;
  const int time = max(job_cost(first_chunks), segment_cost);
  const int with_full_plan = params.lone.span + kChunkCost * lead * others / params.parts + kJobCost;
  if (time > min(with_full_plan, params.lone.in_half_heads) + kPlanningCost + kChunkCost / 2) return {};
  return {first_chunks, segment_chunks, divide_up(chunks - first_chunks, segment_chunks)};
}

// By a thread for each slot. A team's segments take its first slots, and its first chunks the last.
__device__ __forceinline__ void write_even_plan(const Params& params, const Cut& cut, uint32_t slot) {
  const int teams = params.teams.value(), team = slot / params.parts, rank = slot % params.parts;
  const Share idle = {.begin = {.unit = 1}, .splits = teams, .has_warm_ups = true};
  Share share = idle;
  if (team < teams && (rank < cut.segments || rank == params.parts.value() - 1)) {
    const int part = rank < cut.segments ? ~rank : kFirstChunks;
    share.begin = {team - teams, part, 0};
    share.end = {team - teams, part, kWholeJob};
    share.last = {.team_index = team,
                  .first_chunks = cut.first_chunks,
                  .segment_chunks = cut.segment_chunks,
                  .segments = cut.segments,
                  .first_slot = team * params.parts.value()};
    if (rank == 0) params.workspace().splits[team] = share.last;
  }
  params.workspace().shares[0][slot] = share;
  params.workspace().shares[1][slot] = idle;
}

}  // namespace pla::prefill
