// Everything between the QKV projection and attention, in one launch.
#pragma once

#include "attention/pack_vector.hpp"
#include "fused/cos_sin_index.hpp"

namespace arc {

// Applies the per-head RMSNorm and RoPE to queries and keys, and writes the keys and values to the
// KV cache. Each sub-group takes one head of one token, and the sub-group of a key stores the value
// too.
//
// With kPacked the cache is quantized, and a work-group is a single sub-group. If the cache format
// applies a Hadamard transform to keys, the queries get it too, which preserves the scores.
template <class C>
struct QkNormRopeKvWrite {
  using T = typename C::T;

  Out<T> queries_out;    // [tokens, heads, head_size], contiguous
  Out<T> cache;          // [pages, kv_heads, page_size, 2 * head_size]
  Out<void> packed;      // kPacked: replaces `cache`, as in Attention
  In<f32> centroids;     // [16], for keys that are coded with centroids
  In<T> queries;         // [tokens, heads, head_size]
  In<T> keys;            // [tokens, kv_heads, head_size], the last two contiguous
  In<T> values;          // as keys, and aligned
  In<T> query_weight;    // [head_size]; null for no norms
  In<T> key_weight;      // [head_size], or null
  In<T> cos;             // [positions, pairs]
  In<T> sin;             // [positions, pairs]
  In<i64> positions;     // see cos_sin_index
  In<i32> axis_of_pair;  // [pairs] or null
  In<i64> slots;         // [slot_count]; negative for padding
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
  i32 key_coding;   // see Coding in packed_block.hpp
  i32 value_coding;
  f32 key_scale;
  f32 value_scale;
  f32 epsilon;
  f32 weight_offset;  // added to the norms' weights, as in RmsNorm

  static constexpr int kLocalBytes = C::kPacked ? 512 * 4 : 0;

  XE_FN f32 inverse_rms(In<T> head) const {
    f32 squares = 0.f;
    for (int i = lane(); i < head_size; i += kSubgroupSize) {
      squares += to_float(head[i]) * to_float(head[i]);
    }
    return xe::rsqrt(subgroup_sum(squares) / head_size + epsilon);
  }

  // Writes one head to `to`, normalized if there is a `weight`, and rotated.
  template <class V, class Pointer>
  XE_FN void norm_and_rope(Pointer to, In<T> from, In<T> weight, int token) const {
    const f32 factor = weight ? inverse_rms(from) : 1.f;
    const auto normed = [&](int i) {
      const f32 x = to_float(from[i]);
      return weight ? x * factor * (to_float(weight[i]) + weight_offset) : x;
    };
    _Pragma("unroll 2") for (int i = lane(); i < pairs; i += kSubgroupSize) {
      const int first = interleaved ? 2 * i : i, second = first + (interleaved ? 1 : pairs);
      const i64 angle = cos_sin_index(*this, token, i);
      const f32 c = to_float(cos[angle]), s = to_float(sin[angle]);
      const f32 a = normed(first), b = normed(second);
      to[first] = from_float<V>(a * c - b * s);
      to[second] = from_float<V>(b * c + a * s);
    }
    for (int i = 2 * pairs + lane(); i < head_size; i += kSubgroupSize) {
      to[i] = from_float<V>(normed(i));
    }
  }

  // Leaves a query or a key in SLM, in the basis in which attention multiplies them.
  XE_FN void stage(Local<f32> to, In<T> from, In<T> weight, int token) const {
    norm_and_rope<f32>(to, from, weight, token);
    barrier();
    if (key_coding >= kCentroids4) hadamard(to, head_size);
  }

  XE_FN void process_query(Local<f32> staged, int token, int head) const {
    const Out<T> to = queries_out + (i64(token) * heads + head) * head_size;
    const In<T> from = queries + token * query_stride + head * query_head_stride;
    if constexpr (C::kPacked) {
      stage(staged, from, query_weight, token);
      for (int i = lane(); i < head_size; i += kSubgroupSize) to[i] = from_float<T>(staged[i]);
    } else {
      norm_and_rope<T>(to, from, query_weight, token);
    }
  }

  XE_FN void run(Local<u8> local) const {
    const u32 index = group_id() * subgroup_count() + subgroup_id(), all_heads = heads + kv_heads;
    const int token = index / all_heads, head = index - token * all_heads, kv_head = head - heads;
    const auto staged = reinterpret_cast<Local<f32>>(local);
    if (token >= tokens) return;
    if (kv_head < 0) return process_query(staged, token, head);
    const i64 slot = token < slot_count ? slots[token] : -1;
    if (slot < 0) return;
    const u32 page = u32(slot) / page_size, offset = u32(slot) - page * page_size;
    const i64 start = page * page_stride + kv_head * kv_head_stride;
    const In<T> key = keys + token * key_stride + kv_head * head_size;
    const In<T> value = values + token * value_stride + kv_head * head_size;
    if constexpr (C::kPacked) {
      const Out<u8> block = static_cast<Out<u8>>(packed) + start + (offset & ~15) * slot_stride;
      const VectorPacker packer{staged, head_size};
      stage(staged, key, key_weight, token);
      packer.store(block, PackedPart(*this, false), offset & 15, key_scale, centroids);
      barrier();
      for (int i = lane(); i < head_size; i += kSubgroupSize) staged[i] = to_float(value[i]);
      packer.store(block, PackedPart(*this, true), offset & 15, value_scale, centroids);
    } else {
      const Out<T> to = cache + start + offset * slot_stride;
      for (int i = 8 * lane(); i < head_size; i += 8 * kSubgroupSize) {
        store_words(to + head_size + i, load_words(value + i));
      }
      norm_and_rope<T>(to, key, key_weight, token);
    }
  }
};

}  // namespace arc
