// What the launcher of verify and commit is called with. Verify's layer axes have one layer.
#pragma once

#include "common/arguments.h"

namespace pla {

// Request n uses row indices[n] (row n without them), if it is in [first, stop).
struct RowChoice {
  View<2> indices;  // [N, 1], or a column for each token
  Int first, stop;
};

// Absent if `counts` is.
struct Accepted {
  View<1> counts;  // [N]
  View<2> path;    // [N, P]
  Int limit;       // entries are below it
  Int most;        // of a count
};

// Absent if `rows` is empty.
struct Records {
  RowChoice rows;
  View<5> keys, values, decays;  // [layers, rows, HV, L, 128]; one decay for all channels has stride 0
  View<4> betas;                 // [layers, rows, HV, L]; absent if the records are updates
  Int normalize_keys;
  Int key_sharers;  // the value heads for each head of `keys`, which may have fewer than HV
};

// Verify's alone.
struct Drafts {
  Int tokens, window, heads, normalize_qk, decay_per_channel, update_state, start_columns;
  View<1> cu_seqlens, start_counts;
  View<2> parents;  // [N, window]
  View<3> q, k, v;  // [T, H or HV, 128]
  View<3> g;        // [T, HV, 128], with stride 0 on the axes that the rule lacks
  View<2> beta;     // [T, HV]; absent for Lightning
  View<3> out;      // [T, HV, 128]
  RowChoice save_rows;
  View<5> saves;  // [rows, window, HV, V, K]
  Gate gate;
  double scale;
  View<1> norm_weight;  // [128]; absent without a norm
  View<3> norm_gate;    // [T, HV, 128]
  double norm_eps;
  Int norm_silu;
};

// Commit's alone.
struct Tracking {
  RowChoice rows;
  View<1> steps, window_steps;  // [N]
};

struct ConvPart {
  View<2> weight;   // [channels, 4]
  View<1> bias;     // [channels]
  View<4> state;    // [layers, slots, channels, 3]
  View<5> windows;  // [layers, rows, steps, channels, 3]
};

// Absent if `channels` is 0.
struct Convolution {
  Int channels, steps;
  RowChoice window_rows;
  View<2> convolved;  // [T, channels] of fp32: verify's scratch
  ConvPart parts[3];  // of q, k and v. Commit has all channels in the first
};

struct SpeculativeArguments {
  Int is_commit, requests, layers, value_heads, pdl;
  RowChoice slots;
  View<5> state;  // [layers, slots, HV, V, K]; a commit of conv windows alone has none
  Accepted accepted;
  Records records;
  Drafts drafts;
  Tracking tracking;
  Convolution conv;
};

}  // namespace pla
