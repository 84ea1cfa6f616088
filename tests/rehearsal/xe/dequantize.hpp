// csrc/xe/dequantize.hpp in CUDA.
#pragma once

#include "xe/xe.hpp"

namespace xe {

inline constexpr bool kHasDequantizer = true, kHasByteDequantizer = false;
class ByteDequantizer;

template <class T>
class Dequantizer {
 public:
  Dequantizer() = default;
  XE_FN Dequantizer(const f32 (&zeros)[kLaneColumns], const f32 (&scales)[kLaneColumns]) {
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) zero[c] = zeros[c], scale[c] = scales[c];
  }

  XE_FN FragmentB<T> operator()(PackedB values) const {
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
      XE_UNROLL for (u32& pair : values.pair[c]) pair = dequantize_pair<T>(pair, zero[c], scale[c]);
    }
    return to_fragment_b<T>(values);
  }

 private:
  f32 zero[kLaneColumns], scale[kLaneColumns];
};

}  // namespace xe
