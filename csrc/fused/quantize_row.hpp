// Symmetric int8 quantization of one row of activations by a whole work-group.
#pragma once

#include "xe/xe.hpp"

namespace arc {
using namespace xe;

XE_FN f32 magnitude(f32 x) { return xe::fmax(x, -x); }

// Clamps x and rounds it to nearest, ties to even. Adding 1.5 * 2^23 does the rounding, because the
// sum has no bits left for a fraction.
XE_FN f32 nearest_within(f32 x, f32 low, f32 high) {
  return (min(max(x, low), high) + 0x1.8p23f) - 0x1.8p23f;
}

// Quantizes row [k] into out [padded_k]. The scale is NaN if the row is not finite. Thread t reads
// only the runs of eight values that start at 8 * (t + i * thread_count()), so a caller that wrote
// the row in the same pattern needs no barrier.
template <class T>
XE_FN void quantize_row(Out<i8> out, Out<f32> scale_out, In<T> row, int k, int padded_k,
                        f32 fixed_scale, Local<u8> local) {
  f32 values[8], amax = 0.f;
  for (int i = 8 * thread_id(); i < k; i += 8 * thread_count()) {
    load_floats(values, row + i);
    XE_UNROLL for (const f32 v : values) amax = xe::fmax(amax, v == v ? magnitude(v) : kInfinity);
  }
  amax = group_max(amax, local);
  const f32 scale = fixed_scale > 0.f ? fixed_scale : amax / 127.f;
  const f32 inverse = scale > 0.f ? 1.f / scale : 0.f;
  if (thread_id() == 0) *scale_out = scale + 0.f * amax;
  const auto to = reinterpret_cast<Out<u32>>(out);
  for (int i = 8 * thread_id(); i < padded_k; i += 8 * thread_count()) {
    u32 words[2] = {};
    if (i < k && amax < kInfinity) {
      load_floats(values, row + i);
      XE_UNROLL for (int j = 0; j < 8; ++j) {
        const i32 code = nearest_within(values[j] * inverse, -128.f, 127.f);
        words[j / 4] |= u32(code & 0xff) << (j % 4 * 8);
      }
    }
    to[i / 4] = words[0];
    to[i / 4 + 1] = words[1];
  }
}

}  // namespace arc
