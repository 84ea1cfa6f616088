// The matrix tile: Accumulator[kRows x columns] += A[kRows x 16] * B[16 x columns].
//
// A column of the B fragment and of the accumulator lives in one lane (or a few), so work along a
// column, such as a softmax or a per-channel scale, stays in registers. The A fragment is shared by
// the sub-group. The target says which columns and rows a lane holds:
//
//   kTileColumns               columns in a tile
//   kLaneColumns, column_of(c) the columns of this lane
//   kLaneRows, row_of(r)       its rows among eight; consecutive
//   pair_of(r)                 its pairs of values among a column's 16 along K
//   chunk_pair_of(step, r)     the same within the 32 values that load_fragment_a() fetches
//
// SlmTile::put() takes eight values of each of a lane's rows. Four calls fill 16 x kPutWidth
// values:
//
//   kPutRows, put_row(i)       the rows of this lane
//   put_column()               the first of its 32 columns
#pragma once

#include "xe/types.hpp"

namespace xe {

// A lane's share of an accumulator fragment. V is i32 for i8x2 operands.
template <int kRows, class V = f32>
struct Accumulator {
  static constexpr int kCount = lane_rows(kRows);
  V value[kLaneColumns][kCount];

  XE_FN void add(const Accumulator& other) {
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
      XE_UNROLL for (int r = 0; r < kCount; ++r) value[c][r] += other.value[c][r];
    }
  }
};

// A lane's share of a B fragment, as packed pairs of 16-bit values.
struct PackedB {
  u32 pair[kLaneColumns][kLaneRows];
};

// Sixteen rows of a matrix in global memory. Columns outside [begin, end) and rows from
// `live_rows` on, which may be none or all, read as zero, whatever they hold.
template <class T>
struct RowBlock {
  In<T> base;  // 64-byte aligned
  int pitch;   // in elements, a multiple of 8
  int live_rows;
  int begin, end;  // multiples of 8; `end` is at least 32
};

}  // namespace xe
