// The step of a small batch, whose time is one chain of latencies: the slot, the state, the sums, the stores.
//
// A block takes a thin band of the rows of an fp32 head, so that a few heads reach every multiprocessor. Its first
// warpgroup prepares the inputs and does not wait for the slot. The second does nothing else before it asks for the
// state, which can therefore come straight to registers. The keys of a thread and the order of the sums are a tile's.
#pragma once

#include "decode/inputs.cuh"
#include "decode/prefetch.cuh"

namespace pla::decode {

template <bool kKeysLast>
struct BandConfig : Config<float, kKeysLast, false, true, 1, 1, false> {
  static constexpr int kBandRows = kKeysLast ? 8 : 16;  // 8 rows would be a single sector of each v-last line
  static constexpr int kRows = kBandRows * kThreadRows / kTileRows;  // of a thread
  static constexpr int kBlocksPerHead = kHeadDim / kBandRows;
  static constexpr int kThreads = 2 * kGroupThreads;
  static constexpr int kResidentBlocks = 4;  // on a multiprocessor
};

enum BandBarrier { kInputsPublished = 1, kSumsPublished };

// A thread's elements of a band.
template <typename Config>
struct Band {
  static constexpr int kRows = Config::kRows, kLineBytes = kHeadDim * sizeof(float);
  static constexpr int kLength = Config::kKeysLast ? 4 : kRows, kRuns = kRows * kThreadKeys / kLength;
  using Run = std::conditional_t<kLength == 4, uint4, uint2>;
  float runs[kRuns][kLength];

  __device__ __forceinline__ static int run_offset(int run) {
    if (!Config::kKeysLast) return run * kLineBytes;
    return run / 2 * kLineBytes + run % 2 * Share<Config>::kQuadGap * sizeof(float);
  }

  __device__ __forceinline__ float& at(int row, int key) {
    return Config::kKeysLast ? runs[2 * row + key / 4][key % 4] : runs[key][row];
  }

  // For each of the thread's rows, the sum over those of the row's threads that are in this warp.
  __device__ __forceinline__ void warp_products(const KeyVector& vector, float (&sums)[kRows]) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      sums[i] = 0;
#pragma unroll
      for (int j = 0; j < kThreadKeys; ++j) sums[i] = fmaf(at(i, j), vector[j], sums[i]);
    }
    const auto add_across = [&](int distance) {
#pragma unroll
      for (float& sum : sums) sum += __shfl_xor_sync(kAllLanes, sum, distance);
    };
    add_across(2 * Share<Config>::kLaneGap);
    add_across(Share<Config>::kLaneGap);
    if constexpr (Config::kKeysLast) {
      add_across(4);
      add_across(8);
    }
  }
};

// Completes the sums of a v-last pool, whose rows each span the warpgroup.
template <int kRows>
__device__ __forceinline__ void add_across_warps(float (&first)[kRows], float (&second)[kRows]) {
  constexpr int kRowLanes = kTileRows / kThreadRows;
  struct alignas(kRows * sizeof(float)) Sums {
    float at[kRows];
  };
  __shared__ Sums partial[2][kGroupWarps][kRowLanes];
  const uint32_t warp = threadIdx.x % kGroupThreads / 32, lane = threadIdx.x % kRowLanes;
  if (lane_index() < kRowLanes) {
    partial[0][warp][lane] = bit_cast<Sums>(first);
    partial[1][warp][lane] = bit_cast<Sums>(second);
  }
  ptx::sync_threads(kSumsPublished, kGroupThreads);
  const auto add = [&](const auto& of_warp, float (&sums)[kRows]) {
    const Sums a = of_warp[0][lane], b = of_warp[1][lane], c = of_warp[2][lane], d = of_warp[3][lane];
#pragma unroll
    for (int i = 0; i < kRows; ++i) sums[i] = (a.at[i] + b.at[i]) + (c.at[i] + d.at[i]);
  };
  add(partial[0], first);
  add(partial[1], second);
}

