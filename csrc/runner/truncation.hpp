// Temperature, min-p, top-k and top-p, in place on the logits.
#pragma once

#include "runner/logits_row.hpp"
#include "runner/sampling.hpp"

namespace arc {

// Divides the logits by the request's temperature, unless that is 0 (greedy). Each work-group takes
// one row.
template <class C>
struct Temperature {
  Out<f32> logits;       // [rows, vocabulary]
  In<i64> idx_mapping;   // [rows]
  In<f32> temperatures;  // [slots]
  i64 logits_stride;
  i32 vocabulary;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const f32 temperature = temperatures[idx_mapping[group_id()]];
    if (temperature == 0.f || temperature == 1.f) return;
    const LogitsRow row{logits + group_id() * logits_stride, vocabulary};
    row.update([&](int, f32 value) { return value / temperature; });
  }
};

// Masks the tokens whose probability is less than min_p times the largest. Each work-group takes
// one row.
template <class C>
struct MinP {
  Out<f32> logits;      // [rows, vocabulary]
  In<i64> idx_mapping;  // [rows]
  In<f32> shares;       // [slots]: min_p
  i64 logits_stride;
  i32 vocabulary;

  static constexpr int kLocalBytes = kReduceBytes;

  XE_FN void run(Local<u8> local) const {
    const f32 min_p = shares[idx_mapping[group_id()]];
    if (min_p == 0.f) return;
    const LogitsRow row{logits + group_id() * logits_stride, vocabulary};
    const f32 threshold = row.max_logit(local) + min(xe::log(min_p), 0.f);
    row.update([&](int, f32 value) { return value < threshold ? -kInfinity : value; });
  }
};

// Masks the tokens outside the top-k, and then those outside the top-p. Each threshold is found
// without sorting, by a radix select of four bits per pass, and all tokens that tie at it stay.
// Each work-group takes one row.
template <class C>
struct TopKTopP {
  Out<f32> logits;  // [rows, vocabulary]
  In<i32> top_k;    // [rows] or null
  In<f32> top_p;    // [rows] or null
  i64 logits_stride;
  i32 vocabulary;

  static constexpr int kDigits = 16;
  static constexpr int kLocalBytes = (kMaxSubgroups + 1) * kDigits * 4;

  static XE_FN u32 key_of(f32 value) { return u32(sort_key(value)) ^ 0x80000000u; }

  // Returns the largest key such that the logits with that key or a larger one have a total weight
  // of at least `needed`.
  template <class Weight>
  static XE_FN u32 radix_select(const LogitsRow& row, f32 needed, Local<u8> local, Weight weight) {
    const auto totals = reinterpret_cast<Local<f32>>(local);
    const auto partials = totals + kDigits;
    u32 found = 0;
    for (int shift = 28; shift >= 0; shift -= 4) {
      f32 from_digit[kDigits] = {};
      row.for_each([&](int, f32 value) {
        if (key_of(value) < found) return;
        const u32 digit = (key_of(value) - found) >> shift;
        const f32 w = weight(value);
        XE_UNROLL for (int d = 1; d < kDigits; ++d) from_digit[d] += digit >= d ? w : 0.f;
      });
      XE_UNROLL for (int d = 0; d < kDigits; ++d) {
        const f32 sum = subgroup_sum(from_digit[d]);
        if (lane() == 0) partials[subgroup_id() * kDigits + d] = sum;
      }
      barrier();
      for (int d = thread_id(); d < kDigits; d += thread_count()) {
        f32 sum = 0.f;
        for (int s = 0; s < subgroup_count(); ++s) sum += partials[s * kDigits + d];
        totals[d] = sum;
      }
      barrier();
      u32 digit = 0;
      XE_UNROLL for (int d = 1; d < kDigits; ++d) digit += totals[d] >= needed;
      found += digit << shift;
    }
    barrier();
    return found;
  }

  XE_FN void run(Local<u8> local) const {
    const LogitsRow row{logits + group_id() * logits_stride, vocabulary};
    const int k = top_k ? top_k[group_id()] : vocabulary;
    const f32 p = top_p ? top_p[group_id()] : 1.f;
    u32 threshold = 0;
    if (k < vocabulary) threshold = radix_select(row, k, local, [](f32) { return 1.f; });
    if (p < 1.f) {
      const f32 top = row.max_logit(local);
      const auto mass = [=](f32 v) { return key_of(v) >= threshold ? fast_exp(v - top) : 0.f; };
      f32 total = 0.f;
      row.for_each([&](int, f32 value) { total += mass(value); });
      threshold = max(threshold, radix_select(row, p * group_sum(total, local), local, mass));
      threshold = min(threshold, key_of(top));
    }
    if (threshold == 0) return;
    row.update([&](int, f32 value) { return key_of(value) < threshold ? -kInfinity : value; });
  }
};

}  // namespace arc
