// The size of a head's state in a pool.
#pragma once

namespace pla {

constexpr int kHeadDim = 128;  // K and V

}  // namespace pla