template <typename Config>
__device__ __forceinline__ void prepare_band_inputs(const Params<true>& params, Shared<Config>& shared, Place place) {
  place.warp = warp_index();
  if (__builtin_expect(place.request < params.prefetching_requests, false)) prefetch<Config>(params, place);
  ptx::wait_for_earlier_kernels();
  const auto prepare = [&](auto&& role) {
    role.fetch(params, place);
    role.publish(params, place, shared);
  };
  Window<true> window;
  if (place.warp < kGates) prepare(Projection<Config>(window));
  else if (params.decay_per_channel) prepare(Gates<Config, kLaneChannels>());
  else prepare(Gates<Config, 1>());
  ptx::sync_threads(kInputsPublished, Config::kThreads);
}

template <typename Config>
__device__ __forceinline__ void step_band(const Params<true>& params, Shared<Config>& shared, const Place& place) {
  constexpr int kRows = Config::kRows;
  using Band = decode::Band<Config>;
  using Run = typename Band::Run;
  ptx::wait_for_earlier_kernels();
  const Slot slot(params.initial, place.request);
  const Share<Config> share;
  const uint32_t first_row = place.part_of_head * Config::kBandRows + share.row / kThreadRows * kRows;
  const auto& pool = params.initial.pool;
  char* corner = ptx::advance(pool.data, place.head, pool.stride[1]) +
                 static_cast<uint32_t>(Runs<Config>::offset(first_row, share.key, Band::kLineBytes));
  corner = ptx::advance(corner, slot.row, pool.stride[0]);
  const bool is_live = !slot.is_padding(params.initial);
  Band band;
#pragma unroll
  for (int run = 0; run < Band::kRuns; ++run)
    ptx::load_if(is_live, band.runs[run], corner + Band::run_offset(run), params.policy);

  char* out = ptx::opaque(params.out.at(place.request, place.head, first_row + share.own));
  const bool writes = share.writes && share.own < kRows;
  ptx::sync_threads(kInputsPublished, Config::kThreads);
  ptx::release_dependents();
  const KeyVector key = share.keys_of(shared.vector[kKey]), query = share.keys_of(shared.vector[kQuery]);
  const KeyVector decay = share.keys_of(shared.decay);
  float updates[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) updates[i] = shared.vector[kValue].at[first_row + i];
  const float beta = shared.beta, key_dot_query = warp_dot(shared.vector[kKey].quad(), shared.vector[kQuery].quad());
  // The branch keeps all of the above in front of the wait for the state.
  if (!is_live) return ptx::store_half_word_if(writes, out, 0);

#pragma unroll
  for (int n = 0; n < kRows * kThreadKeys; ++n) {
    float& x = band.at(n / kThreadKeys, n % kThreadKeys);
    x = __fmul_rn(x, decay[n % kThreadKeys]);
  }
  float with_key[kRows], with_query[kRows];
  band.warp_products(key, with_key);
  band.warp_products(query, with_query);
  if constexpr (!Config::kKeysLast) add_across_warps(with_key, with_query);

  float output = 0;
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (params.has_beta) updates[i] = __fmul_rn(beta, updates[i] - with_key[i]);
    const float of_row = __fmul_rn(params.scale, fmaf(updates[i], key_dot_query, with_query[i]));
    output = ptx::select(share.own == i, of_row, output);
#pragma unroll
    for (int j = 0; j < kThreadKeys; ++j) band.at(i, j) = fmaf(updates[i], key[j], band.at(i, j));
  }
  ptx::store_half_word_if(writes, out, __bfloat16_as_ushort(output));
#pragma unroll
  for (int run = 0; run < Band::kRuns; ++run)
    ptx::store(reinterpret_cast<Run*>(corner + Band::run_offset(run)), bit_cast<Run>(band.runs[run]), params.policy);
}

template <typename Config>
__global__ __launch_bounds__(Config::kThreads,
                             Config::kResidentBlocks) void band_kernel(const __grid_constant__ Params<true> params) {
  __shared__ Shared<Config> shared;
  const Place place = place_of_block<Config>(params);
  // The vote tells the compiler that a warp does not diverge here.
  if (__any_sync(kAllLanes, threadIdx.x < kGroupThreads)) prepare_band_inputs(params, shared, place);
  else step_band(params, shared, place);
}

}  // namespace pla::decode
