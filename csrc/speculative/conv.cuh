// The convolution in front of verify, and its windows. A thread has one channel of one request.
#pragma once

#include "speculative/params.cuh"
#include "speculative/request.cuh"

namespace pla::speculative {

constexpr int kHistoryTaps = 3;

// A channel's last inputs, oldest first.
struct RawHistory {
  RawScalar taps[kHistoryTaps];

  __device__ __forceinline__ RawHistory(const char* from, int64_t stride, DType dtype) {
#pragma unroll
    for (int tap = 0; tap < kHistoryTaps; ++tap) taps[tap].fetch(from + tap * stride, dtype);
  }
};

// Makes the window after `step` the state of `slot`.
__device__ __forceinline__ void restore_window(const ConvPart& part, int layer, int row, int step, int slot,
                                               uint32_t channel) {
  const auto& [weight, bias, state, windows] = part;
  const RawHistory window(address(windows, layer, row, step, channel), windows.stride[4], windows.dtype);
#pragma unroll
  for (int tap = 0; tap < kHistoryTaps; ++tap) {
    store_scalar(address(state, layer, slot, channel, tap), state.dtype, window.taps[tap].decode(windows.dtype));
  }
}

// A block takes the channels of one head of q, k or v. Shared memory has a vector for each tap of the history and then
// for each token, and a thread touches only its own column.
__device__ __forceinline__ void convolve_head(const Params& params) {
  const SpeculativeArguments& call = params.call;
  const Drafts& drafts = call.drafts;
  const Place place(params, 0);
  const RawRow raw_slot(call.slots, place.request), raw_row(call.conv.window_rows, place.request);
  const RawSpan raw_span(call, place.request);
  const RawPath raw_path(call.accepted, place.request);
  const RawParents raw_parents(drafts, place.request);

  const int which = min(place.head / drafts.heads, 2u), head = place.head - which * drafts.heads;
  const uint32_t channel = head * kHeadDim + threadIdx.x;
  const ConvPart& part = call.conv.parts[which];
  const View<3>& x = which == 0 ? drafts.q : which == 1 ? drafts.k : drafts.v;
  RawStridedQuad raw_weights;
  RawScalar raw_bias = {};
  raw_weights.fetch(address(part.weight, channel), part.weight.stride[1], part.weight.dtype);
  if (part.bias.data) raw_bias.fetch(address(part.bias, channel), part.bias.dtype);

  const int slot = raw_slot.decode(), row = raw_row.decode(), lane_parent = raw_parents.decode();
  const Span span = raw_span.decode();
  const Path path = raw_path.decode();
  if (slot == kNoRow) return;
  const int last = path.entry(max(path.count - 1, 0));
  if (path.count && row != kNoRow && last < call.conv.steps) restore_window(part, 0, row, last, slot, channel);

  const RawHistory history(address(part.state, 0, slot, channel), part.state.stride[3], part.state.dtype);
  Vector* inputs = reinterpret_cast<Vector*>(dynamic_shared());
  const auto input = [&](int token) -> float& { return inputs[kHistoryTaps + token][threadIdx.x]; };
#pragma unroll 1
  for (int first = 0; first < span.length; first += kGroup) {
    RawScalar raw[kGroup];
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      raw[i].fetch(address(x, span.begin + min(first + i, span.length - 1), head, threadIdx.x), x.dtype);
    }
#pragma unroll
    for (int i = 0; i < kGroup; ++i) input(first + i) = raw[i].decode(x.dtype);
  }
#pragma unroll
  for (int tap = 0; tap < kHistoryTaps; ++tap) input(tap - kHistoryTaps) = history.taps[tap].decode(part.state.dtype);

  const Quad weights = raw_weights.decode(part.weight.dtype);
  const float bias = raw_bias.decode(part.bias.dtype);
#pragma unroll 1
  for (int token = 0; token < span.length; ++token) {
    Quad taps;
#pragma unroll
    for (int tap = kHistoryTaps, source = token; tap >= 0; --tap) {
      taps.at[tap] = input(source);
      source = source > 0 ? __shfl_sync(kAllLanes, lane_parent, source) : source - 1;
    }
    float sum = bias;
#pragma unroll
    for (int tap = 0; tap <= kHistoryTaps; ++tap) sum = fmaf(weights.at[tap], taps.at[tap], sum);
    store_scalar(address(call.conv.convolved, span.begin + token, place.head * kHeadDim + threadIdx.x), kFloat32,
                 sum * sigmoid(sum));
    if (row == kNoRow) continue;
#pragma unroll
    for (int tap = 0; tap < kHistoryTaps; ++tap) {
      store_scalar(address(part.windows, 0, row, token, channel, tap), part.windows.dtype, taps.at[tap + 1]);
    }
  }
}

}  // namespace pla::speculative
