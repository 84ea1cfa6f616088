// The MoE router's top-k.
#pragma once

#include "xe/xe.hpp"

namespace arc {
using namespace xe;

// Scores the experts with a softmax or a sigmoid, and chooses each token's top_k experts and their
// weights. A work-group is a single sub-group and takes one token. Whatever the logits hold, NaN
// included, the chosen experts are distinct, and ties go to the lowest id.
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

  static constexpr int kLocalBytes = 4 * C::kExperts * 4;

  // Each lane keeps the sort keys of kLaneExperts experts in registers.
  static constexpr int kLaneExperts = C::kExperts / kSubgroupSize;
  static XE_FN int lane_expert(int i) { return i * kSubgroupSize + lane(); }

  // Masks the experts outside the best `top_groups` groups. A group's score is that of its best
  // expert, or with a bias the sum of its best two.
  XE_FN void keep_top_groups(Local<i32> sort_keys, Local<f32> scores, Local<i32> group_keys) const {
    const u32 size = u32(experts) / groups;
    for (int g = lane(); g < groups; g += kSubgroupSize) {
      f32 best = -kInfinity, second = -kInfinity;
      for (u32 e = g * size; e < (g + 1) * size; ++e) {
        const f32 key = scores[e] + (bias ? bias[e] : 0.f);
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
      if (ahead >= top_groups) sort_keys[e] = kLowestKey;
    }
  }

  XE_FN void run(Local<u8> local) const {
    const auto scores = reinterpret_cast<Local<f32>>(local);
    const auto sort_keys = reinterpret_cast<Local<i32>>(local) + C::kExperts,
               chosen = sort_keys + C::kExperts;
    const In<T> row = logits + group_id() * logits_stride;
    f32 logit[kLaneExperts], max_logit = -kInfinity, total = 0.f;
    XE_UNROLL for (int i = 0; i < kLaneExperts; ++i) {
      logit[i] = to_float(row[min(lane_expert(i), experts - 1)]);
    }
    XE_UNROLL for (int i = 0; i < kLaneExperts; ++i) max_logit = xe::fmax(max_logit, logit[i]);
    max_logit = subgroup_max(max_logit);
    XE_UNROLL for (int i = 0; i < kLaneExperts; ++i) {
      total += lane_expert(i) < experts ? fine_exp(logit[i] - max_logit) : 0.f;
    }
    const f32 inverse_total = fast_reciprocal(subgroup_sum(total));
    i32 lane_keys[kLaneExperts];
    XE_UNROLL for (int i = 0; i < kLaneExperts; ++i) {
      const f32 score = scores[lane_expert(i)] =
          sigmoid ? fine_sigmoid(logit[i]) : fine_exp(logit[i] - max_logit) * inverse_total;
      // Logits sort as the scores do, but do not tie when the scores underflow.
      lane_keys[i] = lane_expert(i) < experts
                         ? sort_key(bias ? score + bias[lane_expert(i)] : logit[i])
                         : kLowestKey;
    }
    barrier();
    if (top_groups < groups) {
      XE_UNROLL for (int i = 0; i < kLaneExperts; ++i) sort_keys[lane_expert(i)] = lane_keys[i];
      keep_top_groups(sort_keys, scores, chosen + C::kExperts);
      XE_UNROLL for (int i = 0; i < kLaneExperts; ++i) lane_keys[i] = sort_keys[lane_expert(i)];
    }

    f32 sum = 0.f;
    _Pragma("unroll 1") for (int choice = 0; choice < top_k; ++choice) {
      i32 top = kLowestKey, best = C::kExperts;
      XE_UNROLL for (int i = 0; i < kLaneExperts; ++i) top = max(top, lane_keys[i]);
      top = subgroup_max(top);
      XE_UNROLL for (int i = kLaneExperts - 1; i >= 0; --i) {
        best = lane_keys[i] == top ? lane_expert(i) : best;
      }
      best = -subgroup_max(-best);
      XE_UNROLL for (int i = 0; i < kLaneExperts; ++i) {
        lane_keys[i] = lane_expert(i) == best ? kLowestKey : lane_keys[i];
      }
      if (lane() == 0) chosen[choice] = best;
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
