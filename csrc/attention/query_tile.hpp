// What attention does with each tile of queries, apart from the two GEMMs and the softmax.
#pragma once

#include "attention/softmax_state.hpp"
#include "xe/divide.hpp"

namespace arc {

struct Query {
  int token, head, position;
};

// The queries of one sequence that share a KV head. They are numbered as columns, heads fastest.
struct SharedQueries {
  int kv_head, first_token, first_position;
  int count;  // q_len * group
  int kv_len;
};

// The kTileColumns queries from `first` on. Columns past the end repeat the last one. `k` is the
// kernel, whose arguments are read by name.
template <class Kernel>
struct QueryTile {
  using T = typename Kernel::T;
  const Kernel& k;
  const SharedQueries& all;
  int first;

  XE_FN Query at(int column) const {
    column = min(first + column, all.count - 1);
    const int token = divide(column, k.by_group);
    return {all.first_token + token, all.kv_head * k.group + column - token * k.group,
            all.first_position + token};
  }

  // The range of keys that a query attends to.
  XE_FN int visible_begin(int position) const { return k.window > 0 ? position - k.window + 1 : 0; }
  XE_FN int visible_end(int position) const {
    return k.causal       ? position + 1
           : k.window > 0 ? min(all.kv_len, position + k.window)
                          : all.kv_len;
  }

  // Loads the dimensions from `first_dim` on, in the order that pair_at(step, r) gives. Past the
  // head's end they are zero with kZeroed, as a RegisterTile needs. An SlmTile has zeros itself.
  template <bool kZeroed, int kSteps, class Order>
  XE_FN void load(FragmentB<T> (&steps)[kSteps], int first_dim, Order pair_at) const {
    In<u32> row[kLaneColumns];
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
      const Query query = at(column_of(c));
      row[c] = reinterpret_cast<In<u32>>(k.queries + query.token * k.query_token_stride +
                                         query.head * k.query_head_stride);
    }
    PackedB pairs[kSteps];
    // Head sizes are multiples of 8, so the pairs come in whole fours.
    const auto for_each = [&](auto visit) {
      XE_UNROLL for (int step = 0; step < kSteps; ++step) {
        XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
          XE_UNROLL for (int r = 0; r < kLaneRows; ++r) {
            const int pair = pair_at(step, r);
            visit(pairs[step].pair[c][r], c, first_dim + (pair & ~3) * 2, pair & 3);
          }
        }
      }
    };
    for_each([&](u32& word, int c, int dim, int i) {
      word = (row[c] + (min(dim, k.head_size - 8) >> 1))[i];
    });
    if (kZeroed && first_dim + 16 * kSteps > k.head_size) {
      for_each([&](u32& word, int, int dim, int) { word &= -u32(dim < k.head_size); });
    }
    XE_UNROLL for (int step = 0; step < kSteps; ++step) steps[step] = to_fragment_b<T>(pairs[step]);
  }

  // Applies the soft cap, ALiBi and, if `masked`, the mask to the scores of the keys from `key` on.
  // The scores stay unscaled, because the scale is folded into the exponential.
  template <int kKeyTiles>
  XE_FN void mask(Accumulator<8> (&scores)[kKeyTiles], int key, bool masked) const {
    const auto for_each = [&](auto visit) {
      XE_UNROLL for (int t = 0; t < kKeyTiles; ++t) {
        Accumulator<8> changed = scores[t];
        XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
          XE_UNROLL for (int r = 0; r < kLaneRows; ++r) {
            visit(changed.value[c][r], c, 8 * t + row_of(r));
          }
        }
        overwrite(scores[t], changed);
      }
    };
    if (k.soft_cap > 0.f) {
      const f32 to_tanh = k.scale * fast_reciprocal(k.soft_cap),
                from_tanh = k.soft_cap * fast_reciprocal(k.scale);
      for_each([&](f32& s, int, int) { s = from_tanh * fast_tanh(s * to_tanh); });
    }
    if (!masked && !k.alibi_slopes) return;
    Query query[kLaneColumns];
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) query[c] = at(opaque(column_of(c)));
    if (k.alibi_slopes) {
      const f32 unscale = fast_reciprocal(k.scale);
      for_each([&](f32& s, int c, int row) {
        const f32 distance = f32(key - query[c].position) + f32(row);
        s -= k.alibi_slopes[query[c].head] * unscale * xe::fmax(distance, -distance);
      });
    }
    for_each([&](f32& s, int c, int row) {
      const int begin = max(visible_begin(query[c].position) - key, 0);
      const int end = min(visible_end(query[c].position) - key, 8 * kKeyTiles);
      if (row < begin || row >= end) s = -kInfinity;
    });
  }
};

// Rounds sixteen values to T, and stores them in one access of 32 bytes.
template <class T>
XE_FN void store_sixteen(Out<T> to, const f32 (&low)[8], const f32 (&high)[8]) {
  typedef u32 Run __attribute__((vector_size(32), aligned(16)));
  Run words;
  XE_UNROLL for (int i = 0; i < 4; ++i) {
    words[i] = pack_pair<T>(low[2 * i], low[2 * i + 1]);
    words[4 + i] = pack_pair<T>(high[2 * i], high[2 * i + 1]);
  }
  *reinterpret_cast<Out<Run>>(to) = words;
}

// Stores the lane's column `c` of an output's dimensions from `first_dim` up to `size`, times
// `factor` and times the sigmoid of `gate`, if there is one.
// With kRun = 2, which needs a whole column in each lane, a store is 32 bytes instead of 16.
template <int kRun = 1, class V, class T, int kDimTiles>
XE_FN void store_output(Out<V> to, const Accumulator<8> (&acc)[kDimTiles], int c, int first_dim,
                        int size, f32 factor, In<T> gate) {
  XE_UNROLL for (int d = 0; d < kDimTiles; d += kRun) {
    if (first_dim + 8 * d >= size) break;
    f32 values[kRun][kLaneRows];
    XE_UNROLL for (int i = 0; i < kRun; ++i) {
      XE_UNROLL for (int r = 0; r < kLaneRows; ++r) values[i][r] = acc[d + i].value[c][r] * factor;
      if (gate && first_dim + 8 * (d + i) < size) {
        f32 logits[kLaneRows];
        load_floats(logits, gate + (first_dim + 8 * (d + i) + row_of(0)));
        XE_UNROLL for (int r = 0; r < kLaneRows; ++r) values[i][r] *= sigmoid(logits[r]);
      }
    }
    const Out<V> run = to + (first_dim + 8 * d + row_of(0));
    if constexpr (kRun == 2) {
      if (first_dim + 8 * d + 8 < size) {
        store_sixteen(run, values[0], values[1]);
        continue;
      }
    }
    store_floats(run, values[0]);
  }
}

}  // namespace arc
