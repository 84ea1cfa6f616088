// The online softmax of the queries of one tile.
#pragma once

#include "attention/splits.hpp"
#include "xe/hints.hpp"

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
  template <int kKeyTiles>
  XE_FN void update(Accumulator<8> (&scores)[kKeyTiles], f32 to_exponent) {
    raise_max(scores, to_exponent, 0.f);
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
      XE_UNROLL for (int t = 0; t < kKeyTiles; ++t) {
        XE_UNROLL for (f32& score : scores[t].value[c]) {
          score = weigh(score * to_exponent - max_score[c], c);
        }
      }
    }
  }

  // Rescales the state, unless no score's exponent exceeds its column's maximum by over `slack`.
  template <int kKeyTiles>
  XE_FN void raise_max(Accumulator<8> (&scores)[kKeyTiles], f32 to_exponent, f32 slack) {
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
      // Two chains of comparisons take half as long as one.
      f32 largest[2] = {scores[0].value[c][0], scores[0].value[c][1]};
      XE_UNROLL for (int i = 2; i < kKeyTiles * kLaneRows; ++i) {
        largest[i % 2] = xe::fmax(largest[i % 2], scores[i / kLaneRows].value[c][i % kLaneRows]);
      }
      const f32 new_max =
          xe::fmax(column_max(xe::fmax(largest[0], largest[1])) * to_exponent, max_score[c]);
      // Or the compiler would carry a second copy of the scores across the branch.
      XE_UNROLL for (int t = 0; t < kKeyTiles; ++t) overwrite(scores[t], scores[t]);
      // After the first few steps a new maximum is rare, and rescaling is the costliest part.
      if (subgroup_any(new_max > max_score[c] + slack)) {
        const f32 rescale = fast_exp2(max_score[c] - new_max);
        max_score[c] = new_max;
        exp_sum[c] *= rescale;
        XE_UNROLL for (int d = 0; d < kDimTiles; ++d) {
          Accumulator<8> scaled = acc[d];
          XE_UNROLL for (int r = 0; r < kLaneRows; ++r) scaled.value[c][r] *= rescale;
          overwrite(acc[d], scaled);
        }
      }
    }
  }

  // Returns 2^exponent, and adds it to the sum of column c.
  XE_FN f32 weigh(f32 exponent, int c) {
    const f32 weight = fast_exp2(exponent);
    exp_sum[c] += weight;
    return weight;
  }
};

// Returns the reciprocal of the softmax's denominator. An attention sink joins the denominator
// here, so it counts once, after all splits are merged.
XE_FN f32 normalizer(f32 max_score, f32 exp_sum, In<f32> sinks, int head) {
  if (sinks) exp_sum += fast_exp2(sinks[head] * kLog2E - max_score);
  return fast_reciprocal(exp_sum);
}

}  // namespace arc
