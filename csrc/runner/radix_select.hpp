// Finds where a running total of weights, taken from the largest key down, reaches a given amount.
// Nothing is sorted: each pass makes a histogram of the keys that are still in question, and keeps
// one bin. Weights are integers, so the result does not depend on the order of the threads.
#pragma once

#include "xe/atomics.hpp"

namespace arc {
using namespace xe;

inline constexpr int kDigitBits = 11, kBins = 1 << kDigitBits;

// The local memory of a RadixSelect.
struct Histogram {
  static constexpr int kChunkBins = 32, kChunks = kBins / kChunkBins;

  // The two halves of each bin's weight. Alchemist has no 64-bit atomics in local memory.
  u32 low[kBins], high[kBins];
  u64 chunks[kChunks];
  // What one thread finds, for the others to read.
  u64 needed;
  i32 bin, is_whole;
};

// Every thread of a work-group has the same copy. While it is not `done`, all call clear(), some
// call add(), and all call narrow(). Then the keys from `low` up are the fewest that weigh enough,
// or all that were in question if those do not.
template <class Key>
struct RadixSelect {
  using Span = typename Choose<sizeof(Key) == 4, u32, u64>::Type;

  Local<Histogram> histogram;
  Key low;  // the keys in question are low to low + span
  Span span;
  u64 needed;  // of their weight
  u32 share;   // of their weight, in units of 2^-32, if `needed` is zero
  int shift;   // a bin holds 2^shift keys
  bool done;

  XE_FN RadixSelect(Local<Histogram> local, Key lowest, Key highest, u64 weight, f32 or_share = 0.f)
      : histogram(local), low(lowest), needed(weight), share(or_share * 0x1p32f) {
    set_span(Span(highest) - Span(lowest));
  }

  XE_FN void set_span(Span keys) {
    span = keys, shift = 0, done = keys == 0;
    keys >>= kDigitBits - 1;
    XE_UNROLL for (int step = 4 * sizeof(Key); step > 0; step /= 2) {
      if (keys >> step) keys >>= step, shift += step;
    }
  }

  XE_FN u64 weight_of(int bin) const {
    return u64(histogram->high[bin]) << 32 | histogram->low[bin];
  }

  // Sets each bin to weight(bin).
  template <class Weight>
  XE_FN void fill(Weight weight) const {
    _Pragma("unroll 4") for (int bin = thread_id(); bin < kBins; bin += thread_count()) {
      const u64 value = weight(bin);
      histogram->low[bin] = value, histogram->high[bin] = value >> 32;
    }
    barrier();
  }
  XE_FN void clear() const {
    fill([](int) { return 0; });
  }

  XE_FN bool is_in_question(Key key) const { return Span(key) - Span(low) <= span; }
  XE_FN int bin_of(Key key) const { return (Span(key) - Span(low)) >> shift; }

  // Adds a weight of one, if the key is in question.
  XE_FN void count(Key key) const {
    if (is_in_question(key)) local_fetch_add(&histogram->low[bin_of(key)], 1);
  }
  // Adds a weight of high * 2^32 + low. The key must be in question.
  XE_FN void add(Key key, u32 high_half, u32 low_half) const {
    const int bin = bin_of(key);
    high_half += local_fetch_add(&histogram->low[bin], low_half) > ~low_half;  // the carry
    if (high_half) local_fetch_add(&histogram->high[bin], high_half);
  }

  XE_FN void narrow() {
    constexpr int kChunkBins = Histogram::kChunkBins, kChunks = Histogram::kChunks;
    barrier();
    for (int chunk = thread_id(); chunk < kChunks; chunk += thread_count()) {
      u64 sum = 0;
      // Each thread starts at another bin, and so in another bank of local memory.
      _Pragma("unroll 8") for (u32 i = 0; i < kChunkBins; ++i) {
        sum += weight_of(chunk * kChunkBins + (chunk + i) % kChunkBins);
      }
      histogram->chunks[chunk] = sum;
    }
    if (thread_id() == 0) histogram->bin = -1;
    barrier();
    for (int chunk = thread_id(); chunk < kChunks; chunk += thread_count()) search(chunk);
    barrier();
    const int bin = histogram->bin;
    if (bin < 0) {
      done = true;
      return;
    }
    const Span skipped = Span(bin) << shift;
    low = Span(low) + skipped, needed = histogram->needed;
    set_span(min(span - skipped, (Span(1) << shift) - 1));
    done |= histogram->is_whole;
  }

  // Reports the bin at which the total reaches what is needed, if this chunk holds it.
  XE_FN void search(int chunk) const {
    constexpr int kChunkBins = Histogram::kChunkBins;
    u64 total = 0, above = 0;
    _Pragma("unroll 8") for (int other = 0; other < Histogram::kChunks; ++other) {
      const u64 weight = histogram->chunks[other];
      total += weight, above += other > chunk ? weight : 0;
    }
    const u64 of_total = (total >> 32) * share + multiply_high(total, share);
    const u64 wanted = needed ? needed : max(of_total, u64(1));
    if (wanted <= above || wanted > above + histogram->chunks[chunk]) return;
    const int last = chunk * kChunkBins + kChunkBins - 1;
    int bin = last;
    u64 reached = above;
    _Pragma("unroll 8") for (int i = 0; i < kChunkBins; ++i) {
      reached += weight_of(last - i);
      if (reached < wanted) above = reached, --bin;
    }
    histogram->bin = bin, histogram->needed = wanted - above;
    histogram->is_whole = weight_of(bin) == wanted - above;
  }

  // Runs all passes and returns `low`. `count_keys` offers every key that may be in question.
  template <class CountKeys>
  XE_FN Key run(CountKeys count_keys) {
    while (!done) {
      clear();
      count_keys();
      narrow();
    }
    return low;
  }
};

}  // namespace arc
