// The end of a tiled GEMM: the bias, the gated activation and the store, eight outputs at a time.
#pragma once

#include "fused/activations.hpp"

namespace arc {

// `to` is 16-byte aligned.
XE_FN void store_sums(Out<f32> to, const f32 (&sums)[8]) {
  XE_UNROLL for (int first = 0; first < 8; first += 4) {
    Words words;
    XE_UNROLL for (int i = 0; i < 4; ++i) words.word[i] = bit_cast<u32>(sums[first + i]);
    store_words(to + first, words);
  }
}

// Finishes the eight outputs from `output` on of a row of n. `read(sums, half)` fetches their sums,
// where half 1 is the up projection. `bias` is [halves, n] or null.
template <class T, class Read>
XE_FN void finish_outputs(Out<T> row, int output, int n, In<T> bias, int activation, Read read) {
  const auto biased = [&](f32 (&sums)[8], int half) {
    read(sums, half);
    if (!bias) return;
    XE_UNROLL for (int i = 0; i < 8; ++i) {
      sums[i] += to_float(bias[half * n + min(output + i, n - 1)]);
    }
  };
  f32 values[8];
  biased(values, 0);
  if (activation != kNoActivation) {
    f32 up[8];
    biased(up, 1);
    // With the usual activation as a constant, its eight evaluations overlap.
    if (activation == kSilu) {
      XE_UNROLL for (int i = 0; i < 8; ++i) values[i] = gate(values[i], up[i], kSilu);
    } else {
      XE_UNROLL for (int i = 0; i < 8; ++i) values[i] = gate(values[i], up[i], activation);
    }
  }
  if (n % 8 == 0) return store_floats(row + output, values);
  XE_UNROLL for (int i = 0; i < 8; ++i) {
    if (output + i < n) row[output + i] = from_float<T>(values[i]);
  }
}

// Adds the partial sums of work-groups that split K, in a fixed order, and finishes them. Each
// thread takes eight outputs.
template <class C>
struct SumSplits {
  using T = typename C::T;

  Out<T> out;        // [rows, n], contiguous
  In<f32> partials;  // [splits, rows, halves, n]
  In<T> bias;        // [halves, n] or null
  i32 rows;
  i32 n;  // a multiple of 8
  i32 splits;
  i32 activation;  // see fused/activations.hpp

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const u32 first = 8 * (group_id() * thread_count() + thread_id()), row = first / u32(n);
    if (row >= rows) return;
    const int output = first - row * n, pitch = n << (activation != kNoActivation);
    finish_outputs<T>(out + row * n, output, n, bias, activation, [&](f32 (&sums)[8], int half) {
      In<f32> from = partials + (row * pitch + half * n + output);
      XE_UNROLL for (f32& sum : sums) sum = 0;
      _Pragma("unroll 4") for (int split = 0; split < splits; ++split, from += rows * pitch) {
        const Words words[2] = {load_words(from), load_words(from + 4)};
        XE_UNROLL for (int i = 0; i < 8; ++i) sums[i] += bit_cast<f32>(words[i / 4].word[i % 4]);
      }
    });
  }
};

}  // namespace arc
