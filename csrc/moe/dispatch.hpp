// The permutation around a grouped GEMM, which needs its rows sorted by expert. A pair is
// a token with one of its top_k experts.
#pragma once

#include "xe/xe.hpp"

namespace arc {
using namespace xe;

// Finds the sorted row of every token-expert pair, with a counting sort, and cuts each expert's
// rows into blocks for the grouped GEMM. Each work-group takes one expert. It counts the pairs of
// the lower experts itself, so none waits for another.
//
// An expert whose rows start at r has the blocks from r / block_rows + expert on. That leaves it
// enough of them whatever the lower experts' counts are, and at most one that is empty.
template <class C>
struct SortByExpert {
  Out<i32> rows;     // [pairs]: the sorted row of each, or -1
  Out<i32> tokens;   // [pairs]: the token of each sorted row
  Out<i32> blocks;   // [pairs / block_rows + experts, 4]: expert, first row, rows, and padding
  In<i32> topk_ids;  // [pairs]; negative for an expert on another rank
  i32 pairs;
  i32 top_k;
  i32 block_rows;

  static constexpr int kLocalBytes = 2 * kReduceBytes + C::kThreads * 4;
  static constexpr int kBatch = 8;  // loads that a thread has in flight

  // Calls visit(pair, its expert) for this thread's pairs. Past the end, the expert is no one's.
  template <class Visit>
  XE_FN void for_own_pairs(Visit visit) const {
    for (int first = thread_id(); first < pairs; first += kBatch * thread_count()) {
      int ids[kBatch];
      XE_UNROLL for (int i = 0; i < kBatch; ++i) {
        ids[i] = topk_ids[min(first + i * thread_count(), pairs - 1)];
      }
      XE_UNROLL for (int i = 0; i < kBatch; ++i) {
        const int pair = first + i * thread_count();
        visit(pair, pair < pairs ? ids[i] : group_count());
      }
    }
  }

  XE_FN void run(Local<u8> local) const {
    const int expert = group_id();
    const auto lower_sums = reinterpret_cast<Local<i32>>(local);
    const auto own_sums = lower_sums + kMaxSubgroups, counts = own_sums + kMaxSubgroups;
    int lower = 0, own = 0;
    for_own_pairs([&](int, int id) { lower += id < expert, own += id == expert; });
    counts[thread_id()] = own;
    // These sums are exact below 2^24 pairs.
    const int lower_sum = subgroup_sum(f32(lower)), own_sum = subgroup_sum(f32(own));
    if (lane() == 0) lower_sums[subgroup_id()] = lower_sum, own_sums[subgroup_id()] = own_sum;
    barrier();
    u32 first = 0, count = 0, before = 0;
    for (int s = 0; s < subgroup_count(); ++s) {
      first += lower_sums[s], count += own_sums[s];
      before += s < subgroup_id() ? own_sums[s] : 0;
    }

    // The rows before expert 0's are those of other ranks, and it marks their blocks as empty.
    const int first_block = first / block_rows + expert;
    const int last_block = (first + count) / block_rows + expert;
    for (int b = (expert ? first_block : 0) + thread_id(); b <= last_block; b += thread_count()) {
      const int done = (b - first_block) * block_rows;
      const int height = done < 0 ? 0 : max(min(int(count) - done, block_rows), 0);
      store_words(blocks + 4 * b, {{u32(expert), first + done, u32(height), 0}});
    }

    if (own == 0 && expert > 0) return;
    int row = first + before;
    for (int l = 0; l < lane(); ++l) row += counts[thread_id() - lane() + l];
    for_own_pairs([&](int pair, int id) {
      if (id == expert) tokens[row] = u32(pair) / top_k, rows[pair] = row++;
      else if (id < 0 && expert == 0) rows[pair] = -1;
    });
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
