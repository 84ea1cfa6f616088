// Sampling by the Gumbel-max trick: an argmax over the logits plus Gumbel noise. The noise depends
// on (seed, position, token) alone, so a seeded request gets the same noise in any batch.
#pragma once

#include "runner/penalties.hpp"
#include "runner/truncation.hpp"

namespace arc {

// The Gumbel noise of one position. It is MurmurHash3 (x86, 32-bit, seed 0) of the same four words
// that vLLM hashes, so that seeds carry over.
struct NoiseStream {
  u32 state = 0;

  XE_FN NoiseStream(u64 seed, u32 position) {
    state = absorb(absorb(absorb(0, seed), seed >> 32), position);
  }
  static XE_FN u32 rotate(u32 x, int by) { return x << by | x >> (32 - by); }
  static XE_FN u32 absorb(u32 hash, u32 word) {
    return rotate(hash ^ rotate(word * 0xcc9e2d51u, 15) * 0x1b873593u, 13) * 5 + 0xe6546b64u;
  }
  XE_FN f32 gumbel(u32 token) const {
    u32 hash = absorb(state, token) ^ 16;
    hash = (hash ^ hash >> 16) * 0x85ebca6bu;
    hash = (hash ^ hash >> 13) * 0xc2b2ae35u;
    hash ^= hash >> 16;
    // With 1 - u in place of u, large noise comes from small u, where floats are dense.
    const f32 uniform = f32(hash >> 16) * 0x1p-16f + (f32(hash & 0xffff) + 0.5f) * 0x1p-32f;
    return -xe::log(-xe::log1p(-min(uniform, 1.f - 0x1p-24f)));
  }
  // Returns the key of a token's logit plus its noise.
  XE_FN i32 score(f32 logit, u32 token) const {
    if (logit != -kInfinity) logit += gumbel(token);
    return sort_key(logit);
  }
};

// A thread's running argmax, which reduce() turns into the work-group's. Ties go to the lowest
// token.
struct Argmax {
  i32 key = kLowestKey, token = 0x7fffffff;

  XE_FN void offer(i32 other_key, i32 other_token) {
    if (other_key > key) key = other_key, token = other_token;
  }
  // The same, for tokens that do not come in ascending order.
  XE_FN void merge(i32 other_key, i32 other_token) {
    if (other_key > key || (other_key == key && other_token < token)) {
      key = other_key, token = other_token;
    }
  }
  XE_FN void reduce_subgroup() {
    const i32 top = subgroup_max(key);
    token = -subgroup_max(key == top ? -token : kLowestKey);
    key = top;
  }
  XE_FN void reduce(Local<u8> local) {
    const i32 top = group_max(key, local);
    token = -group_max(key == top ? -token : kLowestKey, local);
    key = top;
  }
};

// The sampler's one pass over all logits. It applies the penalties, the temperature and a
// threshold, stores the result, and summarizes each tile. Any of these is left out if its pointer
// is null. A row has `parts` work-groups, whose sub-groups each take one tile at a time.
template <class C>
struct ScanLogits {
  using T = typename C::T;

  Out<f32> processed;      // [rows, vocabulary]; may be the logits
  Out<void> summaries;     // [rows, tiles] of TileSummary
  Out<i64> zeroed;         // [zeroed_count], for a later kernel to add to
  In<T> logits;            // [rows, vocabulary]
  In<i64> idx_mapping;     // [rows], negative for a dummy; or null if the settings are by row
  In<f32> repetition;      // [slots]
  In<f32> frequency;       // [slots]
  In<f32> presence;        // [slots]
  In<i32> prompt_bits;     // [slots, ceil(counted / 32)]
  In<i32> output_counts;   // [slots, counted]
  In<i32> input_ids;       // [rows]
  In<i32> draft_depth;     // [rows]: draft tokens up to and including the row's own input
  In<f32> divisors;        // [slots]: the temperatures, if they are still to be applied
  In<i32> thresholds;      // [rows]: logits with a lower key are masked
  In<f32> temperatures;    // [slots]; a row gets noise unless its temperature is 0
  In<i64> seeds;           // [slots]
  In<i64> positions;       // [rows], or [tokens] with logits_indices
  In<i64> logits_indices;  // [rows]
  In<i32> top_k;           // [slots]
  i64 logits_stride;
  i64 processed_stride;
  i32 vocabulary;
  i32 counted;
  i32 zeroed_count;
  i32 parts;
  i32 with_mass;

  static constexpr int kLocalBytes = 0;
  static_assert(C::kTileTokens == kTileTokens && C::kSummaryWords * 4 == sizeof(TileSummary));

