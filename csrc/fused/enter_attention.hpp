// All that lies between the QKV projection and attention: the per-head RMSNorm of queries and keys,
// rotary embedding and the cache write. A sub-group takes one head of one token; that of a key also
// stores the value.
#pragma once

#include "fused/angles.hpp"

namespace arc {

template <class C>
struct EnterAttention {
  using T = typename C::T;

  Out<T> queries_out;  // [tokens, heads, head_size], contiguous
  Out<T> cache;        // [pages, kv_heads, page_size, 2 * head_size]
  In<T> queries;       // [tokens, heads, head_size]
  In<T> keys;          // [tokens, kv_heads, head_size], the last two contiguous
  In<T> values;        // as keys, and aligned
  In<T> query_weight;  // [head_size]; null for no norms
  In<T> key_weight;
  In<T> cos;  // [positions, pairs]
  In<T> sin;
  In<i64> positions;  // see angle_index
  In<i32> axis_of_pair;
  In<i64> slots;  // [slot_count]; negative for padding
  i64 query_stride;
  i64 query_head_stride;
  i64 key_stride;
  i64 value_stride;
  i64 table_stride;
  i64 axis_stride;
  i64 page_stride;
  i64 kv_head_stride;
  i32 slot_stride;
  i32 page_size;
  i32 tokens;
  i32 slot_count;
  i32 heads;
  i32 kv_heads;
  i32 head_size;
  i32 pairs;        // the first 2 * pairs dimensions rotate
  i32 interleaved;  // partners are neighbours (GPT-J), not `pairs` apart (NeoX)
  f32 epsilon;
  f32 weight_offset;

  static constexpr int kLocalBytes = 0;

  XE_FN f32 inverse_rms(In<T> head) const {
    f32 squares = 0.f;
    for (int i = lane(); i < head_size; i += kSubgroupSize) {
      squares += to_float(head[i]) * to_float(head[i]);
    }
    return xe::rsqrt(subgroup_sum(squares) / head_size + epsilon);
  }

  XE_FN void transform(Out<T> to, In<T> from, In<T> weight, int token) const {
    const f32 factor = weight ? inverse_rms(from) : 1.f;
    const auto normed = [&](int i) {
      const f32 x = to_float(from[i]);
      return weight ? x * factor * (to_float(weight[i]) + weight_offset) : x;
    };
    _Pragma("unroll 2") for (int i = lane(); i < pairs; i += kSubgroupSize) {
      const int first = interleaved ? 2 * i : i, second = first + (interleaved ? 1 : pairs);
      const i64 angle = angle_index(*this, token, i);
      const f32 c = to_float(cos[angle]), s = to_float(sin[angle]);
      const f32 a = normed(first), b = normed(second);
      to[first] = from_float<T>(a * c - b * s);
      to[second] = from_float<T>(b * c + a * s);
    }
    for (int i = 2 * pairs + lane(); i < head_size; i += kSubgroupSize) {
      to[i] = from_float<T>(normed(i));
    }
  }

  XE_FN void run(Local<u8>) const {
    const u32 index = group_id() * subgroup_count() + subgroup_id(), all = heads + kv_heads;
    const int token = index / all, head = index - token * all, kv_head = head - heads;
    if (token >= tokens) return;
    if (kv_head < 0) {
      return transform(queries_out + (i64(token) * heads + head) * head_size,
                       queries + token * query_stride + head * query_head_stride, query_weight,
                       token);
    }
    const i64 slot = token < slot_count ? slots[token] : -1;
    if (slot < 0) return;
    const u32 page = u32(slot) / page_size, offset = u32(slot) - page * page_size;
    const Out<T> to = cache + page * page_stride + kv_head * kv_head_stride + offset * slot_stride;
    const In<T> value = values + token * value_stride + kv_head * head_size;
    for (int i = 8 * lane(); i < head_size; i += 8 * kSubgroupSize) {
      store_words(to + head_size + i, load_words(value + i));
    }
    transform(to, keys + token * key_stride + kv_head * head_size, key_weight, token);
  }
};

}  // namespace arc
