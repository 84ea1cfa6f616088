// Alchemist and Arrow Lake-H: DPAS on sub-groups of 8, and no 2D block loads.
// load_fragment_a and SlmTile keep the contracts stated in xe2.hpp.
#pragma once

namespace xe {
inline constexpr int kSubgroupSize = 8;
inline constexpr bool kWideBlocks = true;
inline constexpr bool kCoarseFastExp = false;
}  // namespace xe

#include "xe/xmx_tile.hpp"

namespace xe {

template <class T, int kRows>
XE_FN void load_fragment_a(FragmentA<T, kRows> (&steps)[2], In<T> base, int pitch, int live_rows,
                           int k) {
  XE_UNROLL for (int r = 0; r < kRows; ++r) {
    const In<T> row = base + ((r < live_rows ? r * pitch : 0) + k);
    const auto v = __spirv_SubgroupBlockReadINTEL<Vector<u32, 2>>(reinterpret_cast<In<u32>>(row));
    steps[0].element[r] = v.x;
    steps[1].element[r] = v.y;
  }
}

template <class T, int kHeight, int kWidth, bool kTransposed>
struct SlmTile : OperandGrid<T, kHeight, kWidth, kTransposed> {
  static constexpr int kFillWidth = 16;

  XE_FN void fill(int row, int column, const RowBlock<T>& from) const {
    // A lane fetches two rows: two that are adjacent along K, or one row of each fragment.
    Words words[2][2];
    XE_UNROLL for (int i = 0; i < 2; ++i) {
      const int r = kTransposed ? 2 * lane() + i : lane() + 8 * i;
      XE_UNROLL for (int part = 0; part < 2; ++part) {
        const int x = from.begin + column + 8 * part;
        const bool live = r < from.live_rows && x < from.end;
        words[i][part] = load_words(from.base + u32(live ? r * from.pitch + x : 0));
        XE_UNROLL for (u32& word : words[i][part].word) word = live ? word : 0;
      }
    }
    XE_UNROLL for (int part = 0; part < 2; ++part) {
      if constexpr (kTransposed) {
        this->put(row, column + 8 * part, {words[0][part], words[1][part]});
      } else {
        XE_UNROLL for (int half = 0; half < 2; ++half) {
          const u32 (&w)[4] = words[half][part].word;
          const Local<u32> to = this->operand(row, column, half) + 8 * lane() + 4 * part;
          *reinterpret_cast<Local<Vector<u32, 4>>>(to) = Vector<u32, 4>{w[0], w[1], w[2], w[3]};
        }
      }
    }
  }
};

}  // namespace xe
