// The second kernel of split-KV decode.
#pragma once

#include "attention/softmax_state.hpp"

namespace arc {

// Merges the partial results of the splits by the online softmax's rule, and stores the normalized
// output. Each work-group takes kWidth dimensions of one head of one token, four per lane. Its
// sub-groups share out the splits, and the first then merges their results through SLM.
//
// A partial result is the unnormalized output, the largest score, the sum of the exponentials, and
// two floats of padding.
template <class C>
struct MergeSplits {
  using T = typename C::T;

  Out<T> out;         // [tokens, heads, head_size]
  In<f32> partials;   // [sequences, decode_tokens, heads, splits, head_size + 4]
  In<i32> kv_lens;    // [sequences]
  In<i32> cu_q_lens;  // [sequences + 1]
  In<f32> sinks;      // [heads] or null
  In<T> gates;        // as for Attention
  i64 out_token_stride;
  i64 gate_token_stride;
  i64 gate_head_stride;
  i32 heads;
  i32 head_size;
  i32 window;
  i32 decode_tokens;
  i32 splits;
  i32 wanted_splits;
  i32 step_keys;  // the kKeys of the Attention kernel

  static constexpr int kBatch = C::kBatch, kWidth = 4 * kSubgroupSize;
  static constexpr int kLocalBytes = C::kSubgroups * (kWidth + 4) * 4;

  struct alignas(16) Float4 {
    f32 value[4];
  };

  XE_FN void run(Local<u8> local) const {
    const u32 strips = ceil_div(head_size, kWidth), row = group_id() / strips;
    const int dim = (group_id() - row * strips) * kWidth + 4 * lane();
    const u32 slot = row / heads, sequence = slot / decode_tokens;
    const int head = row - slot * heads, t = slot - sequence * decode_tokens;
    const int token = cu_q_lens[sequence] + t,
              q_len = cu_q_lens[sequence + 1] - cu_q_lens[sequence];
    const int kv_len = kv_lens[sequence];
    if (t >= q_len || kv_len < q_len) return;
    const int count =
        Splits(kv_len - first_key(kv_len - q_len, window), wanted_splits, splits, step_keys).count;
    if (count == 1) return;  // Attention stored the output itself

    // Splits are merged kBatch at a time, so that their loads and their exponentials overlap.
    f32 max_score = kNoScore, exp_sum = 0.f, acc[4] = {};
    const auto merge = [&](int first, int stride, int end, auto results, u32 width,
                           int lane_index) {
      _Pragma("unroll 1") for (; first < end; first += kBatch * stride) {
        f32 max_scores[kBatch], exp_sums[kBatch], values[kBatch][4], new_max = max_score;
        XE_UNROLL for (int i = 0; i < kBatch; ++i) {
          const auto result =
              results + (first + i * stride < end ? first + i * stride : first) * (width / 4 + 1);
          max_scores[i] = result[width / 4].value[0], exp_sums[i] = result[width / 4].value[1];
          XE_UNROLL for (int j = 0; j < 4; ++j) values[i][j] = result[lane_index].value[j];
          new_max = xe::fmax(new_max, max_scores[i]);
        }
        const f32 rescale = fast_exp2(max_score - new_max);
        max_score = new_max, exp_sum *= rescale;
        XE_UNROLL for (f32& sum : acc) sum *= rescale;
        XE_UNROLL for (int i = 0; i < kBatch; ++i) {
          const f32 weight = first + i * stride < end ? fast_exp2(max_scores[i] - max_score) : 0.f;
          exp_sum += weight * exp_sums[i];
          XE_UNROLL for (int j = 0; j < 4; ++j) acc[j] += weight * values[i][j];
        }
      }
    };
    const auto results =
        reinterpret_cast<In<Float4>>(partials + i64(row) * splits * (head_size + 4));
    merge(subgroup_id(), subgroup_count(), count, results, head_size,
          u32(min(dim, head_size - 1)) / 4);

    const auto shared = reinterpret_cast<Local<Float4>>(local),
               own_result = shared + subgroup_id() * (kSubgroupSize + 1);
    XE_UNROLL for (int j = 0; j < 4; ++j) own_result[lane()].value[j] = acc[j];
    if (lane() == 0) {
      own_result[kSubgroupSize].value[0] = max_score, own_result[kSubgroupSize].value[1] = exp_sum;
    }
    barrier();
    if (subgroup_id() != 0 || dim >= head_size) return;
    merge(1, 1, subgroup_count(), shared, kWidth, lane());
    const f32 factor = normalizer(max_score, exp_sum, sinks, head);
    XE_UNROLL for (int j = 0; j < 4; ++j) {
      acc[j] *= factor;
      if (gates) {
        acc[j] *=
            sigmoid(to_float(gates[token * gate_token_stride + head * gate_head_stride + dim + j]));
      }
    }
    store_floats(out + token * out_token_stride + head * head_size + dim, acc);
  }
};

}  // namespace arc
