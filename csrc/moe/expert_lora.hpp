// LoRA on the routed experts, where every token may have another adapter. A row is a token with one
// of its experts. Ranks are small, so both products are multiply-adds on a few rows at a time.
#pragma once

#include "xe/xe.hpp"

namespace arc {
using namespace xe;

// Up to kRows consecutive rows that share an expert. With the kernel's `blocks`, rows are in the
// order of SortByExpert and `item` numbers the parts of its blocks. Without, `item` is one pair.
template <int kRows>
struct AdaptedRows {
  int expert, first, count;
  int token[kRows];    // rows past the end repeat the last one
  int adapter[kRows];  // negative for none

  template <class Kernel>
  XE_FN AdaptedRows(const Kernel& k, u32 item) {
    if (k.blocks) {
      const u32 block = item / k.block_parts, done = (item - block * k.block_parts) * kRows;
      const Words fields = load_words(k.blocks + 4 * block);
      expert = fields.word[0], first = fields.word[1] + done;
      count = min(int(fields.word[2] - done), kRows);
    } else {
      expert = k.topk_ids[item], first = item, count = expert >= 0;
    }
    XE_UNROLL for (int r = 0; r < kRows; ++r) {
      token[r] = count <= 0 ? 0 : k.blocks ? k.tokens[row(r)] : item / k.top_k;
      const int own = k.lora_indices[token[r]];
      adapter[r] = r < count ? own : -1;
    }
  }

  XE_FN int row(int r) const { return first + min(r, count - 1); }

  // Calls visit(adapter) once for each adapter among the rows.
  template <class Visit>
  XE_FN void for_each_adapter(Visit visit) const {
    for (int last = -1;;) {
      u32 next = ~0u;
      XE_UNROLL for (const int own : adapter) next = own > last ? min(next, u32(own)) : next;
      if ((last = next) < 0) return;
      visit(last);
    }
  }
};

// Computes A x for each row that has an adapter, and leaves the other rows of `out` alone. A
// work-group takes kRanks ranks of one AdaptedRows, and its sub-groups split K.
template <class C>
struct ExpertLoraShrink {
  using T = typename C::T;

  Out<f32> out;          // [pairs, ranks]
  In<T> x;               // [tokens, k] if `by_token`, and otherwise [pairs, k]
  In<T> a;               // [adapters, experts, ranks, k]
  In<i64> lora_indices;  // [tokens]; negative for none
  In<i32> topk_ids;      // [pairs]; negative for an expert on another rank. Null with `blocks`
  In<i32> blocks;        // from SortByExpert, like the next; or null
  In<i32> tokens;
  i32 block_parts;
  i32 top_k;
  i32 experts;
  i32 by_token;
  i32 ranks;  // a multiple of kRanks
  i32 k;      // a multiple of 8

  static constexpr int kSums = C::kRows * C::kRanks;
  static constexpr int kLocalBytes = C::kMaxSplits * kSums * 4;

  XE_FN void run(Local<u8> local) const {
    const u32 parts = ranks / C::kRanks, item = group_id() / parts;
    const int first_rank = (group_id() - item * parts) * C::kRanks;
    const AdaptedRows<C::kRows> rows(*this, item);
    const auto partials = reinterpret_cast<Local<f32>>(local);
    rows.for_each_adapter([&](int adapter) {
      const In<T> weights = a + (i64(adapter * experts + rows.expert) * ranks + first_rank) * k;
      f32 sums[C::kRows][C::kRanks] = {};
      for (int i = 8 * thread_id(); i < k; i += 8 * thread_count()) {
        Words w[C::kRanks], v[C::kRows];
        XE_UNROLL for (int o = 0; o < C::kRanks; ++o) w[o] = load_words(weights + (o * k + i));
        XE_UNROLL for (int r = 0; r < C::kRows; ++r) {
          v[r] = load_words(x + i64(by_token ? rows.token[r] : rows.row(r)) * k + i);
        }
        XE_UNROLL for (int j = 0; j < 4; ++j) {
          XE_UNROLL for (int s = 0; s < kSums; ++s) {
            const u32 left = v[s / C::kRanks].word[j], right = w[s % C::kRanks].word[j];
            f32& sum = sums[s / C::kRanks][s % C::kRanks];
            sum += low_of<T>(left) * low_of<T>(right);
            sum += high_of<T>(left) * high_of<T>(right);
          }
        }
      }
      XE_UNROLL for (int s = 0; s < kSums; ++s) {
        const f32 sum = subgroup_sum(sums[s / C::kRanks][s % C::kRanks]);
        if (lane() == 0) partials[subgroup_id() * kSums + s] = sum;
      }
      barrier();
      XE_UNROLL for (int r = 0; r < C::kRows; ++r) {
        if (rows.adapter[r] != adapter || thread_id() >= C::kRanks) continue;
        f32 sum = 0.f;
        for (int s = 0; s < subgroup_count(); ++s) {
          sum += partials[s * kSums + r * C::kRanks + thread_id()];
        }
        out[i64(rows.first + r) * ranks + first_rank + thread_id()] = sum;
      }
      barrier();
    });
  }
};

// Adds B times the shrunk values to each row that has an adapter. With `weights`, it adds the
// weighted sum over a token's pairs to that token's row instead. A thread takes eight outputs.
template <class C>
struct ExpertLoraExpand {
  using T = typename C::T;

