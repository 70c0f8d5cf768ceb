// How a run of updates is applied to a state at once: each key takes on the decays that came after it.
#pragma once

namespace pla {

// The product of one channel's decays, in two parts. Rounded to one, a slow decay would err the same way at every step.
struct Carry {
  float high = 1.0f, low = 0.0f;

  // Takes the entries from the last to the first. Returns the decayed key.
  __device__ __forceinline__ float take(float key, float decay) {
    const float carried_key = key * high, product = __fmul_rn(high, decay);
    low = fmaf(low, decay, fmaf(high, decay, -product));
    high = product;
    return carried_key;
  }
};

}  // namespace pla
