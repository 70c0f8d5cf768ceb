// What the prefill launcher is called with.
#pragma once

#include "common/arguments.h"

namespace pla {

struct PrefillArguments {
  View<2> q, k;               // [T, H, 128]
  View<2> v, out;             // [T, HV, 128]
  View<3> g;                  // [T, HV, 128], with stride 0 on an axis that the rule lacks
  View<2> beta;               // [T, HV]
  View<1> cu_seqlens;         // [N + 1]
  View<1> has_initial_state;  // [N]
  Rows initial, final, checkpoint;
  View<2> checkpoint_positions;  // [N, C]
  Gate gate;
  void* records;    // KDA's scratch with half_heads: [T / 64 + N, HV] of Record
  void* workspace;  // a Workspace, if the call may be planned
  Int tokens, sequences, heads, value_heads, checkpoint_entries;
  Int normalize_qk, batch_invariant;
  double scale;
  Int multiprocessors;
  Int half_heads;  // a block scans half a head
  Int team;        // value heads that a plan keeps in step
};

}  // namespace pla
