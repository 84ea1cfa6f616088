// The activation of an MLP that has no gate projection, as in Nemotron.
#pragma once

#include "xe/xe.hpp"

namespace arc {
using namespace xe;

// A comparison rather than max, so that NaN propagates.
XE_FN f32 relu_squared(f32 x) { return x < 0.f ? 0.f : x * x; }

// Each thread takes eight consecutive values.
template <class C>
struct ReluSquared {
  using T = typename C::T;

  Out<T> out;  // [count], 16-byte aligned; it may be x
  In<T> x;     // [count], 16-byte aligned
  i64 count;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const i64 first = 8 * (i64(group_id()) * thread_count() + thread_id());
    if (first + 8 > count) {
      for (i64 i = first; i < count; ++i) out[i] = from_float<T>(relu_squared(to_float(x[i])));
      return;
    }
    f32 values[8];
    load_floats(values, x + first);
    XE_UNROLL for (f32& value : values) value = relu_squared(value);
    store_floats(out + first, values);
  }
};

}  // namespace arc
