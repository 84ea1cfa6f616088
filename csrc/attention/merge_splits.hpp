// Merges the partial results of split-KV decode. A work-group takes four values a lane of one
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
  i32 step_keys;

  static constexpr int kBatch = C::kBatch, kWidth = 4 * kSubgroupSize;
  static constexpr int kLocalBytes = C::kSubgroups * (kWidth + 4) * 4;

  struct alignas(16) Four {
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

    // A batch's loads do not wait for each other, nor do its exponentials.
    f32 peak = kNoScore, total = 0.f, sums[4] = {};
    const auto absorb = [&](int first, int stride, int end, auto parts, u32 width, int own) {
      _Pragma("unroll 1") for (; first < end; first += kBatch * stride) {
        f32 peaks[kBatch], totals[kBatch], values[kBatch][4], higher = peak;
        XE_UNROLL for (int i = 0; i < kBatch; ++i) {
          const auto part =
              parts + (first + i * stride < end ? first + i * stride : first) * (width / 4 + 1);
          peaks[i] = part[width / 4].value[0], totals[i] = part[width / 4].value[1];
          XE_UNROLL for (int j = 0; j < 4; ++j) values[i][j] = part[own].value[j];
          higher = xe::fmax(higher, peaks[i]);
        }
        const f32 shrink = fast_exp2(peak - higher);
        peak = higher, total *= shrink;
        XE_UNROLL for (f32& sum : sums) sum *= shrink;
        XE_UNROLL for (int i = 0; i < kBatch; ++i) {
          const f32 weight = first + i * stride < end ? fast_exp2(peaks[i] - peak) : 0.f;
          total += weight * totals[i];
          XE_UNROLL for (int j = 0; j < 4; ++j) sums[j] += weight * values[i][j];
        }
      }
    };
    const auto parts = reinterpret_cast<In<Four>>(partials + i64(row) * splits * (head_size + 4));
    absorb(subgroup_id(), subgroup_count(), count, parts, head_size,
           u32(min(dim, head_size - 1)) / 4);

    const auto shared = reinterpret_cast<Local<Four>>(local),
               mine = shared + subgroup_id() * (kSubgroupSize + 1);
    XE_UNROLL for (int j = 0; j < 4; ++j) mine[lane()].value[j] = sums[j];
    if (lane() == 0) mine[kSubgroupSize].value[0] = peak, mine[kSubgroupSize].value[1] = total;
    barrier();
    if (subgroup_id() != 0 || dim >= head_size) return;
    absorb(1, 1, subgroup_count(), shared, kWidth, lane());
    const f32 factor = normalizer(peak, total, sinks, head);
    XE_UNROLL for (int j = 0; j < 4; ++j) {
      sums[j] *= factor;
      if (gates) {
        sums[j] *=
            sigmoid(to_float(gates[token * gate_token_stride + head * gate_head_stride + dim + j]));
      }
    }
    store_floats(out + token * out_token_stride + head * head_size + dim, sums);
  }
};

}  // namespace arc