  Out<T> y;              // [halves, pairs, n]; with `weights`, [tokens, n]
  In<f32> shrunk;        // [pairs, halves, rank]
  In<T> b;               // [adapters, experts, halves, rank, n]
  In<f32> weights;       // [pairs], the router's; or null
  In<i64> lora_indices;  // see ExpertLoraShrink for this and the next six
  In<i32> topk_ids;
  In<i32> blocks;
  In<i32> tokens;
  i32 block_parts;
  i32 top_k;
  i32 experts;
  i32 pairs;
  i32 halves;  // two for a gate and an up projection
  i32 rank;    // a multiple of kRanks
  i32 n;       // a multiple of 8

  static constexpr int kLocalBytes = 0;

  template <int kRows>
  XE_FN void add_product(f32 (&sums)[kRows][8], const AdaptedRows<kRows>& rows, int adapter,
                         int half, int column, f32 factor) const {
    const In<T> own =
        b + (i64(adapter * experts + rows.expert) * halves + half) * rank * n + column;
    for (int i = 0; i < rank; i += C::kRanks) {
      XE_UNROLL for (int o = 0; o < C::kRanks; ++o) {
        f32 w[8];
        load_floats(w, own + (i + o) * n);
        XE_UNROLL for (int r = 0; r < kRows; ++r) {
          const f32 value = factor * shrunk[(i64(rows.row(r)) * halves + half) * rank + i + o];
          XE_UNROLL for (int j = 0; j < 8; ++j) sums[r][j] += value * w[j];
        }
      }
    }
  }

  static XE_FN void add_to(Out<T> to, const f32 (&sums)[8]) {
    f32 values[8];
    load_floats(values, In<T>(to));
    XE_UNROLL for (int j = 0; j < 8; ++j) values[j] += sums[j];
    store_floats(to, values);
  }

  XE_FN void run(Local<u8>) const {
    const u32 strips = ceil_div(n, 8 * thread_count()), part = group_id() / strips;
    const u32 item = part / halves, half = part - item * halves;
    const int column = 8 * ((group_id() - part * strips) * thread_count() + thread_id());
    if (column >= n) return;
    if (weights) {
      if (lora_indices[item] < 0) return;
      f32 sums[1][8] = {};
      for (u32 pair = item * top_k; pair < (item + 1) * top_k; ++pair) {
        const AdaptedRows<1> one(*this, pair);
        if (one.count) add_product(sums, one, one.adapter[0], 0, column, weights[pair]);
      }
      add_to(y + i64(item) * n + column, sums[0]);
      return;
    }
    const AdaptedRows<C::kRows> rows(*this, item);
    rows.for_each_adapter([&](int adapter) {
      f32 sums[C::kRows][8] = {};
      add_product(sums, rows, adapter, half, column, 1.f);
      XE_UNROLL for (int r = 0; r < C::kRows; ++r) {
        const i64 row = i64(half) * pairs + rows.first + r;
        if (rows.adapter[r] == adapter) add_to(y + row * n + column, sums[r]);
      }
    });
  }
};

}  // namespace arc