  XE_FN Penalties penalties_of(int row, i64 request) const {
    if (!repetition || request < 0) return {};
    return {repetition[request],
            frequency[request],
            presence[request],
            prompt_bits + request * ceil_div(counted, 32),
            output_counts + request * counted,
            counted,
            input_ids + row,
            draft_depth ? draft_depth[row] : 0};
  }

  XE_FN void run(Local<u8>) const {
    const int threads = group_count() * thread_count();
    for (int i = group_id() * thread_count() + thread_id(); i < zeroed_count; i += threads) {
      zeroed[i] = 0;
    }
    const int row = u32(group_id()) / parts, tiles = ceil_div(vocabulary, kTileTokens);
    const i64 request = idx_mapping ? idx_mapping[row] : row;
    const Penalties penalties = penalties_of(row, request);
    const f32 divisor = divisors && request >= 0 ? divisors[request] : 1.f;
    const bool is_random = temperatures && request >= 0 && temperatures[request] != 0.f;
    // A small top-k leaves so few tokens that DrawToken makes their noise itself.
    const bool is_deferred = is_random && top_k && top_k[request] < tiles;
    const bool has_noise = is_random && !is_deferred;
    const NoiseStream noise(has_noise ? seeds[request] : 0,
                            has_noise ? positions[logits_indices ? logits_indices[row] : row] : 0);

    const int first_tile = (group_id() - row * parts) * subgroup_count() + subgroup_id();
    for (int tile = first_tile; tile < tiles; tile += parts * subgroup_count()) {
      Argmax best;
      i32 top = kLowestKey;
      f32 nans = 0.f, mass = 0.f, base = value_of(kLowestFiniteKey);
      _Pragma("unroll 1") for (int at = 0; at < kTileTokens; at += kRun * kSubgroupSize) {
        const int first = tile * kTileTokens + at + kRun * lane();
        f32 values[kRun];
        load_logits<T>(values, logits + row * logits_stride, first, vocabulary);
        XE_UNROLL for (const f32 value : values) nans += value != value;
        penalties.apply(values, first);
        if (divisor != 0.f && divisor != 1.f) {
          XE_UNROLL for (f32& value : values) value /= divisor;
        }
        if (thresholds) {
          const i32 threshold = thresholds[row];
          XE_UNROLL for (f32& value : values) {
            if (sort_key(value) < threshold) value = -kInfinity;
          }
        }
        if (processed) store_logits(processed + row * processed_stride, first, vocabulary, values);
        if (!summaries) continue;

        if (has_noise) {
          XE_UNROLL for (int i = 0; i < kRun; ++i) {
            top = max(top, sort_key(values[i]));
            best.offer(noise.score(values[i], first + i), first + i);
          }
        } else {
          XE_UNROLL for (int i = 0; i < kRun; ++i) best.offer(sort_key(values[i]), first + i);
          top = best.key;
        }
        if (with_mass) {
          const f32 largest = xe::fmax(base, value_of(top));
          mass *= xe::exp(base - largest), base = largest;
          XE_UNROLL for (const f32 value : values) mass += xe::exp(value - base);
        }
      }
      if (!summaries) continue;

      best.reduce_subgroup();
      top = has_noise ? subgroup_max(top) : best.key;
      if (subgroup_any(nans != 0.f)) nans = subgroup_sum(nans);
      if (with_mass) mass = subgroup_sum(mass * xe::exp(base - subgroup_max(base)));
      if (lane() != 0) continue;
      const auto summary = static_cast<Out<TileSummary>>(summaries) + i64(row) * tiles + tile;
      summary->top = top, summary->nans = nans, summary->mass = mass;
      summary->score = is_deferred ? kHighestKey : best.key;
      summary->winner = is_deferred ? -1 : best.token;
    }
  }
};

// Finds each row's threshold, and the token that scores best among those that reach it. Outputs
// that are null are left out. Each work-group takes one row, which ScanLogits has summarized.
template <class C>
struct DrawToken {
  Out<i64> tokens;         // [rows]
  Out<i32> thresholds;     // [rows]
  Out<i32> nans;           // [rows]
  Out<i32> sampled;        // [rows]: 1, or 0 in the middle of a prompt
  Out<i32> rejected;       // [rows]: 0; it goes with `sampled`
  In<f32> logits;          // [rows, vocabulary], as processed; only for rows that are truncated
  In<void> summaries;      // [rows, tiles] of TileSummary
  In<i64> histograms;      // [rows, kPasses, kBins] from WeighTokens, or null
  In<i64> idx_mapping;     // [rows], negative for a dummy; or null if the settings are by row
  In<i32> top_k;           // [slots] or null
  In<f32> top_p;           // [slots] or null
  In<f32> min_p;           // [slots] or null
  In<f32> temperatures;    // [slots] or null
  In<i64> seeds;           // [slots]
  In<i64> positions;       // [rows], or [tokens] with logits_indices
  In<i64> logits_indices;  // [rows]
  In<i32> seq_lens;        // [rows]
  In<i32> prefill_lens;    // [slots]
  i64 logits_stride;
  i32 vocabulary;

