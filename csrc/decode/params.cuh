// The call as the kernels read it: strides in bytes, numbers in fp32, and what a block needs first at the front.
//
// At small batches a step takes as long as its instructions, so there are two forms. The usual one has bf16
// activations and a ring that a lane loads four at a time, dense heads that are updated in place, and strides of
// 32 bits. The general one takes any call. Both do the same arithmetic.
#pragma once

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "common/gates.cuh"
#include "common/quads.cuh"
#include "decode/arguments.h"

namespace pla::decode {

constexpr int kConvWidth = 4;
constexpr int kSectorFloats = 8;

// A warp prepares one of these for the block.
enum Part { kQuery, kKey, kValue, kGates };

template <bool kUsual, int kRank>
struct Operand {
  char* data;
  std::conditional_t<kUsual, uint32_t, uint64_t> stride[kRank];
  DType dtype;

  // Takes the indices of the leading axes.
  template <typename... Indices>
  __device__ __forceinline__ char* at(Indices... indices) const {
    char* address = data;
    int axis = 0;
    ((address = ptx::advance(address, indices, stride[axis++])), ...);
    return address;
  }
};

template <bool kUsual>
struct PoolRows {
  Operand<kUsual, 1> slots;
  uint32_t first, count;    // of the rows that are not padding
  Operand<kUsual, 3> pool;  // [slots, HV, lines]; a line is contiguous: a row, or a key's column
};

template <bool kUsual>
struct Params {
  int first_request;
  int prefetching_requests;  // those whose blocks may start before the previous kernel ends
  PoolRows<kUsual> initial;
  int heads, group;         // key heads, and value heads for each
  int heads_per_block;      // taken in turn
  ptx::CachePolicy policy;  // of the state
  float scale;
  bool normalize_qk, has_beta, has_norm, decay_per_channel, is_cluster, final_keys_last;
  Operand<kUsual, 3> projections[kGates], out, g;
  Operand<kUsual, 2> beta, dt_bias;
  Operand<kUsual, 1> a_log;
  Activation activation;

  struct Layer {
    Operand<kUsual, 2> conv_weight;
    Operand<kUsual, 1> conv_bias, norm_weight;
    Operand<kUsual, 3> conv_state, norm_gate;
    float norm_eps;
    bool norm_silu, taps_last;
  } layer;

  struct Ring {
    Operand<kUsual, 4> keys, updates, decays;
    Operand<kUsual, 2> fill;
    int capacity, entry_bytes;  // the latter in shared memory
    int spare_offset;           // there too: of a stage for a step that writes, or 0
    bool shares_keys;
  } ring;

  // Only the general form reads these.
  PoolRows<kUsual> final;
  int64_t conv_part_gap;

  // Read only before the wait, when there is time to fetch it.
  int prefetched_bytes;  // of the state, by each block
};

// Makes operands of views, and notes whether their strides survived.
template <bool kUsual>
class Converter {
 public:
  bool all_fit = true;

  template <int kRank>
  Operand<kUsual, kRank> operator()(const View<kRank>& view) {
    Operand<kUsual, kRank> operand = {.data = static_cast<char*>(view.data), .dtype = view.dtype};
    const int element_bytes = view.dtype == kInt64 ? 8 : view.dtype == kInt32 ? 4 : float_bytes(view.dtype);
    for (int axis = 0; axis < kRank; ++axis) {
      const uint64_t bytes = view.stride[axis] * element_bytes;
      operand.stride[axis] = bytes;
      all_fit &= operand.stride[axis] == bytes;
    }
    return operand;
  }

  PoolRows<kUsual> operator()(const Rows& rows) {
    const View<4>& pool = rows.pool;
    return {.slots = (*this)(View<1>{rows.slots.data, rows.slots.dtype, {rows.slots.stride[0]}}),
            .first = static_cast<uint32_t>(rows.first),
            .count = static_cast<uint32_t>(std::max(rows.stop - rows.first, 0)),
            .pool = (*this)(View<3>{pool.data, pool.dtype, {pool.stride[0], pool.stride[1], line_stride(pool)}})};
  }

  // An absent operand reads the start of its stand-in and is then ignored, which spares a branch around its load.
  template <int kRank>
  Operand<kUsual, kRank> operator()(const View<kRank>& view, const View<3>& stand_in) {
    return (*this)(view.data ? view : View<kRank>{stand_in.data, stand_in.dtype});
  }

