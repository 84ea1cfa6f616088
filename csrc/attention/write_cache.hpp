// The write of new keys and values to an unquantized KV cache.
#pragma once

#include "xe/xe.hpp"

namespace arc {
using namespace xe;

// Copies each token's key and value into its cache slot. Each work-group takes one token. This is a
// launch of its own, before attention, because a work-group cannot safely read what another is
// still writing.
template <class C>
struct WriteCache {
  using T = typename C::T;

  Out<T> cache;   // [pages, kv_heads, page_size, 2 * head_size]
  In<T> keys;     // [tokens, kv_heads, head_size]
  In<T> values;   // [tokens, kv_heads, head_size]
  In<i64> slots;  // [tokens]; negative for padding
  i64 key_token_stride;
  i64 key_head_stride;
  i64 value_token_stride;
  i64 value_head_stride;
  i64 page_stride;
  i64 kv_head_stride;
  i32 slot_stride;
  i32 page_size;
  i32 kv_heads;
  i32 head_size;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const int token = group_id();
    const i64 slot = slots[token];
    if (slot < 0) return;
    const u32 page = u32(slot) / page_size, offset = u32(slot) - page * page_size;
    const Out<T> to = cache + page * page_stride + offset * slot_stride;
    const u32 chunks = head_size / 8;
    for (u32 i = thread_id(); i < kv_heads * chunks; i += thread_count()) {
      const int head = i / chunks, dim = (i - head * chunks) * 8;
      const Words key = load_words(keys + token * key_token_stride + head * key_head_stride + dim);
      const Words value =
          load_words(values + token * value_token_stride + head * value_head_stride + dim);
      store_words(to + head * kv_head_stride + dim, key);
      store_words(to + head * kv_head_stride + head_size + dim, value);
    }
  }
};

}  // namespace arc
