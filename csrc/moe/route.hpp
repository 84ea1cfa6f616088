// Chooses each token's experts and their weights. A work-group of one sub-group a token.
// Whatever the logits hold, the choices are distinct experts; ties go to the lowest.
#pragma once

#include "xe/xe.hpp"

namespace arc {
using namespace xe;

template <class C>
struct Route {
  using T = typename C::T;

  Out<i32> choices;       // [tokens, top_k]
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
    // A lane keeps the ranks of its own experts.
    const auto ranks = reinterpret_cast<Local<i32>>(local) + C::kExperts,
               chosen = ranks + C::kExperts;
    const In<T> row = logits + group_id() * logits_stride;
    f32 peak = -kInfinity, total = 0.f;
    for (int e = lane(); e < experts; e += kSubgroupSize)
      peak = xe::fmax(peak, scores[e] = to_float(row[e]));
    peak = subgroup_max(peak);
    for (int e = lane(); e < experts; e += kSubgroupSize) total += fast_exp(scores[e] - peak);
    total = subgroup_sum(total);
    for (int e = lane(); e < experts; e += kSubgroupSize) {
      const f32 logit = scores[e];
      scores[e] = sigmoid ? 1.f / (1.f + fast_exp(-logit)) : fast_exp(logit - peak) / total;
      // Logits have the scores' order, and no ties from underflow.
      ranks[e] = rank_of(bias ? scores[e] + bias[e] : logit);
    }
    barrier();
    if (top_groups < groups) keep_top_groups(ranks, scores, chosen + C::kExperts);

    f32 sum = 0.f;
    for (int i = 0; i < top_k; ++i) {
      i32 rank = kLowestRank, best = 0;
      for (int e = lane(); e < experts; e += kSubgroupSize) {
        if (ranks[e] > rank) rank = ranks[e], best = e;
      }
      const i32 top = subgroup_max(rank);
      best = -subgroup_max(rank == top ? -best : kLowestRank);
      if (u32(best) % kSubgroupSize == lane()) ranks[best] = kLowestRank, chosen[i] = best;
      sum += scores[best];
    }
    barrier();
    const f32 factor = renormalize ? scale / (sum + 1e-20f) : scale;
    for (int i = lane(); i < top_k; i += kSubgroupSize) {
      const int e = chosen[i];
      choices[group_id() * top_k + i] = e;
      weights[group_id() * top_k + i] =
          scores[e] * factor * (expert_scales ? expert_scales[e] : 1.f);
    }
  }
};

}  // namespace arc
