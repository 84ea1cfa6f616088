// Rotary position embedding (RoPE).
#pragma once

#include "fused/cos_sin_index.hpp"

namespace arc {

// Applies RoPE to queries and keys, out of place. Each sub-group takes one head of one token, and
// its lanes share out the pairs of dimensions.
template <class C>
struct Rotary {
  using T = typename C::T;

  Out<T> queries_out;    // [tokens, query_heads, head_size], contiguous
  Out<T> keys_out;       // [tokens, key_heads, head_size], contiguous
  In<T> queries;         // [tokens, query_heads, head_size]
  In<T> keys;            // [tokens, key_heads, head_size]
  In<T> cos;             // [positions, pairs]
  In<T> sin;             // [positions, pairs]
  In<i64> positions;     // see cos_sin_index
  In<i32> axis_of_pair;  // [pairs] or null
  i64 query_token_stride;
  i64 query_head_stride;
  i64 key_token_stride;
  i64 key_head_stride;
  i64 table_stride;
  i64 axis_stride;
  i32 tokens;
  i32 query_heads;
  i32 key_heads;
  i32 head_size;
  i32 pairs;        // the first 2 * pairs dimensions rotate
  i32 interleaved;  // partners are neighbours (GPT-J), not half the rotated width apart (NeoX)

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const u32 index = group_id() * subgroup_count() + subgroup_id();
    const u32 heads = query_heads + key_heads;
    const int token = index / heads, head = index - token * heads, key_head = head - query_heads;
    if (token >= tokens) return;
    const In<T> from = key_head < 0
                           ? queries + token * query_token_stride + head * query_head_stride
                           : keys + token * key_token_stride + key_head * key_head_stride;
    const Out<T> to = key_head < 0 ? queries_out + i64(token * query_heads + head) * head_size
                                   : keys_out + i64(token * key_heads + key_head) * head_size;
    const auto rotate = [&](int pair, int first, int second) {
      const i64 angle = cos_sin_index(*this, token, pair);
      const f32 c = to_float(cos[angle]), s = to_float(sin[angle]);
      const f32 a = to_float(from[first]), b = to_float(from[second]);
      to[first] = from_float<T>(a * c - b * s);
      to[second] = from_float<T>(b * c + a * s);
    };
    for (int i = lane(); i < pairs; i += kSubgroupSize) {
      if (interleaved) rotate(i, 2 * i, 2 * i + 1);
      else rotate(i, i, pairs + i);
    }
    for (int i = 2 * pairs + lane(); i < head_size; i += kSubgroupSize) to[i] = from[i];
  }
};

}  // namespace arc