 private:
  static int64_t line_stride(const View<4>& pool) { return pool.stride[pool.stride[3] == 1 ? 2 : 3]; }
};

// The launcher adds what depends on the grid.
template <bool kUsual>
Params<kUsual> make_params(const DecodeArguments& call, Converter<kUsual>& convert) {
  const LayerParts& layer = call.layer;
  const int ring_decays = call.ring.decays.stride[3] ? kHeadDim : kSectorFloats;
  return {.initial = convert(call.initial),
          .heads = call.heads,
          .group = call.value_heads / call.heads,
          .policy = call.streaming ? ptx::CachePolicy::kEvictFirst : ptx::CachePolicy::kEvictNormal,
          .scale = static_cast<float>(call.scale),
          .normalize_qk = call.normalize_qk != 0,
          .has_beta = call.beta.data != nullptr,
          .has_norm = layer.norm_weight.data != nullptr,
          .decay_per_channel = call.g.stride[2] || call.gate.dt_bias.stride[1],
          .final_keys_last = call.final.pool.stride[3] == 1,
          .projections = {convert(call.q), convert(call.k), convert(call.v)},
          .out = convert(call.out),
          .g = convert(call.g),
          .beta = convert(call.beta, call.g),
          .dt_bias = convert(call.gate.dt_bias, call.g),
          .a_log = convert(call.gate.a_log, call.g),
          .activation = Activation(call.gate),
          .layer = {.conv_weight = convert(layer.conv_weight),
                    .conv_bias = convert(layer.conv_bias),
                    .norm_weight = convert(layer.norm_weight, call.g),
                    .conv_state = convert(layer.conv_state),
                    .norm_gate = convert(layer.norm_gate, call.out),
                    .norm_eps = static_cast<float>(layer.norm_eps),
                    .norm_silu = layer.norm_silu != 0,
                    .taps_last = layer.conv_state.stride[1] != 1},
          .ring = {.keys = convert(call.ring.keys),
                   .updates = convert(call.ring.updates),
                   .decays = convert(call.ring.decays),
                   .fill = convert(call.ring.fill),
                   .capacity = call.ring.capacity,
                   .entry_bytes = (2 * kHeadDim + ring_decays) * static_cast<int>(sizeof(float)),
                   .shares_keys = call.ring.shares_keys != 0},
          .final = convert(call.final),
          .conv_part_gap = layer.conv_part_gap * float_bytes(layer.conv_weight.dtype)};
}

// Whether every four channels of the view are one aligned load of that type. An absent view passes.
template <int kRank>
bool is_packed(const View<kRank>& view, DType dtype = kBFloat16) {
  bool packed = view.dtype == dtype && view.stride[kRank - 1] == 1 &&
                reinterpret_cast<size_t>(view.data) % (kLaneChannels * float_bytes(dtype)) == 0;
  for (int axis = 0; axis < kRank - 1; ++axis) packed &= view.stride[axis] % kLaneChannels == 0;
  return packed || !view.data;
}

inline bool is_usual(const LayerParts& layer) {
  const auto& [data, dtype, stride] = layer.conv_state;
  const bool state_is_packed = stride[1] == kConvWidth - 1
                                   ? is_packed(View<2>{data, dtype, {stride[0], stride[2]}})
                                   : is_packed(View<3>{data, dtype, {stride[0], stride[2], stride[1]}});
  return state_is_packed && is_packed(layer.conv_weight) && layer.conv_weight.stride[0] == kConvWidth &&
         layer.conv_part_gap == 0 && is_packed(layer.conv_bias) && is_packed(layer.norm_gate);
}

inline bool is_usual(const Ring& ring) {
  return is_packed(ring.keys, kFloat32) && is_packed(ring.updates, kFloat32) &&
         (!ring.decays.stride[3] || is_packed(ring.decays, kFloat32));
}

// Short of the strides' size, which the converter checks.
inline bool is_usual(const DecodeArguments& call) {
  const View<4>& pool = call.initial.pool;
  return pool.stride[2] * pool.stride[3] == kHeadDim && !std::memcmp(&call.initial, &call.final, sizeof(Rows)) &&
         is_packed(call.q) && is_packed(call.k) && is_packed(call.v) && is_packed(call.out) && is_usual(call.ring) &&
         (!call.layer.conv_state.data || is_usual(call.layer));
}

}  // namespace pla::decode
