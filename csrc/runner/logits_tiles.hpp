// The sampler's view of a row of logits: tiles of 256 tokens, each with a summary. One pass of the
// whole card writes the summaries. Later kernels then read only the tiles that can matter to them.
#pragma once

#include "xe/atomics.hpp"

namespace arc {
using namespace xe;

inline constexpr int kTileTokens = 256;
inline constexpr int kRun = 8;  // consecutive tokens that a thread loads at once

// Logits are compared by their sort_key(). This is the key just above that of minus infinity.
inline constexpr i32 kLowestFiniteKey = -0x7f800000;
inline constexpr i32 kHighestKey = 0x7fffffff;

XE_FN f32 value_of(i32 key) { return bit_cast<f32>(key ^ (key >> 31 & 0x7fffffff)); }

struct TileSummary {
  i32 top;     // the key of the largest logit
  i32 score;   // the key of the largest logit plus noise, or kHighestKey if it was not sought
  i32 winner;  // the first token that has that score, or -1 if it was not sought
  i32 nans;
  f32 mass;  // the sum of exp(logit - largest logit)
};

template <class T>
XE_FN bool is_wide(In<T> row, int first, int length) {
  return (reinterpret_cast<u64>(row) & 15) == 0 && first + kRun <= length;
}

// Loads a run of 32-bit values. Those past the row's `length` are `padding`.
template <class T>
XE_FN void load_run(T (&values)[kRun], In<T> row, int first, int length, T padding) {
  if (is_wide<T>(row, first, length)) {
    const Words halves[] = {load_words(row + first), load_words(row + first + 4)};
    XE_UNROLL for (int i = 0; i < kRun; ++i) values[i] = bit_cast<T>(halves[i / 4].word[i % 4]);
  } else {
    XE_UNROLL for (int i = 0; i < kRun; ++i) {
      const T value = row[min(first + i, length - 1)];
      values[i] = first + i < length ? value : padding;
    }
  }
}

// Loads a run of logits. Those past the vocabulary are minus infinity.
template <class T>
XE_FN void load_logits(f32 (&values)[kRun], In<T> row, int first, int vocabulary) {
  if constexpr (kSame<T, f32>) {
    load_run<f32>(values, row, first, vocabulary, -kInfinity);
  } else if (is_wide<T>(row, first, vocabulary)) {
    load_floats(values, row + first);
  } else {
    XE_UNROLL for (int i = 0; i < kRun; ++i) {
      const f32 value = to_float(row[min(first + i, vocabulary - 1)]);
      values[i] = first + i < vocabulary ? value : -kInfinity;
    }
  }
}

XE_FN void store_logits(Out<f32> row, int first, int vocabulary, const f32 (&values)[kRun]) {
  if (is_wide<f32>(row, first, vocabulary)) {
    Words halves[2];
    XE_UNROLL for (int i = 0; i < kRun; ++i) halves[i / 4].word[i % 4] = bit_cast<u32>(values[i]);
    store_words(row + first, halves[0]);
    store_words(row + first + 4, halves[1]);
  } else {
    XE_UNROLL for (int i = 0; i < kRun; ++i) {
      if (first + i < vocabulary) row[first + i] = values[i];
    }
  }
}

// The local memory of a TiledRow.
struct TileList {
  static constexpr int kCapacity = 1024;

  u8 reduction[kReduceBytes];
  u32 count;
  i32 tiles[kCapacity];
};

// A row of logits with its summaries. Every thread of a work-group calls each method.
template <class T>
struct TiledRow {
  In<T> logits;
  In<TileSummary> summaries;
  int vocabulary, tiles;
  Local<TileList> list;
  int begin, end;  // the tiles that for_each_token() looks at

  XE_FN TiledRow(In<T> row_logits, In<void> all_summaries, int row, int tokens,
                 Local<TileList> local)
      : logits(row_logits), vocabulary(tokens), tiles(ceil_div(tokens, kTileTokens)), list(local) {
    summaries = static_cast<In<TileSummary>>(all_summaries) + i64(row) * tiles;
    begin = 0, end = tiles;
  }

  // Leaves this work-group one of `parts` equal shares of the tiles.
  XE_FN void share(int part, int parts) {
    const int span = ceil_div(tiles, parts);
    begin = part * span, end = min(begin + span, tiles);
  }

  XE_FN Local<u8> reduction() const { return list->reduction; }

  template <class Visit>
  XE_FN void for_each_tile(Visit visit) const {
    for (int tile = thread_id(); tile < tiles; tile += thread_count()) visit(tile);
  }

  // Returns the key of the row's largest logit.
  XE_FN i32 top() const {
    i32 key = kLowestKey;
    for_each_tile([&](int tile) { key = max(key, i32(summaries[tile].top)); });
    return group_max(key, reduction());
  }

  // Calls visit(token, logit) for the tiles that are `wanted`, padding included, in no fixed order.
  // Listing the tiles first keeps all threads busy, however few and scattered the tiles are.
  template <class Wanted, class Visit>
  XE_FN void for_each_token(Wanted wanted, Visit visit) const {
    constexpr u32 kRuns = kTileTokens / kRun;
    for (int from = begin; from < end; from += TileList::kCapacity) {
      if (thread_id() == 0) list->count = 0;
      barrier();
      const int to = min(from + TileList::kCapacity, end);
      for (int tile = from + thread_id(); tile < to; tile += thread_count()) {
        if (wanted(tile)) list->tiles[local_fetch_add(&list->count, 1)] = tile;
      }
      barrier();
      for (u32 run = thread_id(), runs = list->count * kRuns; run < runs; run += thread_count()) {
        const int first = list->tiles[run / kRuns] * kTileTokens + run % kRuns * kRun;
        f32 values[kRun];
        load_logits<T>(values, logits, first, vocabulary);
        XE_UNROLL for (int i = 0; i < kRun; ++i) visit(first + i, values[i]);
      }
      barrier();
    }
  }
};

}  // namespace arc
