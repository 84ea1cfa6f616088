// The layers that DFlash2 adds to DFlash, which drafts a block of tokens in one pass.
#pragma once

#include "xe/xe.hpp"

namespace arc {
using namespace xe;

// A causal convolution along the tokens of each block. A tap's weight is its channel's own, plus a
// term that the token computes for each group of channels. Each thread takes one value.
template <class C>
struct BlockConvolution {
  using T = typename C::T;

  Out<T> out;     // [rows, channels], contiguous
  In<T> x;        // [rows, channels], contiguous
  In<T> weights;  // [taps, channels], contiguous
  In<T> terms;    // [rows, taps, groups], contiguous within a row
  i64 terms_stride;
  i32 channels;
  i32 group_size;
  i32 groups;
  i32 taps;
  i32 block;
  i32 groups_per_row;  // work-groups

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const u32 row = u32(group_id()) / groups_per_row;
    const u32 channel = (group_id() - row * groups_per_row) * thread_count() + thread_id();
    if (channel >= channels) return;
    const In<T> own = terms + row * terms_stride + channel / group_size;
    const int reach = min(taps, int(row % block) + 1);
    f32 sum = 0.f;
    for (int tap = 0; tap < reach; ++tap) {
      const f32 weight = to_float(weights[tap * channels + channel]) + to_float(own[tap * groups]);
      sum += weight * to_float(x[i64(row - tap) * channels + channel]);
    }
    out[i64(row) * channels + channel] = from_float<T>(sum);
  }
};

// Scores each candidate of a draft after each candidate of the draft before it: the candidate's
// logit, plus the sum over r of before[earlier, r] * hidden[r] * after[candidate, r]. The first
// draft follows the row's anchor. Each work-group takes one earlier candidate of one draft, and its
// sub-groups share out the candidates.
template <class C>
struct ScoreEdges {
  using T = typename C::T;

  Out<f32> scores;     // [rows, drafts, width, width]
  In<T> before;        // [vocabulary, rank]
  In<T> after;         // [vocabulary, rank]
  In<i64> candidates;  // [rows, drafts, width]
  In<f32> logits;      // [rows, drafts, width]
  In<T> hidden;        // [rows, drafts, rank]
  In<i32> anchors;     // [rows]
  i64 anchors_stride;
  i32 vocabulary;
  i32 rank;
  i32 drafts;
  i32 width;

  static constexpr int kLocalBytes = 0;

  // An anchor may be an image's placeholder, which lies past the drafter's vocabulary.
  XE_FN In<T> code_of(In<T> book, int token) const {
    return book + i64(min(max(token, 0), vocabulary - 1)) * rank;
  }

  XE_FN void run(Local<u8>) const {
    const u32 draft = u32(group_id()) / width, row = draft / drafts;
    const int earlier =
        draft == row * drafts ? anchors[row * anchors_stride] : candidates[group_id() - width];
    const In<T> first = code_of(before, earlier), state = hidden + i64(draft) * rank;
    for (int i = subgroup_id(); i < width; i += subgroup_count()) {
      const In<T> second = code_of(after, candidates[draft * width + i]);
      f32 sum = 0.f;
      for (int r = lane(); r < rank; r += kSubgroupSize) {
        sum += to_float(first[r]) * to_float(state[r]) * to_float(second[r]);
      }
      sum = subgroup_sum(sum);
      if (lane() == 0) scores[i64(group_id()) * width + i] = logits[draft * width + i] + sum;
    }
  }
};

}  // namespace arc
