// The GEMV of a few rows with 16-bit weights. The weights stay in torch's row-major layout, which
// oneDNN needs for larger GEMMs, so the lanes run along K and no matrix tile is used.
#pragma once

#include "fused/deferred_norm.hpp"
#include "gemm/split_k.hpp"

namespace arc {

// Computes out = x weight^T + bias, optionally followed by a gated activation. Each work-group
// computes kOutputs output channels for kRows rows of x, and its sub-groups split K.
//
// It can be on either side of a deferred RMSNorm. As a consumer it sums the squares of the hidden
// states in its main loop: its work-groups are too short-lived to wait for the partial sums. The
// first work-groups may compute a side projection, a second small GEMV of the same x.
template <class C>
struct DenseGemv {
  using T = typename C::T;

  Out<T> out;      // [rows, n], contiguous
  In<T> x;         // [rows, k], contiguous
  In<T> weight;    // [n, k]
  In<T> bias;      // [n] or null
  In<T> hidden;    // [rows, k], whose RMSNorm x defers; or null
  In<T> residual;  // see NormProducer for this and the next three
  In<T> norm_weight;
  Out<T> scaled_out;
  Out<f32> squares_out;
  Out<T> side_out;    // [rows, side_n], contiguous
  In<T> side_weight;  // [side_n, k], contiguous
  i64 weight_stride;
  i32 rows;
  i32 n;
  i32 k;           // a multiple of 8
  i32 row_blocks;  // work-groups that share the rows
  i32 activation;  // see split_k.hpp
  i32 side_n;
  i32 side_groups;
  i32 squares_pitch;  // see NormProducer for this and the next two
  f32 weight_scale;
  f32 weight_shift;
  f32 norm_gain;  // of the deferred norm of x, like the next
  f32 epsilon;

  static constexpr int kSums = C::kRows * C::kOutputs;
  static constexpr int kPartialCount = kSums + C::kRows;  // the sums, and then the squares
  static constexpr int kLocalBytes = C::kMaxSplits * kPartialCount * 4;

  static XE_FN f32 dot(u32 a, u32 b, f32 sum) {
    return sum + low_of<T>(a) * low_of<T>(b) + high_of<T>(a) * high_of<T>(b);
  }

  // Returns the side projection of a GEMV's arguments, as a GEMV of its own.
  template <class Kernel>
  static XE_FN DenseGemv side_of(const Kernel& main) {
    DenseGemv side = {main.side_out, main.x, main.side_weight};
    side.hidden = main.hidden;
    side.weight_stride = side.k = main.k;
    side.rows = main.rows;
    side.n = main.side_n;
    side.row_blocks = ceil_div(main.rows, C::kRows);
    side.activation = kNoActivation;
    side.norm_gain = main.norm_gain;
    side.epsilon = main.epsilon;
    return side;
  }

  XE_FN void run(Local<u8> local) const {
    const bool is_side = group_id() < side_groups;
    (is_side ? side_of(*this) : *this).multiply(local, group_id() - (is_side ? 0 : side_groups));
  }

  XE_FN void multiply(Local<u8> local, u32 group) const {
    const SplitK split(activation);
    const u32 block = group / row_blocks;
    const int first_output = block * C::kOutputs;
    const int first_row = (group - block * row_blocks) * C::kRows;
    In<u32> weights[C::kOutputs];
    XE_UNROLL for (int o = 0; o < C::kOutputs; ++o) {
      const int row = min(first_output + o, n - 1) + split.half() * n;
      weights[o] = reinterpret_cast<In<u32>>(weight + row * weight_stride);
    }
    const auto words_of = [&](In<T> matrix, int r) {
      return reinterpret_cast<In<u32>>(matrix + min(first_row + r, rows - 1) * k);
    };
    // Thread i stores sum i. What it adds to that is loaded now, to hide the latency.
    const NormProducer<DenseGemv, C::kOutputs> producer{*this};
    const auto row_of_sum = [&](u32 i) { return first_row + int(i / C::kOutputs); };
    const auto output_of_sum = [&](u32 i) { return first_output + int(i % C::kOutputs); };
    const auto is_live = [&](u32 i) {
      return i < kSums && row_of_sum(i) < rows && output_of_sum(i) < n;
    };
    const auto load_operands = [&](u32 i) {
      return producer.load(row_of_sum(i), is_live(i) ? output_of_sum(i) : n);
    };
    const auto first_operands = load_operands(thread_id());

    f32 acc[C::kRows][C::kOutputs] = {}, squares[C::kRows] = {};
    const int words = k / 2, blocked_words = words & -kBlockWords;
    const int stride = split.count() * kBlockWords;
    const auto main_loop = [&](bool with_squares) {
      _Pragma("unroll 2") for (int i = split.index() * kBlockWords; i < blocked_words;
                               i += stride) {
        Words w[C::kOutputs];
        XE_UNROLL for (int o = 0; o < C::kOutputs; ++o) w[o] = stream_block(weights[o] + i);
        XE_UNROLL for (int r = 0; r < C::kRows; ++r) {
          const Words v = load_block(words_of(x, r) + i);
          if (with_squares) {
            const Words h = load_block(words_of(hidden, r) + i);
            XE_UNROLL for (const u32 word : h.word) squares[r] = dot(word, word, squares[r]);
          }
          XE_UNROLL for (int j = 0; j < 4; ++j) {
            XE_UNROLL for (int o = 0; o < C::kOutputs; ++o) {
              acc[r][o] = dot(w[o].word[j], v.word[j], acc[r][o]);
            }
          }
        }
      }
    };
    // A branch inside the loop would keep its loads from being in flight together.
    if (hidden && !split.half()) main_loop(true);
    else main_loop(false);
    // The words after the last whole block are read one per lane.
    const int tail = blocked_words + split.index() * kSubgroupSize + lane();
    _Pragma("unroll 1") for (int i = tail; i < words; i += split.count() * kSubgroupSize) {
      XE_UNROLL for (int r = 0; r < C::kRows; ++r) {
        XE_UNROLL for (int o = 0; o < C::kOutputs; ++o) {
          acc[r][o] = dot(weights[o][i], words_of(x, r)[i], acc[r][o]);
        }
        if (hidden) squares[r] = dot(words_of(hidden, r)[i], words_of(hidden, r)[i], squares[r]);
      }
    }

    const auto partials = reinterpret_cast<Local<f32>>(local);
    XE_UNROLL for (int i = 0; i < kPartialCount; ++i) {
      const f32 sum =
          subgroup_sum(i < kSums ? acc[i / C::kOutputs][i % C::kOutputs] : squares[i - kSums]);
      if (lane() == 0) partials[subgroup_id() * kPartialCount + i] = sum;
    }
    barrier();
    _Pragma("unroll 1") for (u32 i = thread_id(); i - lane() < kSums; i += thread_count()) {
      f32 value = 0.f;
      if (is_live(i)) {
        const Local<f32> row_squares = partials + kSums + i / C::kOutputs;
        const f32 factor =
            hidden ? norm_factor(*this, split.total<f32>(row_squares, kPartialCount, 0)) : 1.f;
        const auto epilogue = [&](int at, f32 sum) { return with_bias<T>(factor * sum, bias, at); };
        value = split.result<f32>(partials + i, kPartialCount, output_of_sum(i), n, epilogue);
      }
      producer.store(is_live(i), row_of_sum(i), output_of_sum(i), value,
                     i == thread_id() ? first_operands : load_operands(i));
    }
  }
};

}  // namespace arc
