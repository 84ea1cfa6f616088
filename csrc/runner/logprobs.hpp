// The log-probabilities that a request gets with a token: its own, and those of the k likeliest.
#pragma once

#include "runner/truncation.hpp"

namespace arc {

// A row has 1 + `parts` work-groups. The first lists the tokens, and each of the others counts one
// part of the row towards the chosen token's rank.
template <class C>
struct TopLogprobs {
  using T = typename C::T;

  Out<i64> tokens;     // [rows, 1 + k]: the chosen one, then the likeliest; of equals, the lowest
  Out<f32> scores;     // [rows, 1 + k]
  Out<i64> ranks;      // [rows], zero at first: how many logits are at least the chosen one's
  In<T> logits;        // [rows, vocabulary]
  In<void> summaries;  // [rows, tiles] of TileSummary, with masses if `normalize`
  In<i64> chosen;      // [rows]
  i64 logits_stride;
  i32 vocabulary;
  i32 k;  // at most C::kMostTokens and the vocabulary
  i32 parts;
  i32 normalize;  // whether the scores are log-probabilities rather than logits

  struct Memory : SelectionMemory {
    i64 found[C::kMostTokens];
    u32 count;
  };
  static constexpr int kLocalBytes = sizeof(Memory);

  // A logit's key with an index below it. No two are equal, and a lower index comes first.
  static constexpr int kIndexBits = 23, kLastIndex = (1 << kIndexBits) - 1;
  static XE_FN i64 unique(i32 key, int index) {
    return i64(key) << kIndexBits | kLastIndex - index;
  }

  XE_FN f32 log_of_total_mass(const TiledRow<T>& row, f32 largest) const {
    f32 mass = 0.f;
    row.for_each_tile([&](int tile) {
      mass += row.summaries[tile].mass * xe::exp(value_of(row.summaries[tile].top) - largest);
    });
    return xe::log(group_sum(mass, row.reduction()));
  }

  // Leaves the unique keys of the k largest logits in memory->found, in no order.
  XE_FN void find_largest(const TiledRow<T>& row, i32 top, Local<Memory> memory) const {
    // They lie in the k tiles that have the largest maxima.
    const auto key_of_tile = [&](int tile) { return unique(row.summaries[tile].top, tile); };
    const i64 lowest = unique(kLowestFiniteKey - 1, kLastIndex), highest = unique(top, 0);
    RadixSelect<i64> tiles(&memory->histogram, lowest, k < row.tiles ? highest : lowest, k);
    tiles.run([&] { row.for_each_tile([&](int tile) { tiles.count(key_of_tile(tile)); }); });
    const auto wanted = [&](int tile) { return key_of_tile(tile) >= tiles.low; };

    RadixSelect<i64> select(&memory->histogram, tiles.low & ~i64(kLastIndex), highest, k);
    select.run([&] {
      row.for_each_token(
          wanted, [&](int token, f32 logit) { select.count(unique(sort_key(logit), token)); });
    });
    if (thread_id() == 0) memory->count = 0;
    row.for_each_token(wanted, [&](int token, f32 logit) {
      const i64 key = unique(sort_key(logit), token);
      if (key < select.low) return;
      const u32 place = local_fetch_add(&memory->count, 1);
      if (place < u32(k)) memory->found[place] = key;
    });
  }

  XE_FN void count_rank(const TiledRow<T>& row, f32 own, Out<i64> rank) const {
    const i32 key = sort_key(own);
    f32 count = 0.f;
    row.for_each_token([&](int tile) { return row.summaries[tile].top >= key; },
                       [&](int token, f32 logit) { count += logit >= own && token < vocabulary; });
    count = group_sum(count, row.reduction());
    if (thread_id() == 0 && count > 0.f) atomic_add(rank, i64(i32(count)));
  }

  XE_FN void run(Local<u8> local) const {
    const auto memory = reinterpret_cast<Local<Memory>>(local);
    const int index = u32(group_id()) / (1 + parts), part = group_id() - index * (1 + parts) - 1;
    TiledRow<T> row(logits + index * logits_stride, summaries, index, vocabulary, &memory->list);
    // A prompt's token may be a multimodal placeholder, which has no logit.
    const i64 token = chosen[index];
    const f32 own = u64(token) < u64(vocabulary) ? to_float(row.logits[token]) : -kInfinity;
    if (part >= 0) {
      row.share(part, parts);
      return count_rank(row, own, ranks + index);
    }

    const i32 top = row.top();
    const f32 largest = normalize ? value_of(top) : 0.f;
    const f32 log_mass = normalize ? log_of_total_mass(row, largest) : 0.f;
    const auto report = [&](int column, i64 which, f32 logit) {
      tokens[i64(index) * (1 + k) + column] = which;
      scores[i64(index) * (1 + k) + column] = logit - largest - log_mass;
    };
    if (thread_id() == 0) report(0, token, own);
    if (k == 0) return;
    find_largest(row, top, memory);
    for (int i = thread_id(); i < k; i += thread_count()) {
      const i64 key = memory->found[i];
      int larger = 0;
      for (int other = 0; other < k; ++other) larger += memory->found[other] > key;
      report(1 + larger, kLastIndex - (key & kLastIndex), value_of(key >> kIndexBits));
    }
  }
};

}  // namespace arc
