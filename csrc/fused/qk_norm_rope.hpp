// Everything between the QKV projection and attention, in one launch.
#pragma once

#include "attention/pack_vector.hpp"
#include "fused/cos_sin_index.hpp"
#include "xe/divide.hpp"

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
  In<i64> positions;     // see cos_sin_row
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
  i64 by_all_heads;  // for divide(), as is the next
  i64 by_page_size;
  i32 slot_stride;
  i32 page_size;
  i32 tokens;
  i32 slot_count;
  i32 heads;
  i32 kv_heads;
  i32 head_size;
  i32 pairs;        // the first 2 * pairs dimensions rotate
  i32 interleaved;  // 1 if partners are neighbours (GPT-J), 0 if `pairs` apart (NeoX)
  i32 key_coding;   // see Coding in packed_block.hpp
  i32 value_coding;
  f32 key_scale;
  f32 value_scale;
  f32 epsilon;
  f32 weight_offset;  // added to the norms' weights, as in RmsNorm

  static constexpr int kLocalBytes = C::kPacked ? 512 * 4 : 0;
  static_assert(!C::kPacked || C::kSubgroups == 1, "a sub-group may return before a barrier");

  // All that a lane needs from memory to rotate kBatch pairs of dimensions.
  struct Pairs {
    T x[C::kBatch][2], weight[C::kBatch][2], cos[C::kBatch], sin[C::kBatch];
  };

  // Lanes past the last pair repeat it.
  XE_FN u32 pair_at(int first, int i) const {
    return min(first + i * kSubgroupSize + lane(), pairs - 1);
  }
  XE_FN u32 partner_offset() const { return interleaved ? 1 : pairs; }

  // The rows of the tables for a batch of pairs. They start the longest chain of loads.
  struct Rows {
    u32 of_pair[C::kBatch];
  };

  XE_FN Rows load_rows(int token, int first) const {
    Rows rows = {};
    if (first >= pairs) return rows;
    if (axis_of_pair) {
      XE_UNROLL for (int i = 0; i < C::kBatch; ++i) {
        rows.of_pair[i] = cos_sin_row(*this, token, pair_at(first, i));
      }
    } else {
      rows.of_pair[0] = cos_sin_row(*this, token, 0);
    }
    return rows;
  }

  // Nothing here uses the values, so the loads overlap with each other and with what follows.
  XE_FN Pairs load_pairs(In<T> from, In<T> weight, const Rows& rows, int first) const {
    Pairs loaded = {};
    if (first >= pairs) return loaded;
    const auto load = [&](T(&both)[C::kBatch][2], In<T> head) {
      XE_UNROLL for (int i = 0; i < C::kBatch; ++i) {
        const In<T> at = head + (pair_at(first, i) << interleaved);
        both[i][0] = *at, both[i][1] = at[partner_offset()];
      }
    };
    load(loaded.x, from);
    if (weight) load(loaded.weight, weight);
    XE_UNROLL for (int i = 0; i < C::kBatch; ++i) {
      const u64 row = axis_of_pair ? rows.of_pair[i] : rows.of_pair[0];
      const u64 angle = row * u32(table_stride) + pair_at(first, i);
      loaded.cos[i] = cos[angle], loaded.sin[i] = sin[angle];
    }
    return loaded;
  }

  // Calls use(dimension, load(dimension)) for a lane's dimensions from `first` on. The loads of a
  // batch go out together, and one past the end repeats the last.
  template <class Load, class Use>
  XE_FN void for_each_dim(int first, Load load, Use use) const {
    constexpr int count = 2 * C::kBatch;
    _Pragma("unroll 1") for (; first < head_size; first += count * kSubgroupSize) {
      const auto dim = [&](int i) { return first + i * kSubgroupSize + lane(); };
      f32 values[count];
      XE_UNROLL for (int i = 0; i < count; ++i) values[i] = load(u32(min(dim(i), head_size - 1)));
      XE_UNROLL for (int i = 0; i < count; ++i) {
        if (dim(i) < head_size) use(u32(dim(i)), values[i]);
      }
    }
  }

  // Writes one head to `to`, normalized if there is a `weight`, and rotated. `loaded` holds its
  // first pairs.
  template <class V, class Pointer>
  XE_FN void norm_and_rope(Pointer to, Pairs loaded, In<T> from, In<T> weight, int token) const {
    f32 factor = 1.f;
    if (weight) {
      f32 squares = 0.f;
      for_each_dim(
          0, [&](u32 dim) { return to_float(from[dim]); }, [&](u32, f32 x) { squares += x * x; });
      factor = xe::rsqrt(subgroup_sum(squares) * fast_reciprocal(head_size) + epsilon);
    }
    const auto normed = [&](T x, T scale) {
      return weight ? to_float(x) * factor * (to_float(scale) + weight_offset) : to_float(x);
    };
    _Pragma("unroll 1") for (int first = 0; first < pairs;) {
      XE_UNROLL for (int i = 0; i < C::kBatch; ++i) {
        const f32 c = to_float(loaded.cos[i]), s = to_float(loaded.sin[i]);
        const f32 a = normed(loaded.x[i][0], loaded.weight[i][0]),
                  b = normed(loaded.x[i][1], loaded.weight[i][1]);
        const Pointer at = to + (pair_at(first, i) << interleaved);
        if (first + i * kSubgroupSize + lane() < pairs) {
          *at = from_float<V>(a * c - b * s);
          at[partner_offset()] = from_float<V>(b * c + a * s);
        }
      }
      first += C::kBatch * kSubgroupSize;
      if (first < pairs) loaded = load_pairs(from, weight, load_rows(token, first), first);
    }
    const In<T> scales = weight ? weight : from;  // without a weight, they are not used
    for_each_dim(
        2 * pairs, [&](u32 dim) { return normed(from[dim], scales[dim]); },
        [&](u32 dim, f32 x) { to[dim] = from_float<V>(x); });
  }

  XE_FN void run(Local<u8> local) const {
    const u32 index = group_id() * subgroup_count() + subgroup_id();
    const int token = divide(index, by_all_heads), head = index - token * (heads + kv_heads);
    if (token >= tokens) return;
    const Rows rows = load_rows(token, 0);
    const int kv_head = head - heads;
    const bool is_key = kv_head >= 0;
    const In<T> from = is_key ? keys + token * key_stride + kv_head * head_size
                              : queries + token * query_stride + head * query_head_stride;
    const In<T> weight = is_key ? key_weight : query_weight;
    const In<T> value = values + token * value_stride + kv_head * head_size;
    const Out<T> query_out = queries_out + (i64(token) * heads + head) * head_size;

    // No load waits for the slot.
    const i64 slot = is_key && token < slot_count ? slots[token] : -1;
    [[maybe_unused]] Words value_words = {};
    if (!C::kPacked && is_key && 8 * lane() < head_size)
      value_words = load_words(value + 8 * lane());
    const Pairs loaded = load_pairs(from, weight, rows, 0);
    if (is_key && slot < 0) return;
    const u32 page = divide(slot, by_page_size), offset = u32(slot) - page * page_size;
    const i64 start = page * page_stride + kv_head * kv_head_stride;
    if constexpr (C::kPacked) {
      // SLM gets the query or the key in the basis in which attention multiplies them.
      const auto staged = reinterpret_cast<Local<f32>>(local);
      norm_and_rope<f32>(staged, loaded, from, weight, token);
      barrier();
      if (key_coding >= kCentroids4) hadamard(staged, head_size);
      if (!is_key) {
        for (int i = lane(); i < head_size; i += kSubgroupSize)
          query_out[i] = from_float<T>(staged[i]);
        return;
      }
      const Out<u8> block = static_cast<Out<u8>>(packed) + start + (offset & ~15) * slot_stride;
      const VectorPacker packer{staged, head_size};
      packer.store(block, PackedPart(*this, false), offset & 15, key_scale, centroids);
      barrier();
      for (int i = lane(); i < head_size; i += kSubgroupSize) staged[i] = to_float(value[i]);
      packer.store(block, PackedPart(*this, true), offset & 15, value_scale, centroids);
    } else {
      const Out<T> to = is_key ? cache + start + offset * slot_stride : query_out;
      _Pragma("unroll 1") for (int i = 8 * lane(); is_key && i < head_size;) {
        store_words(to + head_size + i, value_words);
        if ((i += 8 * kSubgroupSize) < head_size) value_words = load_words(value + i);
      }
      norm_and_rope<T>(to, loaded, from, weight, token);
    }
  }
};

}  // namespace arc
