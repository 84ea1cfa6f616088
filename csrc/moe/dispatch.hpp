// The permutation around a grouped GEMM, which needs its rows sorted by expert and then by token. A
// pair is a token with one of its top_k experts.
#pragma once

#include "xe/xe.hpp"

namespace arc {
using namespace xe;

// Finds the sorted row of every token-expert pair, with a counting sort. Each work-group takes one
// expert, and each of its threads a span of the pairs. Every work-group counts the pairs of the
// lower experts itself, so none waits for another.
template <class C>
struct SortByExpert {
  Out<i32> rows;        // [pairs]: the sorted row of each, or -1
  Out<i32> first_rows;  // [experts + 1]: where each expert's rows start
  In<i32> topk_ids;     // [pairs]; negative for an expert on another rank
  i32 pairs;

  static constexpr int kLocalBytes = kReduceBytes + C::kThreads * 4;

  XE_FN void run(Local<u8> local) const {
    const int expert = group_id(), span = ceil_div(pairs, thread_count());
    const int begin = min(thread_id() * span, pairs), end = min(begin + span, pairs);
    const auto counts = reinterpret_cast<Local<i32>>(local + kReduceBytes);
    int lower = 0, own = 0;
    for (int i = begin; i < end; ++i) lower += topk_ids[i] < expert, own += topk_ids[i] == expert;
    counts[thread_id()] = own;
    const int first = group_sum(lower, local);  // exact below 2^24 pairs
    if (thread_id() == 0) {
      first_rows[expert] = first;
      if (expert + 1 == group_count()) first_rows[expert + 1] = pairs;
    }
    for (int i = begin; i < end && expert == 0; ++i) {
      if (topk_ids[i] < 0) rows[i] = -1;  // the expert is on another rank
    }
    if (own == 0) return;
    int row = first;
    for (int thread = 0; thread < thread_id(); ++thread) row += counts[thread];
    for (int i = begin; i < end; ++i) {
      if (topk_ids[i] == expert) rows[i] = row++;
    }
  }
};

// Copies each token's activations to the sorted rows of its pairs. Each work-group takes one pair.
template <class C>
struct GatherRows {
  Out<u32> out;  // [pairs, words]
  In<u32> x;     // [tokens, words]
  In<i32> rows;  // [pairs], from SortByExpert
  i32 top_k;
  i32 words;  // a multiple of 4

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    if (rows[group_id()] < 0) return;
    const In<u32> from = x + i64(u32(group_id()) / top_k) * words;
    const Out<u32> to = out + i64(rows[group_id()]) * words;
    for (int i = 4 * thread_id(); i < words; i += 4 * thread_count()) {
      store_words(to + i, load_words(from + i));
    }
  }
};

// Adds up the sorted rows of each token, weighted by the router, and the shared experts' output.
// Each work-group takes one token.
template <class C>
struct CombineExperts {
  using T = typename C::T;

  Out<T> out;         // [tokens, width]
  In<T> sorted;       // [pairs, width]
  In<T> addend;       // [tokens, width]: the shared experts' output, or null
  In<T> shared_gate;  // [tokens]: logits whose sigmoid multiplies the addend, or null
  In<i32> rows;       // [pairs], from SortByExpert
  In<f32> weights;    // [pairs]: the router's
  i32 top_k;
  i32 width;  // a multiple of 8
  f32 addend_scale;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const i64 start = i64(group_id()) * width;
    const f32 gate = shared_gate ? sigmoid(to_float(shared_gate[group_id()])) : 1.f;
    for (int i = 8 * thread_id(); i < width; i += 8 * thread_count()) {
      f32 sums[8] = {};
      const auto add = [&](In<T> from, f32 weight) {
        f32 values[8];
        load_floats(values, from + i);
        XE_UNROLL for (int j = 0; j < 8; ++j) sums[j] += weight * values[j];
      };
      for (int pair = group_id() * top_k; pair < (group_id() + 1) * top_k; ++pair) {
        if (rows[pair] >= 0) add(sorted + i64(rows[pair]) * width, weights[pair]);
      }
      if (addend) add(addend + start, gate * addend_scale);
      store_floats(out + start + i, sums);
    }
  }
};

}  // namespace arc
