// RMSNorm, with the residual add before it and the int8 quantization after it.
#pragma once

#include "fused/quantize_row.hpp"

namespace arc {

// Computes out = RMSNorm(x + residual) * (weight + weight_offset), and stores x + residual too.
// With kQuantize it also quantizes the result for a W8A8 GEMM. Each work-group takes one row, which
// its threads read kRun values at a time.
template <class C>
struct RmsNorm {
  using T = typename C::T;

  Out<T> out;           // [rows, width], contiguous
  Out<T> residual_out;  // [rows, width], contiguous, or null
  In<T> x;              // [rows / inner, inner, width]
  In<T> residual;       // [rows, width], contiguous, or null
  In<T> weight;         // [width] or null
  Out<i8> codes;        // kQuantize: [rows, padded_width]
  Out<f32> scales;      // kQuantize: [rows]
  i64 outer_stride;
  i64 inner_stride;
  i32 inner;
  i32 width;
  f32 epsilon;
  f32 weight_offset;  // 1 for Gemma, which stores weight - 1
  i32 padded_width;
  f32 fixed_scale;  // 0 for dynamic

  static constexpr int kLocalBytes = kReduceBytes;
  static constexpr int kRun = C::kRun;

  XE_FN void run(Local<u8> local) const {
    const u32 outer = u32(group_id()) / inner;
    const In<T> row = x + outer * outer_stride + (group_id() - outer * inner) * inner_stride;
    const i64 start = i64(group_id()) * width;
    struct Run {
      f32 values[kRun] = {}, weights[kRun] = {};
    };
    const auto load = [&](int i, bool with_weights) {
      Run own;
      f32 added[kRun] = {};
      load_floats(own.values, row + i);
      if (residual) load_floats(added, residual + start + i);
      if (weight && with_weights) load_floats(own.weights, weight + i);
      XE_UNROLL for (int j = 0; j < kRun; ++j) own.values[j] += added[j];
      return own;
    };

    // A thread's first run stays in registers, so a row that the work-group covers at once waits
    // for memory only once.
    const int first = thread_id() * kRun, stride = thread_count() * kRun;
    Run kept = first < width ? load(first, true) : Run();
    f32 squares = 0.f;
    XE_UNROLL for (const f32 value : kept.values) squares += value * value;
    for (int i = first + stride; i < width; i += stride) {
      const Run later = load(i, false);
      XE_UNROLL for (const f32 value : later.values) squares += value * value;
    }
    const f32 factor = xe::rsqrt(group_sum(squares, local) / width + epsilon);
    for (int i = first; i < width; i += stride) {
      if (i != first) kept = load(i, true);
      if (residual) store_floats(residual_out + start + i, kept.values);
      const f32 offset = weight ? weight_offset : 1.f;
      XE_UNROLL for (int j = 0; j < kRun; ++j) kept.values[j] *=
          factor * (kept.weights[j] + offset);
      store_floats(out + start + i, kept.values);
    }
    if constexpr (C::kQuantize) {
      static_assert(kRun == 8, "each thread must read back only what it wrote");
      quantize_row<T>(codes + i64(group_id()) * padded_width, scales + group_id(), out + start,
                      width, padded_width, fixed_scale, local);
    }
  }
};

}  // namespace arc
