// Rewrites GDN's and Lightning's K and Q as fp16, in place, once their products have been formed.
#pragma once

#include "prefill/operands.cuh"
#include "ptx/math.cuh"

namespace pla::prefill {

// A step is half a panel's row for each lane, and K and Q have eight each. The warps with fewer tiles of the triangles
// take more steps.
template <typename Element>
__device__ __forceinline__ void convert_rows(KeysAndQueries& tiles, const Coefficients& coefficients, int warp,
                                             bool queries) {
  // Where each warp's steps start and stop, a byte each.
  const uint32_t starts = queries ? 0x0b'07'03'00 : 0x05'02'00'00, stops = queries ? 0x10'0b'07'03 : 0x08'05'02'00;
  const uint32_t lane = ptx::opaque(lane_index()), stop = stops >> 8 * warp & 0xff;
  uint32_t step = starts >> 8 * warp & 0xff;
  if (step == stop) return;

  // The tiles are blocks of 32 rows: K's two and Q's two, for each panel. All of K comes first.
  const auto rows = [](uint32_t at) { return at / 4 % 4 * 32; };
  const auto offset = [&](uint32_t at) {
    return at / 2 % 2 * KeysAndQueries::kPanelStride + rows(at) * kRowBytes + (Panel::offset(lane, 0) ^ at % 2 * 64);
  };
  const auto piece = [&](uint32_t first, int i) -> uint4& {
    return *reinterpret_cast<uint4*>(reinterpret_cast<uint8_t*>(&tiles) + (first ^ 16 * i));
  };
  const auto shrink_of = [&](uint32_t at) { return coefficients.shrink[rows(at) + lane]; };

  // Each piece is read a step ahead.
  uint32_t current = offset(step);
  float next_shrink = shrink_of(step);
  uint4 pieces[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) pieces[i] = piece(current, i);
#pragma unroll 1
  for (bool more = true; more;) {
    more = ++step < stop;
    const uint32_t next = offset(step);
    const float shrink = next_shrink;
    next_shrink = shrink_of(step);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto convert = [&](uint32_t raw) {
        const float2 pair = unpack<Element>(raw);
        return pack<half>(pair.x * shrink, pair.y * shrink);
      };
      piece(current, i) = {convert(pieces[i].x), convert(pieces[i].y), convert(pieces[i].z), convert(pieces[i].w)};
      if (more) pieces[i] = piece(next, i);
    }
    current = next;
  }
}

}  // namespace pla::prefill
