// The second kernel of split-KV decode.
#pragma once

#include "attention/partials.hpp"
#include "xe/divide.hpp"

namespace arc {

// Merges the partial results of the splits, and stores the normalized output. Each work-group takes
// kWidth dimensions of one head of one token, four per lane. Its sub-groups share out the splits,
// and the first then merges their results through SLM.
template <class C>
struct MergeSplits {
  using T = typename C::T;

  Out<T> out;         // [tokens, heads, head_size]
  In<f32> partials;   // [sequences, decode_tokens, heads, splits, head_size + 4]
  In<i32> kv_lens;    // [sequences]
  In<i32> cu_q_lens;  // [sequences + 1]
  In<f32> sinks;      // [heads] or null
  In<T> gates;        // as for Decode
  i64 out_token_stride;
  i64 gate_token_stride;
  i64 gate_head_stride;
  i64 by_strips;  // for divide(), as are the next two; a strip is kWidth dimensions
  i64 by_heads;
  i64 by_decode_tokens;
  i32 heads;
  i32 head_size;
  i32 window;
  i32 decode_tokens;
  i32 splits;
  i32 wanted_splits;
  i32 shortest_bits;
  i32 step_keys;  // the kKeys of the Decode kernel

  static constexpr int kBatch = C::kBatch, kWidth = 4 * kSubgroupSize;
  static constexpr int kLocalBytes = C::kSubgroups * (kWidth + 4) * 4;

  XE_FN void run(Local<u8> local) const {
    const u32 strips = ceil_div(head_size, kWidth), row = divide(group_id(), by_strips);
    const int dim = (group_id() - row * strips) * kWidth + 4 * lane();
    const u32 slot = divide(row, by_heads), sequence = divide(slot, by_decode_tokens);
    const int head = row - slot * heads, t = slot - sequence * decode_tokens;
    const int token = cu_q_lens[sequence] + t,
              q_len = cu_q_lens[sequence + 1] - cu_q_lens[sequence];
    const int kv_len = kv_lens[sequence];
    if (t >= q_len || kv_len < q_len) return;
    const int keys = kv_len - first_key(kv_len - q_len, window);
    const int count = Splits(keys, wanted_splits, splits, step_keys, shortest_bits).count;
    if (count == 1) return;  // Decode stored the output itself

    T gate[4] = {};
    if (subgroup_id() == 0 && dim < head_size) load_gates(gate, *this, token, head, dim);
    MergedOutput merged;
    const In<f32> results = partials + i64(row) * splits * (head_size + 4);
    // A sub-group gets a whole batch, so that few splits need no second stage.
    const int sharers = min(ceil_div(count, kBatch), subgroup_count());
    if (subgroup_id() < sharers) {
      merged.merge<kBatch>([&](u32 at) { return load_words(results + at); }, subgroup_id(), sharers,
                           count, head_size, min(dim, head_size - 4));
    }
    if (sharers > 1) {
      const auto shared = reinterpret_cast<Local<f32>>(local),
                 own = shared + subgroup_id() * (kWidth + 4);
      XE_UNROLL for (int j = 0; j < 4; ++j) own[4 * lane() + j] = merged.acc[j];
      if (lane() == 0) own[kWidth] = merged.max_score, own[kWidth + 1] = merged.exp_sum;
      barrier();
      const auto load = [&](u32 at) {
        Words words;
        XE_UNROLL for (int j = 0; j < 4; ++j) words.word[j] = bit_cast<u32>(shared[at + j]);
        return words;
      };
      if (subgroup_id() == 0) merged.merge<4>(load, 1, 1, sharers, kWidth, 4 * lane());
    }
    if (subgroup_id() != 0 || dim >= head_size) return;
    merged.store<T>(out + token * out_token_stride + head * head_size + dim, sinks, head, gates,
                    gate);
  }
};

}  // namespace arc
