// KDA's first kernel: a block makes the Record of one chunk of one value head.
//
// With the symbols of kernel.cu, G now has a value for each key channel, and the decays move into the tiles:
//
//   readout = K' 2^G and Q' 2^G                                       [64, K] each
//   update  = K' 2^(G[last] - G), as a high and a low part            [64, K]
//   A, P    = as for GDN, with D inside the dot products (pivots.cuh)
//
// With one part of `update`, near-collinear keys under slow decay lose 2%: nothing corrects what is written off a key.
//
// Who waits for whom. The eight warps rescale K and Q, meet, meet again at three levels of each panel, and meet once
// the triangles are written. Three of them then invert.
#pragma once

#include "prefill/invert.cuh"
#include "prefill/load.cuh"
#include "prefill/pivots.cuh"
#include "prefill/rescale.cuh"

namespace pla::prefill {

constexpr int kRecordThreads = 32 * kStrips;

struct RecordShared {
  KeysAndQueries tiles;  // K' and Q', and then the readout
  PivotBuffers pivots;
  Triangles triangles;   // followed by the coefficients, as in a Record
  RecordCoefficients coefficients;
  float dt_bias[kHeadDim];
  float rate;  // exp(A_log)
  ptx::Barrier loaded;
};

// The tokens of a record.
struct Span {
  int sequence, token;
  int length;  // 0 for padding, and negative if no chunk has this record
};

// The lanes search 32 ways at a time.
__device__ __forceinline__ Span find_span(const PrefillArguments& call, int record) {
  int n = 0;
  for (int count = call.sequences; count > 1;) {
    const int step = (count + 31) / 32, skipped = lane_index() * step;
    const bool starts_by_then =
        skipped < count && record_index(n + skipped, decode_offset(fetch_offset(call, n + skipped), call)) <= record;
    const int found = max(__popc(__ballot_sync(kAllLanes, starts_by_then)) - 1, 0) * step;
    n += found;
    count = min(step, count - found);
  }
  const int2 first = fetch_offset(call, n), last = fetch_offset(call, n + 1), row = fetch_row(call.initial, n);
  const int begin = decode_offset(first, call), end = decode_offset(last, call);
  const int chunk = record - record_index(n, begin);
  if (chunk < 0 || chunk >= (end - begin + kChunk - 1) / kChunk) return {.length = -1};
  const int token = begin + chunk * kChunk;
  return {n, token, decode_row(row, call.initial) == kNoRow ? 0 : min(end - token, kChunk)};
}

// A lane's two channels of its strip's gates. They are fetched ahead of their use.
class StripGates {
 public:
  __device__ __forceinline__ StripGates(const Params& params, const Span& span, int head, int warp)
      : present_(span.length - warp * kStrip) {
    const PrefillArguments& call = params.call;
    const int token = span.token + (present_ > 0 ? warp * kStrip : 0), lane = lane_index();
    address_ = static_cast<const char*>(float_address(call.g, offset_of(call.g, token, head, 0)));
    // Four lanes for each token start the second panel on its way.
    const int element_bytes = float_bytes(call.g.dtype);
    if (lane / 4 < present_) ptx::prefetch_l2(address_ + lane / 4 * params.g_token_bytes + (kPanel + lane % 4 * kTile) * element_bytes);
    address_ += 2 * lane * element_bytes;
  }

  __device__ __forceinline__ void fetch(const Params& params, int panel) {
    const PrefillArguments& call = params.call;
    const char* address = address_ + panel * kPanel * float_bytes(call.g.dtype);
    const int present = ptx::opaque(present_);
    // A token past the chunk repeats the last one.
#pragma unroll
    for (int t = 0; t < kStrip; ++t) {
      g_[t] = ptx::load_long_or_word(address, call.g.dtype == kFloat32);
      if (t + 1 < present) address += params.g_token_bytes;
    }
  }

