// The building blocks of a launcher's argument struct. Every field takes 8 bytes, so the layout is a flat list.
// pla/kernels/cuda/abi.py packs them, and a test compares the two layouts.
#pragma once

#include <cstdint>

namespace pla {

// Packed as 8 little-endian bytes, and read as 4: the device compares and multiplies those in one instruction.
using Int __attribute__((aligned(8))) = int32_t;

enum DType : int32_t { kBFloat16, kFloat16, kFloat32, kInt32, kInt64, kBool };

// Strides count elements. An absent tensor has null data.
template <int kRank>
struct View {
  void* data;
  alignas(8) DType dtype;
  int64_t stride[kRank];
};

// Where states live: sequence n uses row slots[n] of the pool (row n without slots), if it is in [first, stop).
struct Rows {
  View<4> pool;   // [slots, HV, V, K]
  View<2> slots;  // [N, 1], or [N, C] for checkpoints
  Int first, stop;
};

enum GateKind : int32_t { kActivated, kSoftplus, kBounded };

struct Gate {
  View<1> a_log;    // [HV]
  View<2> dt_bias;  // [HV, K], with stride 0 on K for GDN
  alignas(8) GateKind kind;
  double lower_bound, softplus_beta, softplus_threshold, beta_scale;
};

}  // namespace pla
