// The GEMV of a few rows with 16-bit weights. The weights stay in torch's row-major layout, which
// oneDNN needs for larger GEMMs, so the lanes run along K and no matrix tile is used.
#pragma once

#include "gemm/split_k.hpp"

namespace arc {

// Computes out = x weight^T + bias, optionally followed by a gated activation. Each work-group
// computes kOutputs output channels for kRows rows of x, and its sub-groups split K.
template <class C>
struct DenseGemv {
  using T = typename C::T;

  Out<T> out;    // [rows, n], contiguous
  In<T> x;       // [rows, k], contiguous
  In<T> weight;  // [n, k]
  In<T> bias;    // [n] or null
  i64 weight_stride;
  i32 rows;
  i32 n;
  i32 k;           // a multiple of 8
  i32 row_blocks;  // work-groups that share the rows
  i32 activation;  // see split_k.hpp

  static constexpr int kSums = C::kRows * C::kOutputs;
  static constexpr int kLocalBytes = C::kMaxSplits * kSums * 4;

  static XE_FN f32 dot(u32 a, u32 b, f32 sum) {
    return sum + low_of<T>(a) * low_of<T>(b) + high_of<T>(a) * high_of<T>(b);
  }

  XE_FN void run(Local<u8> local) const {
    const SplitK split(activation);
    const u32 block = u32(group_id()) / row_blocks;
    const int first_output = block * C::kOutputs;
    const int first_row = (group_id() - block * row_blocks) * C::kRows;
    In<u32> weights[C::kOutputs], inputs[C::kRows];
    XE_UNROLL for (int o = 0; o < C::kOutputs; ++o) {
      const int row = min(first_output + o, n - 1) + split.half() * n;
      weights[o] = reinterpret_cast<In<u32>>(weight + row * weight_stride);
    }
    XE_UNROLL for (int r = 0; r < C::kRows; ++r) {
      inputs[r] = reinterpret_cast<In<u32>>(x + min(first_row + r, rows - 1) * k);
    }

    f32 acc[C::kRows][C::kOutputs] = {};
    const int words = k / 2, blocked_words = words & -kBlockWords;
    const int stride = split.count() * kBlockWords;
    _Pragma("unroll 2") for (int i = split.index() * kBlockWords; i < blocked_words; i += stride) {
      Words w[C::kOutputs];
      XE_UNROLL for (int o = 0; o < C::kOutputs; ++o) w[o] = stream_block(weights[o] + i);
      XE_UNROLL for (int r = 0; r < C::kRows; ++r) {
        const Words v = load_block(inputs[r] + i);
        XE_UNROLL for (int j = 0; j < 4; ++j) {
          XE_UNROLL for (int o = 0; o < C::kOutputs; ++o) {
            acc[r][o] = dot(w[o].word[j], v.word[j], acc[r][o]);
          }
        }
      }
    }
    // The words after the last whole block are read one per lane.
    const int tail = blocked_words + split.index() * kSubgroupSize + lane();
    for (int i = tail; i < words; i += split.count() * kSubgroupSize) {
      XE_UNROLL for (int r = 0; r < C::kRows; ++r) {
        XE_UNROLL for (int o = 0; o < C::kOutputs; ++o) {
          acc[r][o] = dot(weights[o][i], inputs[r][i], acc[r][o]);
        }
      }
    }

    const auto partials = reinterpret_cast<Local<f32>>(local);
    XE_UNROLL for (int i = 0; i < kSums; ++i) {
      const f32 sum = subgroup_sum(acc[i / C::kOutputs][i % C::kOutputs]);
      if (lane() == 0) partials[subgroup_id() * kSums + i] = sum;
    }
    barrier();
    for (int i = thread_id(); i < kSums; i += thread_count()) {
      const int row = first_row + i / C::kOutputs, output = first_output + i % C::kOutputs;
      if (row >= rows || output >= n) continue;
      const auto epilogue = [&](int at, f32 sum) { return with_bias<T>(sum, bias, at); };
      out[i64(row) * n + output] =
          from_float<T>(split.result<f32>(partials + i, kSums, output, n, epilogue));
    }
  }
};

}  // namespace arc
