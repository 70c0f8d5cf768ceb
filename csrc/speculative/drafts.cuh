// A group of draft tokens: their inputs on the way in, and their outputs and records on the way out.
// A warp has one token's q, k and gates, and a thread has its own row of every token's v and output.
#pragma once

#include "speculative/overlaps.cuh"
#include "speculative/request.cuh"

namespace pla::speculative {

class DraftGroup {
 public:
  // Starts all loads. A token past the request's end reads the last one again, which spares branches around them.
  __device__ __forceinline__ DraftGroup(const Params& params, const Place& place, const Span& span, int first,
                                        int record_row)
      : params_(params),
        drafts_(params.call.drafts),
        records_(params.call.records),
        head_(place.head),
        span_(span),
        first_(first),
        record_row_(record_row) {
    if (!span.length) return;
    const int token = packed_index(warp_index());
    const uint32_t key_head = head_ / params.heads_per_key;
    query_.fetch(address(drafts_.q, token, key_head, first_channel()), drafts_.q.dtype);
    key_.fetch(address(drafts_.k, token, key_head, first_channel()), drafts_.q.dtype);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) values_[i].fetch(in_own_row(drafts_.v, i), drafts_.q.dtype);
    fetch_gates(token);
  }

  // The warp's token, which must exist. Records its key, decay and beta.
  __device__ __forceinline__ Token prepare() const {
    const Quad raw_key = key_.decode(drafts_.q.dtype);
    Token token = {raw_key, query_.decode(drafts_.q.dtype)};
    if (drafts_.normalize_qk) {
      token.key = normalized(token.key);
      token.query = normalized(token.query);
    }
    const Activation& activation = params_.activation;
    const float rate = fast_exp(a_log_.decode(drafts_.gate.a_log.dtype));
    Quad log_decay;
    const auto activate = [&](int i) {
      const float dt_bias = dt_bias_.at[i].decode(drafts_.gate.dt_bias.dtype);
      log_decay.at[i] = activation.log_decay(g_.at[i].decode(drafts_.g.dtype), rate, dt_bias);
      token.decay.at[i] = expf(log_decay.at[i]);
    };
    activate(0);
    log_decay = repeated(log_decay.at[0]);
    token.decay = repeated(token.decay.at[0]);
    if (drafts_.decay_per_channel) {
#pragma unroll
      for (int i = 1; i < 4; ++i) activate(i);
    }
    token.beta = activation.beta(beta_.decode(drafts_.beta.dtype));

    if (record_row_ != kNoRow) {
      const bool inputs = records_.betas.data;
      record_vectors(select(inputs, raw_key, token.key), select(inputs, log_decay, token.decay), token.beta);
    }
    return token;
  }

  // In the thread's own row.
  __device__ __forceinline__ float value(int place) const { return values_[place].decode(drafts_.q.dtype); }

  // Called by the whole block, with the products of the probes.
  __device__ __forceinline__ void finish(const Shared& shared, const Tree& tree, const float2 (&products)[kGroup],
                                         Quad (&warp_squares)[kGroup]) const {
    float outputs[kGroup] = {};
    char* record = address(records_.values, 0, record_row_, head_, first_, own_row());
#pragma unroll
    for (int i = 0; i < kGroup; ++i, record += records_.values.stride[3]) {
      if (!exists(i)) break;
      const float value = this->value(i);
      const auto [update, output] =
          solve(shared, first_ + i, i, tree.ancestors(first_ + i), products[i], value, drafts_.beta.data);
      outputs[i] = __fmul_rn(params_.scale, output);
      if (record_row_ != kNoRow) store_scalar(record, records_.values.dtype, records_.betas.data ? value : update);
    }
    if (drafts_.norm_weight.data) normalize(outputs, warp_squares);
    char* out = in_own_row(drafts_.out, 0);
#pragma unroll
    for (int i = 0; i < kGroup; ++i, out += drafts_.out.stride[0]) {
      ptx::store_half_word_if(exists(i), out, narrowed(outputs[i], drafts_.out.dtype));
    }
  }

