// How fast the long units forget, from samples of their gates. Only the speed of a plan depends on it.
#pragma once

#include "prefill/costs.cuh"
#include "prefill/head_gates.cuh"

namespace pla::prefill {

constexpr int kPlanWarps = PLA_RULE == kKda ? 16 : 8;
constexpr int kPlanThreads = 32 * kPlanWarps;

struct LongSequence {
  int index, begin, tokens;
  int row;  // of the initial pool, or kNoRow for padding
};

// A rate is the bits that a head decays by in a chunk, times this. It is an integer, so that sums have no order.
constexpr float kRateUnit = 1 << 6;

// Too long a warm-up unbalances more than too short a one.
__device__ __forceinline__ int chunks_to_forget(int rate) {
  constexpr float kMargin = PLA_RULE == kKda ? 0.8f : 0.3f;
  return ceilf(__fdividef(kForgottenBits * kRateUnit, max(rate, 1)) + kMargin);
}

// A warm-up is extra work of its own length, and maps are extra work of a little more than the span.
__device__ __forceinline__ bool maps_cost_less(int rate, int span) {
  return rate == 0 || kSilentCost * chunks_to_forget(rate) > span + span / 4 + 2 * kMapsCost;
}

// Adds to the rate of each head of each long sequence.
template <Rule kRule>
__device__ __forceinline__ void survey(const Params& params, const LongSequence* sequences, uint32_t heads,
                                       int* rates) {
  constexpr int kSamples = kRule == kKda ? 8 : 16, kChannels = HeadGates<kRule>::kChannels;
  const auto sample = [&](float (&bits)[kChannels], uint32_t index, uint32_t sampler, uint32_t samplers) {
    const LongSequence sequence = sequences[index / params.value_heads];
    const uint32_t spacing = sequence.tokens / (samplers * kSamples);
    const int first = sequence.begin + sampler * kSamples * spacing + spacing / 2;
    HeadGates<kRule>(params, index % params.value_heads).template measure<kSamples, true>(bits, first, spacing);
    const float scale = __fdividef(kChunk * kRateUnit / kSamples, samplers);
    // What a padded sequence's inputs hold must not matter.
#pragma unroll
    for (float& sum : bits) sum = (sequence.row == kNoRow ? kSamples * kForgottenBits : fmaxf(sum, 0.0f)) * scale;
  };

  if constexpr (kRule == kKda) {
#pragma unroll 1
    for (int index = warp_index(); index < heads; index += kPlanWarps) {
      float bits[kChannels];
      sample(bits, index, 0, 1);
      const int mean = __reduce_add_sync(kAllLanes, __float2int_rn(bits[0] + bits[1] + bits[2] + bits[3])) / kHeadDim;
      // With so few samples, the slowest of many equal channels seems less than half as fast as it is. One that is far
      // slower than the mean really is slow.
      const float slowest = least_bits(bits);
      rates[index] = min(static_cast<int>(5 * slowest < mean ? slowest : 2.25f * slowest), mean);
    }
  } else {
    const uint32_t samplers = min(kPlanThreads / heads, 16), sampler = threadIdx.x / heads, index = threadIdx.x % heads;
    if (sampler >= samplers) return;
    float bits[1];
    sample(bits, index, sampler, samplers);
    atomicAdd(&rates[index], __float2int_rn(bits[0]));
  }
}

}  // namespace pla::prefill
