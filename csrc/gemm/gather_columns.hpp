// Puts a GEMM's activations in the order in which its weight's columns are stored.
#pragma once

#include "xe/xe.hpp"

namespace arc {
using namespace xe;

// `groups_per_row` work-groups share a row, and each thread writes two consecutive values.
template <class C>
struct GatherColumns {
  using T = typename C::T;

  Out<T> out;     // [rows, width], contiguous
  In<T> x;        // [rows, any width]
  In<i32> order;  // [width]: a column of x, or -1 for a column of zeros
  i64 row_stride;
  i32 width;  // even
  i32 groups_per_row;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const u32 row = u32(group_id()) / groups_per_row;
    const int i = ((group_id() - row * groups_per_row) * thread_count() + thread_id()) * 2;
    if (i >= width) return;
    u32 pair = 0;
    XE_UNROLL for (int j = 0; j < 2; ++j) {
      const int column = order[i + j];
      const u32 value = u16(x[row * row_stride + max(column, 0)]);
      pair |= (column < 0 ? 0 : value) << 16 * j;
    }
    *reinterpret_cast<Out<u32>>(out + i64(row) * width + i) = pair;
  }
};

}  // namespace arc
