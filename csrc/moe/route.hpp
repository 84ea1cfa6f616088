// The MoE router's top-k.
#pragma once

#include "xe/scan.hpp"

namespace arc {
using namespace xe;

// Scores the experts with a softmax or a sigmoid, and chooses each token's top_k experts and their
// weights. A work-group is a single sub-group and takes one token. Whatever the logits hold, NaN
// included, the chosen experts are distinct, and ties go to the lowest id.
//
// The experts are dealt into kCells cells. The top_k-th best of the cells' winners is a lower bound
// for the chosen experts. Few more than top_k reach it, and only those candidates are ranked.
template <class C>
struct Route {
  using T = typename C::T;

  Out<i32> topk_ids;      // [tokens, top_k]
  Out<f32> weights;       // [tokens, top_k]
  In<T> logits;           // [tokens, experts]
  In<f32> bias;           // [experts] or null: added to scores for choosing, not for weighting
  In<f32> expert_scales;  // [experts] or null
  i64 logits_stride;
  i32 experts;
  i32 top_k;
  i32 sigmoid;      // whether scores are sigmoids rather than a softmax
  i32 groups;       // of consecutive experts, for grouped top-k
  i32 top_groups;   // how many groups a token may choose from
  i32 renormalize;  // whether the chosen scores are divided by their sum
  f32 scale;

  static constexpr int kBatch = xe::min(8, C::kExperts / kSubgroupSize);  // a lane's, at a time
  static constexpr int kCells = 32, kLaneCells = kCells / kSubgroupSize;

  struct Shared {
    f32 logits[C::kExperts];
    union {
      i32 keys[C::kExperts];  // see sort_key
      i32 chosen[C::kExperts];
    };
    i64 entries[C::kExperts];
  };
  static constexpr int kLocalBytes = sizeof(Shared);

  // Entries sort by key and then by lower id, so no two are equal.
  static XE_FN i64 entry_of(int expert, i32 key) { return u64(key) << 32 | ~u32(expert); }

  // Calls use(expert, load(expert)) for this lane's experts, and for padding up to a whole batch.
  template <class Load, class Use>
  XE_FN void for_each_expert(Load load, Use use) const {
    _Pragma("unroll 1") for (int first = 0; first < experts; first += kBatch * kSubgroupSize) {
      const auto expert = [&](int i) { return first + i * kSubgroupSize + lane(); };
      decltype(load(0)) values[kBatch];
      XE_UNROLL for (int i = 0; i < kBatch; ++i) values[i] = load(expert(i));
      XE_UNROLL for (int i = 0; i < kBatch; ++i) use(expert(i), values[i]);
    }
  }
  XE_FN u32 clamped(int expert) const { return min(expert, experts - 1); }
  XE_FN i32 key_of(int expert, f32 x) const { return expert < experts ? sort_key(x) : kLowestKey; }

  // Masks the experts outside the best `top_groups` groups. A group's score is that of its best
  // expert, or with a bias the sum of its best two.
  template <class Score>
  XE_FN void keep_top_groups(Local<Shared> shared, Score score_of) const {
    const Local<i32> group_keys = reinterpret_cast<Local<i32>>(shared->entries);
    const u32 size = u32(experts) / groups;
    for (int g = lane(); g < groups; g += kSubgroupSize) {
      f32 best = -kInfinity, second = -kInfinity;
      for (u32 e = g * size; e < (g + 1) * size; ++e) {
        const f32 key = score_of(shared->logits[e]) + (bias ? bias[e] : 0.f);
        second = max(second, min(best, key));
        best = max(best, key);
      }
      group_keys[g] = sort_key(bias && size > 1 ? best + second : best);
    }
    barrier();
    for (u32 e = lane(); e < experts; e += kSubgroupSize) {
      const int group = e / size;
      int ahead = 0;
      for (int g = 0; g < groups; ++g) {
        ahead +=
            group_keys[g] > group_keys[group] || (group_keys[g] == group_keys[group] && g < group);
      }
      if (ahead >= top_groups) shared->keys[e] = kLowestKey;
    }
    barrier();
  }

