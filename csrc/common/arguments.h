// The building blocks of a launcher's argument struct. Every field is 8 bytes, so there is no padding to agree on.
// pla/kernels/cuda/abi.py packs them, and a test compares the two layouts.
#pragma once

#include <cstdint>

namespace pla {

enum DType : int64_t { kBFloat16, kFloat16, kFloat32, kInt32, kInt64, kBool };

// Strides count elements. An absent tensor has null data.
template <int kRank>
struct View {
  void* data;
  DType dtype;
  int64_t stride[kRank];
};

// Where states live: sequence n uses row slots[n] of the pool (row n without slots), if it is in [first, stop).
struct Rows {
  View<4> pool;   // [slots, HV, V, K]
  View<2> slots;  // [N, 1], or [N, C] for checkpoints
  int64_t first, stop;
};

enum GateKind : int64_t { kActivated, kSoftplus, kBounded };

struct Gate {
  View<1> a_log;    // [HV]
  View<1> dt_bias;  // [HV]
  GateKind kind;
  double lower_bound, softplus_beta, softplus_threshold, beta_scale;
};

}  // namespace pla