  static constexpr int kLocalBytes = sizeof(SelectionMemory);

  XE_FN i32 threshold_of(const TiledRow<f32>& row, i64 request, Local<Histogram> histogram) const {
    // No truncation changes a greedy row's token.
    if (request < 0 || (tokens && !(temperatures && temperatures[request] != 0.f))) {
      return kLowestKey;
    }
    const Truncation truncation(row, histogram, request, top_k, top_p, min_p);
    if (!truncation.cuts()) return kLowestKey;
    return truncation.threshold(histograms ? histograms + i64(group_id()) * kPasses * kBins
                                           : nullptr);
  }

  XE_FN i32 draw(const TiledRow<f32>& row, i64 request, i32 threshold) const {
    const bool is_cut = threshold != kLowestKey;
    Argmax best;
    row.for_each_tile([&](int tile) {
      const i32 winner = row.summaries[tile].winner;
      if (!is_cut || (winner >= 0 && sort_key(row.logits[winner]) >= threshold)) {
        best.offer(row.summaries[tile].score, winner);
      }
    });
    best.reduce(row.reduction());
    if (!is_cut) return best.token;

    // A better token can lie only in a tile whose own winner scored higher, but did not stay.
    const int index = group_id(), bar = best.key;
    const NoiseStream noise(seeds[request],
                            positions[logits_indices ? logits_indices[index] : index]);
    row.for_each_token(
        [&](int tile) {
          return row.summaries[tile].top >= threshold && row.summaries[tile].score >= bar;
        },
        [&](int token, f32 logit) {
          if (sort_key(logit) >= threshold) best.merge(noise.score(logit, token), token);
        });
    best.reduce(row.reduction());
    return best.token;
  }

  XE_FN void run(Local<u8> local) const {
    const auto memory = reinterpret_cast<Local<SelectionMemory>>(local);
    const int index = group_id();
    const i64 request = idx_mapping ? idx_mapping[index] : index;
    const TiledRow<f32> row(logits + index * logits_stride, summaries, index, vocabulary,
                            &memory->list);
    const i32 threshold = threshold_of(row, request, &memory->histogram);
    const i32 token = tokens ? draw(row, request, threshold) : 0;
    f32 count = 0.f;
    if (nans) {
      row.for_each_tile([&](int tile) { count += row.summaries[tile].nans; });
      count = group_sum(count, row.reduction());
    }
    if (thread_id() != 0) return;
    if (tokens) tokens[index] = token;
    if (thresholds) thresholds[index] = threshold;
    if (nans) nans[index] = count;
    if (sampled) {
      sampled[index] = request >= 0 && seq_lens[index] >= prefill_lens[request];
      rejected[index] = 0;
    }
  }
};

// Counts the NaNs in each row of logits. Each work-group takes one row.
template <class C>
struct CountNans {
  using T = typename C::T;

  Out<i32> counts;  // [rows]
  In<T> logits;     // [rows, vocabulary]
  i64 logits_stride;
  i32 vocabulary;
  i32 wide;           // how many of a row's values can be read eight at a time
  i32 if_all_masked;  // the count of a row that holds only minus infinity

  static constexpr int kLocalBytes = kReduceBytes;

  XE_FN void run(Local<u8> local) const {
    const In<T> row = logits + group_id() * logits_stride;
    f32 count = 0.f, top = -kInfinity, values[8];
    const auto see = [&](f32 value) {
      count += value != value;
      top = xe::fmax(top, value);
    };
    _Pragma("unroll 4") for (int i = 8 * thread_id(); i < wide; i += 8 * thread_count()) {
      load_floats(values, row + i);
      XE_UNROLL for (const f32 value : values) see(value);
    }
    for (int i = wide + thread_id(); i < vocabulary; i += thread_count()) {
      see(to_float(row[i]));
    }
    count = group_sum(count, local);
    if (if_all_masked && count == 0.f && group_max(top, local) == -kInfinity) count = if_all_masked;
    if (thread_id() == 0) counts[group_id()] = count;
  }
};

}  // namespace arc
