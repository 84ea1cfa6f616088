// Online softmax for the queries of one tile: each column keeps its largest score so far, the sum
// of its weights and the weighted sum of values, both relative to that score.
#pragma once

#include "attention/splits.hpp"

namespace arc {

template <int kDimTiles>
struct SoftmaxState {
  f32 peak[kLaneColumns];   // in base-2 exponent units
  f32 total[kLaneColumns];  // this lane's part; column_sum() completes it
  Accumulator<8> weighted[kDimTiles];

  XE_FN SoftmaxState() : total{}, weighted{} {
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) peak[c] = kNoScore;
  }

  // Turns scores into weights, in place. `to_exponent` is positive.
  template <int kKeyTiles>
  XE_FN void absorb(Accumulator<8> (&scores)[kKeyTiles], f32 to_exponent) {
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
      f32 top = -kInfinity;
      XE_UNROLL for (int t = 0; t < kKeyTiles; ++t) {
        XE_UNROLL for (int r = 0; r < kLaneRows; ++r) top = xe::fmax(top, scores[t].value[c][r]);
      }
      top = xe::fmax(column_max(top) * to_exponent, peak[c]);
      // After the first few steps a new peak is rare, and rescaling is the dearest part.
      if (subgroup_any(top > peak[c])) {
        const f32 shrink = fast_exp2(peak[c] - top);
        peak[c] = top;
        total[c] *= shrink;
        XE_UNROLL for (int d = 0; d < kDimTiles; ++d) {
          XE_UNROLL for (int r = 0; r < kLaneRows; ++r) weighted[d].value[c][r] *= shrink;
        }
      }
    }
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
      XE_UNROLL for (int t = 0; t < kKeyTiles; ++t) {
        XE_UNROLL for (int r = 0; r < kLaneRows; ++r) {
          f32& score = scores[t].value[c][r];
          score = fast_exp2(score * to_exponent - peak[c]);
          total[c] += score;
        }
      }
    }
  }
};

// What turns a weighted sum into the output. A sink joins the denominator here, once, after all
// splits are merged.
XE_FN f32 normalizer(f32 peak, f32 total, In<f32> sinks, int head) {
  if (sinks) total += fast_exp2(sinks[head] * kLog2E - peak);
  return 1.f / total;
}

}  // namespace arc