  // Sets the decays of blocks of one token, and returns the sum of their logarithms, in base 2.
  __device__ __forceinline__ float2 activate(const Params& params, const RecordShared& shared, int panel, DecayingStrip& strip) const {
    const PrefillArguments& call = params.call;
    float2 g[kStrip];
    const auto each = [&](auto convert) {
#pragma unroll
      for (int t = 0; t < kStrip; ++t) g[t] = convert(t);
    };
    if (call.g.dtype == kFloat32) each([&](int t) { return bit_cast<float2>(g_[t]); });
    else if (call.g.dtype == kBFloat16) each([&](int t) { return unpack<nv_bfloat16>(g_[t].x); });
    else each([&](int t) { return unpack<half>(g_[t].x); });

    const auto activate_as = [&](GateKind kind) {
      Activation activation = params.activation;
      activation.kind = kind;  // a constant, so that the loop has no branch
      const float rate = shared.rate;
      const float2 bias = reinterpret_cast<const float2*>(shared.dt_bias)[panel * 32 + lane_index()];
      each([&](int t) { return float2{activation.log_decay(g[t].x, rate, bias.x), activation.log_decay(g[t].y, rate, bias.y)}; });
    };
    if (call.gate.kind == kBounded) activate_as(kBounded);
    else if (call.gate.kind == kSoftplus) activate_as(kSoftplus);
    if (present_ < kStrip) each([&](int t) { return t < present_ ? g[t] : float2{}; });

    float2 sum = {};
#pragma unroll
    for (int t = 0; t < kStrip; ++t) {
      const float2 log_decay = g[t] * float2{kLog2E, kLog2E};
      sum = sum + log_decay;
      strip.from_start[t] = exp2_of(log_decay);
      strip.to_end[t] = {1.0f, 1.0f};
    }
    return sum;
  }

 private:
  const char* address_;
  int2 g_[kStrip];
  int present_;
};

// The first four warps take the keys and beta, and the others the queries and the gate's parameters.
template <typename Element>
__device__ __forceinline__ void rescale_and_publish(const Params& params, RecordShared& shared, const Span& span, int head, int warp) {
  const PrefillArguments& call = params.call;
  const bool keys = warp < kChunkTiles;
  const int tile = warp % kChunkTiles, token = tile * kTile + tile_row(2 * lane_index());
  const bool has_beta = keys && token < span.length;
  const uint32_t beta = has_beta ? fetch_float(call.beta, offset_of(call.beta, span.token + token, head)) : 0;
  if (!keys && call.gate.kind != kActivated) {
    const int channel = threadIdx.x % kHeadDim;
    const uint32_t a_log = fetch_float(call.gate.a_log, offset_of(call.gate.a_log, head));
    const uint32_t dt_bias = fetch_float(call.gate.dt_bias, offset_of(call.gate.dt_bias, head, channel));
    shared.dt_bias[channel] = decode_float(dt_bias, call.gate.dt_bias.dtype);
    if (channel == 0) shared.rate = fast_exp(decode_float(a_log, call.gate.a_log.dtype));
  }
  shared.loaded.wait(0);
  const float factor = rescale_rows<Element>(keys ? shared.tiles.panel[0].k : shared.tiles.panel[0].q, tile, call.normalize_qk);
  if (lane_index() % 4 >= 2) return;
  if (keys) {
    const float value = has_beta ? params.activation.beta(decode_float(beta, call.beta.dtype)) * factor : 0.0f;
    shared.coefficients.value[token] = value;
    shared.coefficients.prediction[token] = value * factor;
  } else {
    shared.coefficients.output[token] = params.scale * factor;
  }
}

// Straight to scratch: a token's panel is one line of memory.
__device__ __forceinline__ void store_update(KeysAndQueries& update, const DecayingStrip& strip, float2 after, int panel, int warp) {
  const uint32_t lane = ptx::opaque(lane_index());
  uint8_t* const rows = update.panel[panel].k.bytes + warp * sizeof(Strip);
#pragma unroll
  for (int t = 0; t < kStrip; ++t) {
    const SplitPair key = split_pair(unpack<half>(strip.keys[t]) * (strip.to_end[t] * after));
    uint8_t* const high = rows + (Panel::offset(t, 0) ^ 4 * lane);
    *reinterpret_cast<uint32_t*>(high) = key.high;
    *reinterpret_cast<uint32_t*>(high + sizeof(Panel)) = key.low;
  }
}

// Writes P and -A, with the zeros above the diagonal.
__device__ __forceinline__ void publish_products(const StripProducts& products, RecordShared& shared, int warp) {
  const int tile = warp / 2, row = warp % 2 * kStrip + tile_row(0);
  const float strength = -shared.coefficients.prediction[tile * kTile + row];
#pragma unroll
  for (int d = 0; d < kStrips; ++d) {
    if (d >= kStrips / 2 && warp < kStrips / 2) break;
    const int other = warp ^ d;
    const float* block = products.blocks[d];
    const float2 couplings = {strength * block[0], strength * block[1]};
    uint8_t* const at = shared.triangles.bytes + Triangles::tile_offset(tile, other / 2) +
                        warp % 2 * Triangles::kStripBytes + other % 2 * 128 + 4 * lane_index();
    *reinterpret_cast<uint32_t*>(at + Triangles::kScores) = pack<half>(block[2], block[3]);
    if (d < 2) {
      *reinterpret_cast<float2*>(shared.triangles.diagonal_row(tile, row) + other % 2 * kStrip + tile_column(0)) = couplings;
    } else {
      const SplitPair split = split_pair(couplings);
      *reinterpret_cast<uint32_t*>(at + Triangles::kInverseHigh) = split.high;
      *reinterpret_cast<uint32_t*>(at + Triangles::kInverseLow) = split.low;
    }
  }
}

// From the last chunk to the first, so that what the scan reads first is still in L2.
template <typename Element>
__global__ __launch_bounds__(kRecordThreads, 2) void record_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<RecordShared*>(shared_bytes);
  const PrefillArguments& call = params.call;
  const uint32_t item = gridDim.x - 1 - blockIdx.x, value_heads = call.value_heads, head = item % value_heads;
  const Span span = find_span(call, item / value_heads);
  if (span.length < 0) return;
  Record& record = static_cast<Record*>(call.records)[item];

