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

  // Where a thread's eight sums are: in which tile of eight rows, and where from that tile's start.
  struct Run {
    u32 tile, row, column;
  };
  // Returns how many runs to visit for `height` rows. If `halved`, only the left half has any.
  static XE_FN u32 run_count(int height, int halved) {
    return kBlocks ? ceil_div(height, 8) * kColumns >> halved : height * (kColumns / 8 >> halved);
  }
  static XE_FN Run run_at(u32 i, int halved) {
    if constexpr (kBlocks) {
      // Four neighbours fill a cache line of the output. More would meet in the banks of SLM.
      constexpr u32 kRuns = xe::min(kColumns / 16, 4), kStrips = kColumns / 8 / kRuns;
      const u32 strip = i / (8 * kRuns), tile = strip / (kStrips / 2) >> (1 - halved);
      return {tile, i / kRuns % 8, 8 * ((strip - (tile * kStrips >> halved)) * kRuns + i % kRuns)};
    } else {
      const u32 row = i / (kColumns / 16) >> (1 - halved);
      return {0, row, 8 * (i - row * (kColumns / 8 >> halved))};
    }
  }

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
