// The online softmax of the queries of one tile.
#pragma once

#include "attention/splits.hpp"

namespace arc {

// Each column keeps its largest score so far, and relative to that score the sum of its
// exponentials and the weighted sum of the values.
template <int kDimTiles>
struct SoftmaxState {
  f32 max_score[kLaneColumns];  // in base-2 exponent units
  f32 exp_sum[kLaneColumns];    // this lane's part; column_sum() completes it
  Accumulator<8> acc[kDimTiles];

  XE_FN SoftmaxState() : exp_sum{}, acc{} {
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) max_score[c] = kNoScore;
  }

  // Replaces the scores with their exponentials, and rescales the state if the maximum has grown.
  // `to_exponent` is the softmax scale times log2(e), and must be positive.
  template <bool kAlwaysRescale = false, int kKeyTiles>
  XE_FN void update(Accumulator<8> (&scores)[kKeyTiles], f32 to_exponent) {
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
      f32 new_max = -kInfinity;
      XE_UNROLL for (int t = 0; t < kKeyTiles; ++t) {
        XE_UNROLL for (int r = 0; r < kLaneRows; ++r) {
          new_max = xe::fmax(new_max, scores[t].value[c][r]);
        }
      }
      new_max = xe::fmax(column_max(new_max) * to_exponent, max_score[c]);
      // After the first few steps a new maximum is rare, and rescaling is the costliest part.
      if (kAlwaysRescale || subgroup_any(new_max > max_score[c])) {
        const f32 rescale = fast_exp2(max_score[c] - new_max);
        max_score[c] = new_max;
        exp_sum[c] *= rescale;
        XE_UNROLL for (int d = 0; d < kDimTiles; ++d) {
          XE_UNROLL for (int r = 0; r < kLaneRows; ++r) acc[d].value[c][r] *= rescale;
        }
      }
    }
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
      XE_UNROLL for (int t = 0; t < kKeyTiles; ++t) {
        XE_UNROLL for (int r = 0; r < kLaneRows; ++r) {
          f32& score = scores[t].value[c][r];
          score = fast_exp2(score * to_exponent - max_score[c]);
          exp_sum[c] += score;
        }
      }
    }
  }
};

// Returns the reciprocal of the softmax's denominator. An attention sink joins the denominator
// here, so it counts once, after all splits are merged.
XE_FN f32 normalizer(f32 max_score, f32 exp_sum, In<f32> sinks, int head) {
  if (sinks) exp_sum += fast_exp2(sinks[head] * kLog2E - max_score);
  return fast_reciprocal(exp_sum);
}

}  // namespace arc
