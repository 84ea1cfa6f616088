// The partial results of split-KV decode, and how they are merged.
#pragma once

#include "attention/softmax_state.hpp"

namespace arc {

// Four dimensions of one query's output, merged from partial results by the online softmax's rule.
// A partial result is the unnormalized output, the largest score, the sum of the exponentials, and
// two floats of padding.
struct MergedOutput {
  f32 max_score, exp_sum, acc[4];

  XE_FN MergedOutput() : max_score(kNoScore), exp_sum(0.f) {
    XE_UNROLL for (int j = 0; j < 4; ++j) acc[j] = 0.f;
  }

  // Merges every `stride`-th result of [first, end). Each has `width` floats of output, and this
  // thread takes those from `dim` on. load(i) gives the four floats from the i-th on. Results are
  // merged kBatch at a time, so that their loads and their exponentials overlap.
  template <int kBatch, class Load>
  XE_FN void merge(Load load, int first, int stride, int end, u32 width, u32 dim) {
    _Pragma("unroll 1") for (; first < end; first += kBatch * stride) {
      f32 max_scores[kBatch], exp_sums[kBatch], values[kBatch][4], new_max = max_score;
      XE_UNROLL for (int i = 0; i < kBatch; ++i) {
        const u32 result = min(first + i * stride, end - 1) * (width + 4);
        const Words totals = load(result + width), output = load(result + dim);
        max_scores[i] = bit_cast<f32>(totals.word[0]), exp_sums[i] = bit_cast<f32>(totals.word[1]);
        XE_UNROLL for (int j = 0; j < 4; ++j) values[i][j] = bit_cast<f32>(output.word[j]);
        new_max = xe::fmax(new_max, max_scores[i]);
      }
      const f32 rescale = fast_exp2(max_score - new_max);
      max_score = new_max, exp_sum *= rescale;
      XE_UNROLL for (int j = 0; j < 4; ++j) acc[j] *= rescale;
      XE_UNROLL for (int i = 0; i < kBatch; ++i) {
        const f32 weight = first + i * stride < end ? fast_exp2(max_scores[i] - max_score) : 0.f;
        exp_sum += weight * exp_sums[i];
        XE_UNROLL for (int j = 0; j < 4; ++j) acc[j] += weight * values[i][j];
      }
    }
  }

  // Stores the normalized output, times the sigmoid of `gates` if it is `gated`.
  template <class T>
  XE_FN void store(Out<T> to, In<f32> sinks, int head, bool gated, const T (&gates)[4]) {
    const f32 factor = normalizer(max_score, exp_sum, sinks, head);
    XE_UNROLL for (int j = 0; j < 4; ++j) {
      acc[j] *= factor;
      if (gated) acc[j] *= sigmoid(to_float(gates[j]));
    }
    store_floats(to, acc);
  }
};

// Loads a kernel's four output gates from `dim` on, if it has gates.
template <class Kernel, class T>
XE_FN void load_gates(T (&gates)[4], const Kernel& k, int token, int head, int dim) {
  if (!k.gates) return;
  const In<T> from = k.gates + token * k.gate_token_stride + head * k.gate_head_stride + dim;
  XE_UNROLL for (int j = 0; j < 4; ++j) gates[j] = from[j];
}

}  // namespace arc
