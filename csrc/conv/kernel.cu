// The causal convolution over packed sequences: one launch and no scratch memory.
//
// Maths. For each channel, in fp32:
//
//   y[t] = silu(bias + w[0] x[t - 3] + w[1] x[t - 2] + w[2] x[t - 1] + w[3] x[t])
//
// Before a sequence starts, x comes from its state, which then takes the last three inputs.
//
// Tiles. A block has 64 tokens of one sequence and 256 channels. A warp has 16 of the tokens and a lane 8 of the
// channels; it asks for its 19 rows of 16 bytes before it uses any. Weights and the state may have any dtype and
// strides, so they are read one channel to a thread, and reach the lanes as fp32 through shared memory.
//
// Waiting. The warps meet once, when those are staged. Blocks do not wait for one another: only a sequence's first
// chunk touches the state, and there the thread that reads a channel's entries also writes them.
//
// This file is built once for each PLA_ELEMENT.

#include "common/gates.cuh"
#include "conv/chunks.cuh"
#include "ptx/math.cuh"

namespace pla::conv {

constexpr int kWidth = 4, kHistory = kWidth - 1;
constexpr int kWarps = 4, kThreads = 32 * kWarps;
constexpr int kWarpTokens = kChunk / kWarps;
constexpr int kLaneChannels = 8, kBlockChannels = 32 * kLaneChannels;
constexpr int kStagedPerThread = kBlockChannels / kThreads;

struct alignas(16) Channels {
  float at[kLaneChannels];
};

struct Staged {
  Channels taps[kWidth][32], bias[32], history[kHistory][32];
};

__device__ __forceinline__ float& staged_entry(Channels (&lanes)[32], int channel) {
  return lanes[channel / kLaneChannels].at[channel % kLaneChannels];
}

template <typename Element>
__device__ __forceinline__ Channels widen(uint4 row) {
  const float2 a = unpack<Element>(row.x), b = unpack<Element>(row.y);
  const float2 c = unpack<Element>(row.z), d = unpack<Element>(row.w);
  return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
}

template <typename Element, bool kAligned>
__device__ __forceinline__ void store_row(Element* out, int64_t channel_stride, const Channels& y) {
  if constexpr (kAligned) {
    *reinterpret_cast<uint4*>(out) = {pack<Element>(y.at[0], y.at[1]), pack<Element>(y.at[2], y.at[3]),
                                      pack<Element>(y.at[4], y.at[5]), pack<Element>(y.at[6], y.at[7])};
  } else {
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) out[c * channel_stride] = Element(y.at[c]);
  }
}

__device__ __forceinline__ void stage_weights(const ConvArguments& call, int first_channel, Staged& staged) {
  RawScalar taps[kStagedPerThread][kWidth], bias[kStagedPerThread];
#pragma unroll
  for (int i = 0; i < kStagedPerThread; ++i) {
    const int channel = min(first_channel + i * kThreads + int(threadIdx.x), call.channels - 1);
#pragma unroll
    for (int tap = 0; tap < kWidth; ++tap) taps[i][tap] = fetch_scalar(call.weight, channel, tap);
    bias[i] = call.bias.data ? fetch_scalar(call.bias, channel) : RawScalar{};
  }
#pragma unroll
  for (int i = 0; i < kStagedPerThread; ++i) {
    const int local = i * kThreads + threadIdx.x;
#pragma unroll
    for (int tap = 0; tap < kWidth; ++tap) {
      staged_entry(staged.taps[tap], local) = taps[i][tap].decode(call.weight.dtype);
    }
    staged_entry(staged.bias, local) = bias[i].decode(call.bias.dtype);
  }
}

// Stages a sequence's old state, and writes its new one.
template <typename Element>
__device__ __forceinline__ void exchange_state(const ConvArguments& call, const Chunk& chunk, int first_channel,
                                               Staged& staged) {
  const View<4>& pool = call.state.pool;
#pragma unroll 1
  for (int local = threadIdx.x; local < kBlockChannels && first_channel + local < call.channels; local += kThreads) {
    const int64_t oldest = chunk.row * pool.stride[0] + (first_channel + local) * pool.stride[1];
    const Element* x = static_cast<const Element*>(call.x.data) + offset_of(call.x, chunk.begin, first_channel + local);
    RawScalar old[kHistory];
    Element last[kHistory];
#pragma unroll
    for (int j = 0; j < kHistory; ++j) {
      const int position = chunk.length - kHistory + j;
      old[j] = chunk.continues ? fetch_scalar(pool, chunk.row, first_channel + local, j, 0) : RawScalar{};
      last[j] = position >= 0 ? x[position * call.x.stride[0]] : Element(0.0f);
    }
#pragma unroll
    for (int j = 0; j < kHistory; ++j) staged_entry(staged.history[j], local) = old[j].decode(pool.dtype);
    if (chunk.length == 0 && chunk.continues) continue;
#pragma unroll
    for (int j = 0; j < kHistory; ++j) {
      const int kept = j + chunk.length;  // a sequence of under three tokens keeps part of the old state
      const float value = kept < kHistory ? staged_entry(staged.history[kept], local) : float(last[j]);
      store_float(pool, oldest + j * pool.stride[2], value);
    }
  }
}

