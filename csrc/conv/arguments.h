// What the packed convolution's launcher is called with.
#pragma once

#include "common/arguments.h"

namespace pla {

struct ConvArguments {
  View<2> x, out;             // [T, C]
  View<2> weight;             // [C, 4]
  View<1> bias;               // [C]
  View<1> cu_seqlens;         // [N + 1]
  View<1> has_initial_state;  // [N]
  Rows state;                 // its pool is [slots, C, 3]
  Int tokens, sequences, channels;
  Int out_is_aligned;  // as x is, so that it takes 16-byte stores
};

}  // namespace pla
