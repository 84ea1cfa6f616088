// The layout in which the tiled GEMM's sums pass through SLM, from the sub-groups that made them to
// the threads that finish eight adjacent outputs each.
#pragma once

#include "xe/xe.hpp"

namespace arc {
using namespace xe;

// Eight rows of kColumns sums.
template <int kColumns>
struct SumTiles {
  // Where a lane holds a whole column, each accumulator is one block. Otherwise the sums are
  // row-major, with padding that spreads the rows over the banks.
  static constexpr bool kBlocks = kLaneColumns == 1;
  static constexpr int kPitch = kBlocks ? kTileColumns : kColumns + 4;
  static constexpr int kFloats = 8 * (kBlocks ? kColumns : kPitch);
  // Neighbouring threads take this many runs of eight sums from one row. Four runs fill a cache
  // line of the output, and more would lie in the same banks of other blocks.
  static constexpr int kRowRuns = kBlocks ? xe::min(kColumns / 16, 4) : kColumns / 16;

  Local<f32> memory;

  XE_FN Local<f32> at(u32 row, u32 column) const {
    const u32 along = kBlocks ? column / kPitch * (8 * kPitch) + column % kPitch : column;
    return memory + row * kPitch + along;
  }

  XE_FN void store(int tile, const Accumulator<8>& acc) const {
    if constexpr (kBlocks) return store_accumulator(at(0, tile * kTileColumns), acc);
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
      XE_UNROLL for (int r = 0; r < kLaneRows; ++r) {
        *at(row_of(r), tile * kTileColumns + column_of(c)) = acc.value[c][r];
      }
    }
  }
};

}  // namespace arc
