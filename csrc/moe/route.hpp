// Chooses each token's experts and their weights. A work-group of one sub-group a token.
// Whatever the logits hold, the choices are distinct experts; ties go to the lowest.
#pragma once

#include "xe/xe.hpp"

namespace arc {
using namespace xe;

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
  i32 sigmoid;
  i32 groups;  // of neighbouring experts
  i32 top_groups;
  i32 renormalize;
  f32 scale;

  static constexpr int kLocalBytes = 4 * C::kExperts * 4;

  // A lane keeps the ranks of its own experts.
  static constexpr int kOwn = C::kExperts / kSubgroupSize;
  static XE_FN int own(int i) { return i * kSubgroupSize + lane(); }

  // A group counts by its best expert, or with a bias by its best two.
  XE_FN void keep_top_groups(Local<i32> ranks, Local<f32> scores, Local<i32> group_ranks) const {
    const u32 size = u32(experts) / groups;
    for (int g = lane(); g < groups; g += kSubgroupSize) {
      f32 best = -kInfinity, second = -kInfinity;
      for (u32 e = g * size; e < (g + 1) * size; ++e) {
        const f32 key = scores[e] + (bias ? bias[e] : 0.f);
        second = max(second, min(best, key));
        best = max(best, key);
      }
      group_ranks[g] = rank_of(bias && size > 1 ? best + second : best);
    }
    barrier();
    for (u32 e = lane(); e < experts; e += kSubgroupSize) {
      const int own = e / size;
      int ahead = 0;
      for (int g = 0; g < groups; ++g) {
        ahead +=
            group_ranks[g] > group_ranks[own] || (group_ranks[g] == group_ranks[own] && g < own);
      }
      if (ahead >= top_groups) ranks[e] = kLowestRank;
    }
  }

  XE_FN void run(Local<u8> local) const {
    const auto scores = reinterpret_cast<Local<f32>>(local);
    const auto ranks = reinterpret_cast<Local<i32>>(local) + C::kExperts,
               chosen = ranks + C::kExperts;
    const In<T> row = logits + group_id() * logits_stride;
    f32 logit[kOwn], peak = -kInfinity, total = 0.f;
    XE_UNROLL for (int i = 0; i < kOwn; ++i) logit[i] = to_float(row[min(own(i), experts - 1)]);
    XE_UNROLL for (int i = 0; i < kOwn; ++i) peak = xe::fmax(peak, logit[i]);
    peak = subgroup_max(peak);
    XE_UNROLL for (int i = 0; i < kOwn; ++i) {
      total += own(i) < experts ? fast_exp(logit[i] - peak) : 0.f;
    }
    const f32 share = fast_reciprocal(subgroup_sum(total));
    i32 rank[kOwn];
    XE_UNROLL for (int i = 0; i < kOwn; ++i) {
      const f32 score = scores[own(i)] =
          sigmoid ? xe::sigmoid(logit[i]) : fast_exp(logit[i] - peak) * share;
      // Logits have the scores' order, and no ties from underflow.
      rank[i] = own(i) < experts ? rank_of(bias ? score + bias[own(i)] : logit[i]) : kLowestRank;
    }
    barrier();
    if (top_groups < groups) {
      XE_UNROLL for (int i = 0; i < kOwn; ++i) ranks[own(i)] = rank[i];
      keep_top_groups(ranks, scores, chosen + C::kExperts);
      XE_UNROLL for (int i = 0; i < kOwn; ++i) rank[i] = ranks[own(i)];
    }

    f32 sum = 0.f;
    _Pragma("unroll 1") for (int place = 0; place < top_k; ++place) {
      i32 top = kLowestRank, best = C::kExperts;
      XE_UNROLL for (int i = 0; i < kOwn; ++i) top = max(top, rank[i]);
      top = subgroup_max(top);
      XE_UNROLL for (int i = kOwn - 1; i >= 0; --i) best = rank[i] == top ? own(i) : best;
      best = -subgroup_max(-best);
      XE_UNROLL for (int i = 0; i < kOwn; ++i) rank[i] = own(i) == best ? kLowestRank : rank[i];
      if (lane() == 0) chosen[place] = best;
      sum += scores[best];
    }
    barrier();
    const f32 factor = renormalize ? scale * fast_reciprocal(sum + 1e-20f) : scale;
    for (int i = lane(); i < top_k; i += kSubgroupSize) {
      const int e = chosen[i];
      topk_ids[group_id() * top_k + i] = e;
      weights[group_id() * top_k + i] =
          scores[e] * factor * (expert_scales ? expert_scales[e] : 1.f);
    }
  }
};

}  // namespace arc
