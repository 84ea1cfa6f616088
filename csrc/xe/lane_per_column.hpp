// The tile layout of every Intel target: one lane holds one whole column.
#pragma once

#include "xe/spirv.hpp"

namespace xe {

inline constexpr int kTileColumns = kSubgroupSize;
inline constexpr int kLaneColumns = 1;
inline constexpr int kLaneRows = 8;

constexpr int lane_rows(int rows) { return rows; }
XE_FN int column_of(int) { return lane(); }
XE_FN int row_of(int r) { return r; }
XE_FN int pair_of(int r) { return r; }
XE_FN int chunk_pair_of(int step, int r) { return 8 * step + r; }

inline constexpr int kPutRows = 16 / kSubgroupSize, kPutWidth = 32;
XE_FN int put_row(int i) { return kPutRows * lane() + i; }
XE_FN int put_column() { return 0; }

// Reductions over the lanes that share a column.
XE_FN f32 column_max(f32 x) { return x; }
XE_FN f32 column_sum(f32 x) { return x; }

}  // namespace xe

#include "xe/tile.hpp"
