// What the prefill launcher is called with.
#pragma once

#include "common/arguments.h"

namespace pla {

struct PrefillArguments {
  View<2> q, k;                  // [T, H, 128]
  View<2> v, out;                // [T, HV, 128]
  View<2> g, beta;               // [T, HV]
  View<1> cu_seqlens;            // [N + 1]
  View<1> has_initial_state;     // [N]
  Rows initial, final, checkpoint;
  View<2> checkpoint_positions;  // [N, C]
  Gate gate;
  Int tokens, sequences, heads, value_heads, checkpoint_entries;
  Int normalize_qk;
  double scale;
  Int multiprocessors;
};

}  // namespace pla
