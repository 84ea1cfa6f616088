// RMSNorm, with the residual add before it and the int8 quantization after it.
#pragma once

#include "fused/quantize_row.hpp"

namespace arc {

// Computes out = RMSNorm(x + residual) * (weight + weight_offset), and stores x + residual too.
// With kQuantize it also quantizes the result for a W8A8 GEMM. Each work-group takes one row, which
// its threads read twice, kRun values at a time.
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
    const auto load = [&](f32 (&values)[kRun], int i) {
      load_floats(values, row + i);
      if (!residual) return;
      f32 added[kRun];
      load_floats(added, residual + start + i);
      XE_UNROLL for (int j = 0; j < kRun; ++j) values[j] += added[j];
    };

    f32 values[kRun], squares = 0.f;
    for (int i = thread_id() * kRun; i < width; i += thread_count() * kRun) {
      load(values, i);
      XE_UNROLL for (int j = 0; j < kRun; ++j) squares += values[j] * values[j];
    }
    const f32 factor = xe::rsqrt(group_sum(squares, local) / width + epsilon);
    for (int i = thread_id() * kRun; i < width; i += thread_count() * kRun) {
      load(values, i);
      if (residual) store_floats(residual_out + start + i, values);
      f32 weights[kRun] = {};
      if (weight) load_floats(weights, weight + i);
      const f32 offset = weight ? weight_offset : 1.f;
      XE_UNROLL for (int j = 0; j < kRun; ++j) values[j] *= factor * (weights[j] + offset);
      store_floats(out + start + i, values);
    }
    if constexpr (C::kQuantize) {
      static_assert(kRun == 8, "each thread must read back only what it wrote");
      quantize_row<T>(codes + i64(group_id()) * padded_width, scales + group_id(), out + start,
                      width, padded_width, fixed_scale, local);
    }
  }
};

}  // namespace arc
