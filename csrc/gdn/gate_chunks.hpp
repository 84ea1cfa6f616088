// The last of the three kernels of the chunked delta rule.
#pragma once

#include "gdn/key_head.hpp"

namespace arc {

// Applies the gated RMSNorm to the outputs of ScanChunks, in place. The scan cannot do it, because
// each of its work-groups holds only some of a head's dimensions. Each work-group takes one key
// head of one chunk, and each sub-group one value head of one token at a time.
template <class C>
struct GateChunks {
  using T = typename C::T;

  Out<T> out;         // [tokens, value heads, value_size]; all arguments are as in DeltaStep
  In<T> projected;    // [tokens, ...], for the output gates
  In<T> norm_weight;  // [value_size]
  In<i32> cu_q_lens;  // [sequences + 1]
  i64 out_stride;
  i64 projected_stride;
  i32 short_tokens;
  i32 sequences;
  i32 key_heads;
  i32 ratio;
  i32 key_size;
  i32 value_size;
  i32 grouped;
  i32 sigmoid_gate;
  f32 epsilon;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const int chunk = u32(group_id()) / key_heads, row = row_of_chunk(cu_q_lens, sequences, chunk);
    const KeyHead<GateChunks> head{*this, group_id() - chunk * key_heads};
    const int first = cu_q_lens[row] + (chunk - first_chunk(cu_q_lens, row)) * kChunk;
    const int end = cu_q_lens[row + 1];
    if (end - cu_q_lens[row] <= short_tokens) return;
    for (u32 i = subgroup_id(); i < ratio * kChunk; i += subgroup_count()) {
      const int token = first + i % kChunk, member = i / kChunk;
      if (token >= end) continue;
      head.store_normed(token, member, head.output(token, member),
                        [&](int dim) { return head.output_factor(token, member, dim); });
    }
  }
};

}  // namespace arc