  // Calls visit(entry, the number of larger ones) for each of the first `count` entries.
  template <class Visit>
  static XE_FN void rank(Local<i64> entries, int count, Visit visit) {
    barrier();
    _Pragma("unroll 1") for (int i = lane(); i < count; i += kSubgroupSize) {
      const i64 own = entries[i];
      int larger = 0;
      _Pragma("unroll 1") for (int first = 0; first < count; first += 16) {
        XE_UNROLL for (int j = 0; j < 16; ++j) {
          larger += (first + j < count) & (entries[first + j] > own);
        }
      }
      visit(own, larger);
    }
    barrier();
  }

  // Fills `chosen` with the experts of the top_k largest keys, best first.
  XE_FN void choose(Local<Shared> shared) const {
    const auto load_entry = [&](int e) { return entry_of(e, shared->keys[e]); };
    // A lane's experts go to its cells in turn.
    i64 winners[kLaneCells];
    XE_UNROLL for (int c = 0; c < kLaneCells; ++c) winners[c] = entry_of(-1, kLowestKey);
    for_each_expert(load_entry, [&](int, i64 entry) {
      const i64 winner = xe::max(winners[0], entry);
      XE_UNROLL for (int c = 1; c < kLaneCells; ++c) winners[c - 1] = winners[c];
      winners[kLaneCells - 1] = winner;
    });
    XE_UNROLL for (int c = 0; c < kLaneCells; ++c) {
      shared->entries[c * kSubgroupSize + lane()] = winners[c];
    }
    rank(shared->entries, kCells, [&](i64 winner, int larger) {
      if (larger == top_k - 1) shared->entries[kCells] = winner;
    });
    // Neither padding nor a masked expert is a candidate.
    i64 bound = entry_of(-1, kLowestKey + 1);
    if (top_k <= kCells) bound = xe::max(bound, +shared->entries[kCells]);
    barrier();

    int found = 0;
    for_each_expert(load_entry, [&](int, i64 entry) { found += entry >= bound; });
    int place = sum_of_earlier_lanes(found);
    const int count = subgroup_max(place + found);
    for_each_expert(load_entry, [&](int, i64 entry) {
      if (entry >= bound) shared->entries[place++] = entry;
    });
    rank(shared->entries, count, [&](i64 entry, int larger) {
      if (larger < top_k) shared->chosen[larger] = ~u32(entry);
    });
  }

  XE_FN void run(Local<u8> local) const {
    const auto shared = reinterpret_cast<Local<Shared>>(local);
    const In<T> row = logits + group_id() * logits_stride;
    // Logits sort as the scores do, but do not tie when the scores underflow.
    f32 max_logit = -kInfinity, inverse_total = 1.f;
    for_each_expert([&](int e) { return row[clamped(e)]; },
                    [&](int e, T value) {
                      const f32 logit = shared->logits[e] = to_float(value);
                      max_logit = xe::fmax(max_logit, logit);
                      shared->keys[e] = key_of(e, logit);
                    });
    max_logit = subgroup_max(max_logit);
    barrier();
    const auto score_of = [&](f32 logit) {
      return sigmoid ? fine_sigmoid(logit) : fine_exp(logit - max_logit) * inverse_total;
    };
    // Renormalizing cancels the softmax's denominator, unless a bias is added to the scores.
    if (!sigmoid && (bias || !renormalize)) {
      f32 total = 0.f;
      for_each_expert([&](int e) { return shared->logits[e]; },
                      [&](int e, f32 logit) { total += e < experts ? score_of(logit) : 0.f; });
      inverse_total = fast_reciprocal(subgroup_sum(total));
    }
    if (bias) {
      for_each_expert([&](int e) { return bias[clamped(e)]; },
                      [&](int e, f32 added) {
                        shared->keys[e] = key_of(e, score_of(shared->logits[e]) + added);
                      });
    }
    if (top_groups < groups) keep_top_groups(shared, score_of);
    choose(shared);

    f32 factor = scale;
    if (renormalize) {
      f32 sum = 0.f;
      _Pragma("unroll 1") for (int i = lane(); i < top_k; i += kSubgroupSize) {
        sum += score_of(shared->logits[shared->chosen[i]]);
      }
      factor *= fast_reciprocal(subgroup_sum(sum) + 1e-20f);
    }
    _Pragma("unroll 1") for (int i = lane(); i < top_k; i += kSubgroupSize) {
      const int e = shared->chosen[i];
      topk_ids[group_id() * top_k + i] = e;
      weights[group_id() * top_k + i] =
          score_of(shared->logits[e]) * factor * (expert_scales ? expert_scales[e] : 1.f);
    }
  }
};

}  // namespace arc
