// Merges the partial results of split-KV decode. A work-group takes one sub-group's width of one
// head's output, and its sub-groups share the splits.
#pragma once

#include "attention/softmax_state.hpp"

namespace arc {

template <class C>
struct MergeSplits {
  using T = typename C::T;

  Out<T> out;        // [tokens, heads, head_size]
  In<f32> partials;  // [sequences, decode_tokens, heads, splits, head_size + 4]: sums, peak, total
  In<i32> kv_lens;
  In<i32> cu_q_lens;
  In<f32> sinks;  // [heads] or null
  In<T> gates;    // as for Attention
  i64 out_token_stride;
  i64 gate_token_stride;
  i64 gate_head_stride;
  i32 heads;
  i32 head_size;
  i32 window;
  i32 decode_tokens;
  i32 splits;
  i32 wanted_splits;

  static constexpr int kLocalBytes = C::kSubgroups * (kSubgroupSize + 2) * 4;

  XE_FN void run(Local<u8> local) const {
    const u32 strips = ceil_div(head_size, kSubgroupSize), row = group_id() / strips;
    const int dim = (group_id() - row * strips) * kSubgroupSize + lane();
    const u32 slot = row / heads, sequence = slot / decode_tokens;
    const int head = row - slot * heads, t = slot - sequence * decode_tokens;
    const int token = cu_q_lens[sequence] + t,
              q_len = cu_q_lens[sequence + 1] - cu_q_lens[sequence];
    const int kv_len = kv_lens[sequence];
    if (t >= q_len || kv_len < q_len) return;
    const int count =
        Splits(kv_len - first_key(kv_len - q_len, window), wanted_splits, splits).count;
    if (count == 1) return;  // Attention stored the output itself

    // One pass with a running peak, so that no load waits for another.
    f32 peak = kNoScore, total = 0.f, sum = 0.f;
    const auto absorb = [&](f32 its_peak, f32 its_total, f32 its_sum) {
      const f32 higher = xe::fmax(peak, its_peak);
      const f32 ours = fast_exp2(peak - higher), theirs = fast_exp2(its_peak - higher);
      peak = higher;
      total = ours * total + theirs * its_total;
      sum = ours * sum + theirs * its_sum;
    };
    _Pragma("unroll 4") for (int s = subgroup_id(); s < count; s += subgroup_count()) {
      const In<f32> part = partials + (i64(row) * splits + s) * (head_size + 4);
      absorb(part[head_size], part[head_size + 1], part[min(dim, head_size - 1)]);
    }

    const auto shared = [&](int subgroup) {
      return reinterpret_cast<Local<f32>>(local) + subgroup * (kSubgroupSize + 2);
    };
    const Local<f32> mine = shared(subgroup_id());
    mine[2 + lane()] = sum;
    if (lane() == 0) mine[0] = peak, mine[1] = total;
    barrier();
    if (subgroup_id() != 0 || dim >= head_size) return;
    for (int i = 1; i < subgroup_count(); ++i)
      absorb(shared(i)[0], shared(i)[1], shared(i)[2 + lane()]);
    if (gates)
      sum *= sigmoid(to_float(gates[token * gate_token_stride + head * gate_head_stride + dim]));
    out[token * out_token_stride + head * head_size + dim] =
        from_float<T>(sum * normalizer(peak, total, sinks, head));
  }
};

}  // namespace arc
