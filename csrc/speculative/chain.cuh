// Verify of a chain whose states are all saved, on a k-last pool. Such a call is bound by its stores, so they must
// start early. Rows are independent: a block keeps a band of them in registers, and takes the tokens one after another.
#pragma once

#include "speculative/verify.cuh"

namespace pla::speculative {

// A norm needs whole heads, and a tree the starting state.
inline bool is_saved_chain(const Drafts& drafts) {
  return kKeysLast && drafts.saves.data && !drafts.parents.data && !drafts.norm_weight.data;
}

// In shared memory, after the band: one for each token of the window.
struct ChainToken {
  Vector key, query, decay, value;
  float beta;
};

// Eight lanes share a row, and take turns at its quads.
class Band {
  static constexpr int kLanes = 8, kQuads = kHeadDim / 4 / kLanes, kRows = 2;  // the last two are a thread's

 public:
  static constexpr int kLines = kThreads / kLanes * kRows, kCount = kHeadDim / kLines, kBytes = kLines * kLineBytes;

  // Takes the band from the start of the shared memory.
  __device__ __forceinline__ explicit Band(uint32_t index) : first_row_(index * kLines + first_line()) {
    for_each([&](int row, int quad) { rows_[row][quad] = widen(resident_quad(first_line() + row, own_quad(quad))); });
  }

  __device__ __forceinline__ void advance(const ChainToken& token, bool has_beta) {
    for_each([&](int row, int quad) { rows_[row][quad] = rows_[row][quad] * own(token.decay, quad); });
    float updates[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float value = reinterpret_cast<const float*>(&token.value)[first_row_ + row];
      updates[row] = ptx::select(has_beta, __fmul_rn(token.beta, value - product(row, token.key)), value);
    }
    for_each([&](int row, int quad) {
      const Quad key = own(token.key, quad);
#pragma unroll
      for (int i = 0; i < 4; ++i) rows_[row][quad].at[i] = fmaf(updates[row], key.at[i], rows_[row][quad].at[i]);
    });
  }

  __device__ __forceinline__ void store(char* head, int64_t pitch) const {
    for_each([&](int row, int quad) {
      StoredQuad* line = reinterpret_cast<StoredQuad*>(head + (first_row_ + row) * pitch);
      ptx::store(line + own_quad(quad), round_for_pool(rows_[row][quad]), kStatePolicy);
    });
  }

  __device__ __forceinline__ void store_output(const View<3>& out, int token, uint32_t head, const Vector& query,
                                               float scale) const {
    float output = 0.0f;
#pragma unroll
    for (int row = 0; row < kRows; ++row) output = ptx::select(place_in_row() == row, product(row, query), output);
    ptx::store_half_word_if(place_in_row() < kRows, address(out, token, head, first_row_ + place_in_row()),
                            narrowed(__fmul_rn(scale, output), out.dtype));
  }

 private:
  uint32_t first_row_;
  Quad rows_[kRows][kQuads];

  __device__ __forceinline__ static uint32_t place_in_row() { return threadIdx.x % kLanes; }
  __device__ __forceinline__ static uint32_t first_line() { return threadIdx.x / kLanes * kRows; }
  __device__ __forceinline__ static uint32_t own_quad(int quad) { return quad * kLanes + place_in_row(); }
  __device__ __forceinline__ static Quad own(const Vector& vector, int quad) { return vector.quads[own_quad(quad)]; }

  __device__ __forceinline__ float product(int row, const Vector& vector) const {
    Quad sums = rows_[row][0] * own(vector, 0);
#pragma unroll
    for (int quad = 1; quad < kQuads; ++quad) {
      const Quad factors = own(vector, quad);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums.at[i] = fmaf(rows_[row][quad].at[i], factors.at[i], sums.at[i]);
    }
    float sum = (sums.at[0] + sums.at[1]) + (sums.at[2] + sums.at[3]);
#pragma unroll
    for (int distance = kLanes / 2; distance; distance /= 2) sum += __shfl_xor_sync(kAllLanes, sum, distance);
    return sum;
  }

  __device__ __forceinline__ static void for_each(auto visit) {
#pragma unroll
    for (int i = 0; i < kRows * kQuads; ++i) visit(i / kQuads, i % kQuads);
  }
};

// Places past the request's end get its last token again.
__device__ __forceinline__ void publish_tokens(const DraftGroup& group, ChainToken* tokens) {
  const Token token = group.prepare();
  ChainToken& own = tokens[threadIdx.x / 32];
  own.key.of_lane() = token.key;
  own.query.of_lane() = token.query;
  own.decay.of_lane() = token.decay;
  if (lane_index() == 0) own.beta = token.beta;
#pragma unroll
  for (int i = 0; i < kGroup; ++i) tokens[i].value[own_row()] = group.value(i);
}

__device__ __forceinline__ void verify_band(const Params& params, ptx::Barrier& state_arrived) {
  const SpeculativeArguments& call = params.call;
  const Drafts& drafts = call.drafts;
  const Place place(params, 0, blockIdx.x / Band::kCount);
  const int request = place.request;
  const uint32_t band_index = blockIdx.x % Band::kCount;

  // Lanes read a column of a slot table each, so that they need not wait to learn which one starts.
  const RawIndex raw_count(drafts.start_counts, 1, request);
  const RawRow raw_slots(call.slots, request, lane_index(), lane_index() < drafts.start_columns);
  const RawSpan raw_span(call, request);
  const RawRow raw_save_row(drafts.save_rows, request, lane_index(), lane_index() < drafts.window);
  const int column = min(max(raw_count.decode(), 1), drafts.start_columns) - 1;
  int slot = __shfl_sync(kAllLanes, raw_slots.decode_for_lane(), column % 32);
  if (column >= 32) slot = RawRow(call.slots, request, column).decode();

  Span span = raw_span.decode();
  if (slot == kNoRow) span.length = 0;
  char* head = address(call.state, 0, slot, place.head);
  const int64_t pitch = line_pitch(call.state);
  if (span.length) request_head<Band::kLines>(head + band_index * Band::kLines * pitch, pitch, state_arrived);
  ptx::release_dependents();
  const int lane_save_row = raw_save_row.decode_for_lane();

  ChainToken* tokens = reinterpret_cast<ChainToken*>(dynamic_shared() + Band::kBytes);
#pragma unroll 1
  for (int first = 0; first < span.length; first += kGroup) {
    publish_tokens(DraftGroup(params, place, span, first, kNoRow), tokens + first);
  }
  if (band_index == 0) clear_unverified(call, place, span);
  if (!span.length) return;
  __syncthreads();

  state_arrived.wait(0);
  Band band(band_index);
#pragma unroll 1
  for (int token = 0; token < span.length; ++token) {
    const int row = __shfl_sync(kAllLanes, lane_save_row, token);
    band.advance(tokens[token], drafts.beta.data);
    if (row != kNoRow) band.store(address(drafts.saves, row, token, place.head), line_pitch(drafts.saves));
    band.store_output(drafts.out, span.begin + token, place.head, tokens[token].query, params.scale);
  }
  if (drafts.update_state) band.store(head, pitch);
}

}  // namespace pla::speculative
