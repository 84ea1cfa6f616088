// Battlemage, Lunar Lake and Panther Lake: DPAS on sub-groups of 16, and 2D block loads.
#pragma once

namespace xe {
inline constexpr int kSubgroupSize = 16;
inline constexpr bool kWideBlocks = true;
inline constexpr bool kCoarseFastExp = false;
}  // namespace xe

#include "xe/xmx_tile.hpp"

namespace xe {

// Loads the A fragments of two consecutive steps: 32 values of kRows rows, from column `k` of a
// matrix whose base is 64-byte aligned. `live_rows` is at least one, and later rows hold no
// meaning.
template <class T, int kRows>
XE_FN void load_fragment_a(FragmentA<T, kRows> (&steps)[2], In<T> base, int pitch, int live_rows,
                           int k) {
  u16 block[2 * kRows];
  xmx::load_2d<kRows>(block, base, 2 * pitch, live_rows, 2 * pitch, k, 0);
  XE_UNROLL for (int i = 0; i < 2 * kRows; ++i) steps[i / kRows].element[i % kRows] = block[i];
}

// A [kHeight, kWidth] matrix staged in shared local memory (SLM). read() gives a 16 x 16 block as
// two A fragments: its upper and lower eight rows, or those of its transpose.
template <class T, int kHeight, int kWidth, bool kTransposed>
struct SlmTile : OperandGrid<T, kHeight, kWidth, kTransposed> {
  static constexpr int kFillWidth = 32;

  // One sub-group copies 16 x kFillWidth values, from `column` of the block to (row, column).
  XE_FN void fill(int row, int column, const RowBlock<T>& from) const {
    // A 2D load zeroes what lies outside its surface, but the surface may not be empty.
    const int height = from.live_rows > 0 ? from.live_rows : 1;
    const int y = from.live_rows > 0 ? 0 : 1;
    const auto words = xmx::load_2d_words<kTransposed>(from.base, 2 * from.end, height,
                                                       2 * from.pitch, from.begin + column, y);
    const auto to = reinterpret_cast<Local<u32>>(this->operand(row, column, 0));
    if constexpr (kTransposed) {
      // A lane's column is one row of a fragment.
      reinterpret_cast<Local<Vector<u32, 8>>>(to)[lane()] = words.lo;
      reinterpret_cast<Local<Vector<u32, 8>>>(to)[16 + lane()] = words.hi;
    } else {
      __spirv_SubgroupBlockWriteINTEL(to, words.lo);
      __spirv_SubgroupBlockWriteINTEL(to + 128, words.hi);
    }
  }

  // Starts to fetch what fill() will read. Only the XMX targets have this.
  static XE_FN void prefetch(int column, const RowBlock<T>& from) {
    xmx::prefetch_2d(from.base, 2 * from.end, from.live_rows > 0 ? from.live_rows : 1,
                     2 * from.pitch, from.begin + column);
  }
};

}  // namespace xe