// __expf would spend three more instructions on denormal results, which vanish in the sum.
__device__ __forceinline__ float silu(float x) { return __fdividef(x, 1.0f + ptx::exp2(-kLog2E * x)); }

template <typename Element, bool kAlignedOut>
__global__ __launch_bounds__(kThreads, 3) void conv_kernel(const __grid_constant__ ConvArguments call,
                                                           uint32_t channel_blocks) {
  __shared__ Staged staged;
  const Chunk chunk = find_chunk(call, blockIdx.x / channel_blocks);
  if (chunk.start > 0 && chunk.start >= chunk.length) return;

  const int lane = lane_index();
  const int first_channel = blockIdx.x % channel_blocks * kBlockChannels;
  const int channel = first_channel + lane * kLaneChannels;
  const int start = chunk.start + warp_index() * kWarpTokens;
  const int tokens = channel < call.channels ? min(chunk.length - start, kWarpTokens) : 0;
  const int64_t token = chunk.begin + start;
  Element* out = static_cast<Element*>(call.out.data) + token * call.out.stride[0] + channel * call.out.stride[1];
  if (chunk.row == kNoRow) {
    for (int t = 0; t < tokens; ++t, out += call.out.stride[0]) {
      store_row<Element, kAlignedOut>(out, call.out.stride[1], {});
    }
    return;
  }

  uint4 rows[kHistory + kWarpTokens] = {};
  const Element* x = static_cast<const Element*>(call.x.data) + (token - kHistory) * call.x.stride[0] + channel;
#pragma unroll
  for (int i = 0; i < kHistory + kWarpTokens; ++i, x += call.x.stride[0]) {
    const bool needed = i < kHistory ? start > 0 && tokens > 0 : i - kHistory < tokens;
    if (needed) rows[i] = __ldg(reinterpret_cast<const uint4*>(x));
  }
  stage_weights(call, first_channel, staged);
  if (chunk.start == 0) exchange_state<Element>(call, chunk, first_channel, staged);
  __syncthreads();
  if (tokens <= 0) return;

  Channels taps[kWidth], window[kWidth];
  const Channels bias = staged.bias[lane];
#pragma unroll
  for (int tap = 0; tap < kWidth; ++tap) taps[tap] = staged.taps[tap][lane];
#pragma unroll
  for (int j = 0; j < kHistory; ++j) {
    window[j] = widen<Element>(rows[j]);
    if (start == 0) window[j] = staged.history[j][lane];
  }
#pragma unroll
  for (int t = 0; t < kWarpTokens; ++t, out += call.out.stride[0]) {
    if (t >= tokens) break;
    window[(t + kHistory) % kWidth] = widen<Element>(rows[t + kHistory]);
    Channels y = bias;
#pragma unroll
    for (int c = 0; c < kLaneChannels; ++c) {
#pragma unroll
      for (int tap = 0; tap < kWidth; ++tap) y.at[c] = fmaf(window[(t + tap) % kWidth].at[c], taps[tap].at[c], y.at[c]);
      y.at[c] = silu(y.at[c]);
    }
    store_row<Element, kAlignedOut>(out, call.out.stride[1], y);
  }
}

}  // namespace pla::conv

// Launches on the current device. Returns null, or what went wrong.
extern "C" __attribute__((visibility("default"))) const char* pla_launch(const pla::ConvArguments* call,
                                                                         cudaStream_t stream) {
  using namespace pla::conv;
  uint32_t channel_blocks = (call->channels + kBlockChannels - 1) / kBlockChannels;
  const int64_t blocks = count_chunks(*call) * channel_blocks;
  if (blocks == 0) return nullptr;
  if (blocks > INT32_MAX) return "the batch needs more blocks than a grid holds";
  const auto kernel = call->out_is_aligned ? conv_kernel<PLA_ELEMENT, true> : conv_kernel<PLA_ELEMENT, false>;
  void* arguments[] = {const_cast<pla::ConvArguments*>(call), &channel_blocks};
  const cudaError_t error = cudaLaunchKernel(kernel, blocks, kThreads, arguments, 0, stream);
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}