  const int warp = warp_index();
  if (warp == 0) {
    if (ptx::elect_one()) {
      shared.loaded.init(1);
      ptx::fence_async_proxy();
      request_tiles(shared.tiles, params, box_at(span.token, span.length, 0, 0), head / params.group, shared.loaded);
    }
    shared.loaded.arrive_as_warp();
  }
  StripGates gates(params, span, head, warp);
  gates.fetch(params, 0);
  __syncthreads();
  rescale_and_publish<Element>(params, shared, span, head, warp);
  __syncthreads();

  StripProducts products;
#pragma unroll 1
  for (int panel = 0; ; ++panel) {
    DecayingStrip strip;
    const float2 log_decay = gates.activate(params, shared, panel, strip);
    const uint32_t keys = ptx::shared_address(&shared.tiles.panel[panel].k) + warp * sizeof(Strip);
    load_pairs(strip.keys, keys);
    strip.query_rows = keys + sizeof(Panel);
    products.add_within(keys, sizeof(Panel), 0);
    const Surroundings around = add_levels(products, strip, log_decay, shared.pivots, panel, warp);

    strip.store_later(keys, keys + sizeof(Panel), around.before);
    store_update(record.update, strip, around.after, panel, warp);
    // A product of 64 approximate exponentials would bias a slow decay.
    if (warp == 0) reinterpret_cast<float2&>(shared.coefficients.channel_decay[panel][2 * lane_index()]) = exp2_of(around.log_total);
    if (panel == kHeadPanels - 1) break;
    gates.fetch(params, panel + 1);
  }
  publish_products(products, shared, warp);
  ptx::fence_async_proxy();
  __syncthreads();

  if (warp > kInvertWarps) return;
  if (warp > 0) {
    invert(shared.triangles, warp);
    ptx::sync_threads(kInvertBarrier, 32 * kInvertWarps);
  }
  if (warp <= 1 && ptx::elect_one()) {
    if (warp == 0) ptx::tma_store(&record.readout, &shared.tiles, sizeof(record.readout));
    else ptx::tma_store(&record.triangles, &shared.triangles, sizeof(record.triangles) + sizeof(record.coefficients));
    ptx::tma_commit_stores();
    ptx::tma_wait_store_reads();
  }
}

}  // namespace pla::prefill
