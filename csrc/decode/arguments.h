// What the decode launcher is called with.
#pragma once

#include "common/arguments.h"

namespace pla {

// Absent if capacity is 0.
struct Ring {
  View<4> keys, updates, decays;  // [slots, HV, L, 128]; one decay for all channels has stride 0
  View<2> fill;                   // [slots, HV]
  Int capacity;
  Int shares_keys;  // `keys` has H heads instead, and a group's fill counts are equal
};

// What the fused layer step adds. The norm is absent if its weight is.
struct LayerParts {
  View<2> conv_weight;    // [C, 4]
  int64_t conv_part_gap;  // elements that the weight skips between q and k, and between k and v; may be negative
  View<1> conv_bias;      // [C]
  View<3> conv_state;     // [slots, C, 3]
  View<1> norm_weight;    // [128]
  View<3> norm_gate;      // [N, HV, 128]
  double norm_eps;
  Int norm_silu;
};

struct DecodeArguments {
  Rows initial, final;
  View<3> q, k, v;  // [N, H or HV, 128]; for a layer step, before the convolution. A flush has none.
  View<3> g;        // [N, HV, 128], with stride 0 on the axes that the rule lacks
  View<2> beta;     // [N, HV]; absent for Lightning
  View<3> out;      // [N, HV, 128]
  Gate gate;
  Int requests, heads, value_heads, normalize_qk;
  double scale;
  Int warpgroups, depth, streaming, serial_heads, split_keys, bands, pdl, multiprocessors;
  Ring ring;
  LayerParts layer;
};

}  // namespace pla
