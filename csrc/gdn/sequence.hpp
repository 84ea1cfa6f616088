// Where the Gated DeltaNet (GDN) and Mamba-2 kernels find a sequence's tokens and recurrent states.
// The helpers take the kernel struct itself, and read the arguments that those kernels name alike.
//
// A sequence's states are in the pages that its row of the page table names. The state after a
// step's last token goes to the step's own column of that row, so no state is ever copied.
// journal.hpp says what a step with draft tokens stores instead.
#pragma once

#include "xe/xe.hpp"

namespace arc {
using namespace xe;

inline constexpr int kHead = 128;  // the largest head size of keys and values
inline constexpr int kChunk = 16;  // tokens in a chunk of the chunked forms

XE_FN f32 softplus(f32 x) { return x > 20.f ? x : xe::log1p(xe::exp(x)); }

// Returns the page table's column for the state after `tokens` tokens. Without prefix caching it is
// always the first.
XE_FN int state_column(int tokens, int page_tokens) {
  return page_tokens > 0 && tokens > 0 ? u32(tokens - 1) / u32(page_tokens) : 0;
}

// One row of the batch: its tokens in this step, and the pages of its states.
struct Sequence {
  In<i32> pages;  // the row of the page table, from the step's own column on
  int first_token, length;
  int source;    // the page of the initial state; negative at the start of a sequence
  int boundary;  // the token that completes the previous column's block; negative for none

  template <class Kernel>
  XE_FN Sequence(const Kernel& k, int row) {
    const In<i32> table = k.page_table + row * k.table_stride;
    const int first_page = table[0];  // the usual source, loaded without waiting for the lengths
    const int given_column = k.sources ? k.sources[row] : 0;
    first_token = k.cu_q_lens[row];
    length = k.cu_q_lens[row + 1] - first_token;
    const int end = k.kv_lens[row], computed = end - length;
    const int column = state_column(end, k.page_tokens);
    if (computed < 0) length = 0;
    pages = table + column;
    boundary = column * k.page_tokens - computed - 1;
    const int source_column = k.sources ? given_column : state_column(computed, k.page_tokens);
    const bool continues = computed > 0 && length > 0;
    source = continues ? first_page : -1;
    if (continues && source_column) source = table[source_column];
  }
};

// Returns the number of a sequence's first chunk. Each sequence leaves room for one partial chunk,
// so the number follows from cu_q_lens alone, and a binary search finds the sequence of a chunk.
XE_FN int first_chunk(In<i32> cu_q_lens, int row) { return u32(cu_q_lens[row]) / kChunk + row; }

XE_FN int row_of_chunk(In<i32> cu_q_lens, int rows, int chunk) {
  int low = 0, high = rows;
  while (high - low > 1) {
    const int middle = (low + high) >> 1;
    if (first_chunk(cu_q_lens, middle) <= chunk) low = middle;
    else high = middle;
  }
  return low;
}

// One page of recurrent states, [value heads, value_size, key_size], in fp32, fp16 or bf16. An
// access must be aligned to its own size or to 16 bytes, whichever is less.
struct StatePage {
  Out<u8> base;
  bool is_fp32, is_f16;

  template <class Kernel>
  XE_FN StatePage(const Kernel& k, int page)
      : base(static_cast<Out<u8>>(k.states) + page * k.state_page_bytes),
        is_fp32(k.wide_states),
        is_f16(k.f16_states) {}

  template <int kCount>
  XE_FN void load(f32 (&values)[kCount], i64 at) const {
    if (is_f16) return load_floats(values, reinterpret_cast<In<f16>>(base) + at);
    if (!is_fp32) return load_floats(values, reinterpret_cast<In<bf16>>(base) + at);
    const In<f32> from = reinterpret_cast<In<f32>>(base) + at;
    if constexpr (kCount % 4) load_floats(values, from);
    XE_UNROLL for (int i = 0; i < (kCount % 4 ? 0 : kCount); i += 4) {
      const Words words = load_words(from + i);
      XE_UNROLL for (int j = 0; j < 4; ++j) values[i + j] = bit_cast<f32>(words.word[j]);
    }
  }

  template <int kCount>
  XE_FN void store(i64 at, const f32 (&values)[kCount]) const {
    if (is_f16) return store_floats(reinterpret_cast<Out<f16>>(base) + at, values);
    if (!is_fp32) return store_floats(reinterpret_cast<Out<bf16>>(base) + at, values);
    const Out<f32> to = reinterpret_cast<Out<f32>>(base) + at;
    if constexpr (kCount % 4) store_floats(to, values);
    XE_UNROLL for (int i = 0; i < (kCount % 4 ? 0 : kCount); i += 4) {
      Words words;
      XE_UNROLL for (int j = 0; j < 4; ++j) words.word[j] = bit_cast<u32>(values[i + j]);
      store_words(to + i, words);
    }
  }
};

}  // namespace arc
