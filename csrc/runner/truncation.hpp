// Min-p, top-k and top-p. Together they give each row a threshold, the key of the lowest logit that
// may stay. All tokens that tie at it stay.
#pragma once

#include "runner/logits_tiles.hpp"
#include "runner/radix_select.hpp"

namespace arc {

struct SelectionMemory {
  Histogram histogram;
  TileList list;
};

// A select of 32-bit keys takes at most this many passes.
inline constexpr int kPasses = (32 + kDigitBits - 1) / kDigitBits;

// One row's settings, and the search for its threshold by a work-group.
struct Truncation {
  const TiledRow<f32>& row;
  Local<Histogram> histogram;
  int k;
  f32 p, min_p;

  XE_FN Truncation(const TiledRow<f32>& logits, Local<Histogram> local, i64 request, In<i32> top_k,
                   In<f32> top_p, In<f32> min_ps)
      : row(logits), histogram(local) {
    k = top_k ? top_k[request] : row.vocabulary;
    p = top_p ? top_p[request] : 1.f;
    min_p = min_ps ? min_ps[request] : 0.f;
  }

  XE_FN bool has_k() const { return k < row.vocabulary; }
  XE_FN bool has_p() const { return p < 1.f; }
  XE_FN bool cuts() const { return has_k() || has_p() || min_p != 0.f; }

  // Masked tokens are left out of every histogram, where they would all contend for one bin.
  XE_FN i32 by_min_p(i32 top) const {
    const i32 key = min_p != 0.f ? sort_key(value_of(top) + min(xe::log(min_p), 0.f)) : kLowestKey;
    return min(max(key, kLowestFiniteKey), top);
  }

  XE_FN i32 by_top_k(i32 lowest, i32 top) const {
    // The k largest logits are no smaller than the k largest of the tiles' maxima. For a small k,
    // that leaves about k tiles to read.
    RadixSelect<i32> tiles(histogram, lowest, k < row.tiles ? top : lowest, k);
    lowest = tiles.run(
        [&] { row.for_each_tile([&](int tile) { tiles.count(row.summaries[tile].top); }); });
    RadixSelect<i32> tokens(histogram, lowest, top, k);
    return tokens.run([&] {
      row.for_each_token([&](int tile) { return row.summaries[tile].top >= tokens.low; },
                         [&](int, f32 logit) { tokens.count(sort_key(logit)); });
    });
  }

  // A token's weight is exp(logit - largest logit) in units of 2^-40, so logits that are further
  // than 27 below the largest weigh next to nothing.
  XE_FN RadixSelect<i32> select_by_mass(i32 lowest, i32 top) const {
    return {histogram, min(max(lowest, sort_key(value_of(top) - 27.f)), top), top, 0, p};
  }

  XE_FN void weigh(const RadixSelect<i32>& select, i32 top) const {
    const f32 largest = value_of(top);
    select.clear();
    row.for_each_token([&](int tile) { return row.summaries[tile].top >= select.low; },
                       [&](int, f32 logit) {
                         const i32 key = sort_key(logit);
                         if (!select.is_in_question(key)) return;
                         const f32 scaled = xe::fmax(xe::exp(logit - largest), 0.f) * 0x1p8f;
                         const u32 whole = scaled;
                         select.add(key, whole, u32((scaled - f32(whole)) * 0x1p32f));
                       });
  }

  // `weighed` is null, or this row's histograms from WeighTokens.
  XE_FN i32 threshold(In<i64> weighed) const {
    const i32 top = row.top();
    i32 lowest = by_min_p(top);
    if (has_k()) lowest = by_top_k(lowest, top);
    if (!has_p()) return lowest;
    RadixSelect<i32> select = select_by_mass(lowest, top);
    for (int pass = 0; !select.done; ++pass) {
      if (weighed && !has_k()) select.fill([&](int bin) { return weighed[pass * kBins + bin]; });
      else weigh(select, top);
      select.narrow();
    }
    return select.low;
  }
};

// Makes one pass of the top-p search with many work-groups, for the rows that have no top-k to
// shorten it. Each takes one part of one row, and first repeats the choices of the earlier passes.
template <class C>
struct WeighTokens {
  Out<i64> histograms;  // [rows, kPasses, kBins], zero at first
  In<f32> logits;       // [rows, vocabulary]
  In<void> summaries;   // [rows, tiles] of TileSummary
  In<i64> idx_mapping;  // [rows], or null if the settings are by row
  In<i32> top_k;        // [slots] or null
  In<f32> top_p;        // [slots]
  In<f32> min_p;        // [slots] or null
  i64 logits_stride;
  i32 vocabulary;
  i32 parts;
  i32 pass_index;

  static constexpr int kLocalBytes = sizeof(SelectionMemory);
  static_assert(C::kPasses == kPasses && C::kBins == kBins);

  XE_FN void run(Local<u8> local) const {
    const auto memory = reinterpret_cast<Local<SelectionMemory>>(local);
    const int index = u32(group_id()) / parts;
    const i64 request = idx_mapping ? idx_mapping[index] : index;
    if (request < 0) return;
    TiledRow<f32> row(logits + index * logits_stride, summaries, index, vocabulary, &memory->list);
    row.share(group_id() - index * parts, parts);
    const Truncation truncation(row, &memory->histogram, request, top_k, top_p, min_p);
    if (truncation.has_k() || !truncation.has_p()) return;

    const i32 top = row.top();
    RadixSelect<i32> select = truncation.select_by_mass(truncation.by_min_p(top), top);
    Out<i64> bins = histograms + i64(index) * kPasses * kBins;
    for (int pass = 0; pass < pass_index && !select.done; ++pass, bins += kBins) {
      select.fill([&](int bin) { return bins[bin]; });
      select.narrow();
    }
    if (select.done) return;
    truncation.weigh(select, top);
    barrier();
    for (int bin = thread_id(); bin < kBins; bin += thread_count()) {
      if (const i64 weight = select.weight_of(bin)) atomic_add(bins + bin, weight);
    }
  }
};

}  // namespace arc