 private:
  const Params& params_;
  const Drafts& drafts_;
  const Records& records_;
  uint32_t head_;
  Span span_;
  int first_, record_row_;
  RawQuad query_, key_;
  RawStridedQuad g_, dt_bias_;  // only the first of each, if the channels share a decay
  RawScalar a_log_, beta_ = {}, values_[kGroup];

  __device__ __forceinline__ bool exists(int place) const { return first_ + place < span_.length; }
  __device__ __forceinline__ int packed_index(int place) const {
    return span_.begin + min(first_ + place, span_.length - 1);
  }
  __device__ __forceinline__ char* in_own_row(const View<3>& view, int place) const {
    return address(view, 0, head_, own_row()) + static_cast<uint32_t>(packed_index(place)) * view.stride[0];
  }

  __device__ __forceinline__ void fetch_gates(int token) {
    const Gate& gate = drafts_.gate;
    const char* g = address(drafts_.g, token, head_, first_channel());
    const char* dt_bias = address(gate.dt_bias, head_, first_channel());
    const auto fetch_channel = [&](int i) {
      g_.at[i].fetch(g + i * drafts_.g.stride[2], drafts_.g.dtype);
      dt_bias_.at[i].fetch(dt_bias + i * gate.dt_bias.stride[1], gate.dt_bias.dtype);
    };
    fetch_channel(0);
    a_log_.fetch(address(gate.a_log, head_), gate.a_log.dtype);
    if (drafts_.beta.data) beta_.fetch(address(drafts_.beta, token, head_), drafts_.beta.dtype);
    if (drafts_.decay_per_channel) {
#pragma unroll
      for (int i = 1; i < 4; ++i) fetch_channel(i);
    }
  }

  __device__ __forceinline__ void record_vectors(const Quad& key, const Quad& decay, float beta) const {
    const auto& [rows, keys, values, decays, betas, normalize_keys, key_sharers] = records_;
    const int entry = first_ + warp_index();
    const auto entry_of = [&](const auto& view) { return address(view, 0, record_row_, head_, entry); };
    if (!params_.defers_keys && head_ % key_sharers == 0) {
      store_vector(address(keys, 0, record_row_, head_ / key_sharers, entry), keys.stride[4], keys.dtype, key);
    }
    if (drafts_.decay_per_channel) store_vector(entry_of(decays), decays.stride[4], decays.dtype, decay);
    else if (lane_index() == 0) store_scalar(entry_of(decays), decays.dtype, decay.at[0]);
    if (betas.data && lane_index() == 0) store_scalar(entry_of(betas), betas.dtype, beta);
  }

  __device__ __forceinline__ void normalize(float (&outputs)[kGroup], Quad (&warp_squares)[kGroup]) const {
    RawScalar weight, gates[kGroup];
    weight.fetch(address(drafts_.norm_weight, own_row()), drafts_.norm_weight.dtype);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) gates[i].fetch(in_own_row(drafts_.norm_gate, i), drafts_.norm_gate.dtype);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      const float squares = warp_sum(__fmul_rn(outputs[i], outputs[i]));
      if (lane_index() == 0) warp_squares[i].at[threadIdx.x / 32] = squares;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      const Quad parts = warp_squares[i];
      const float squares = (parts.at[0] + parts.at[1]) + (parts.at[2] + parts.at[3]);
      const float gate = gates[i].decode(drafts_.norm_gate.dtype);
      const float factor = weight.decode(drafts_.norm_weight.dtype) * sigmoid(gate) * (drafts_.norm_silu ? gate : 1.0f);
      outputs[i] = outputs[i] * rsqrtf(fmaf(squares, 1.0f / kHeadDim, params_.norm_eps)) * factor;
    }
  }
};

}  // namespace pla::speculative
