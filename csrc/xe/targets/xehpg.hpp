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

  static XE_FN In<u8> address(const RowBlock<T>& from, u32 row, u32 x) {
    return reinterpret_cast<In<u8>>(from.base) + 2 * (row * from.pitch + x);
  }

  XE_FN void fill(int row, int column, const RowBlock<T>& from) const {
    // A lane fetches two rows: two that are adjacent along K, or one row of each fragment.
    const int own = xmx::opaque(lane()), x = from.begin + column;
    const auto row_at = [&](int i) { return kTransposed ? 2 * own + i : own + 8 * i; };
    typedef Vector<u32, 8> __attribute__((aligned(16))) Row;
    const auto store = [&](const Row(&rows)[2]) {
      if constexpr (kTransposed) {
        XE_UNROLL for (int half = 0; half < 2; ++half) {
          u32 pairs[8];
          XE_UNROLL for (int i = 0; i < 8; ++i) {
            const u32 a = rows[0][4 * half + i / 2], b = rows[1][4 * half + i / 2];
            pairs[i] = i % 2 ? and_or(b, 0xffff0000, a >> 16) : and_or(a, 0xffff, b << 16);
          }
          xmx::write_local(this->operand(row, column, half), pairs);
        }
      } else {
        const auto to = reinterpret_cast<Local<Vector<u32, 8>>>(this->operand(row, column, 0));
        to[own] = rows[0];
        to[own + 8] = rows[1];
      }
    };
    if (from.live_rows >= 16 && x + 16 <= from.end) {
      const auto load = [&](int i) {
        return *reinterpret_cast<In<Row>>(address(from, row_at(i), x));
      };
      const Row rows[2] = {load(0), load(1)};
      asm volatile("fence_sw");  // or the scheduler would await the first load before the second
      store(rows);
      return;
    }
    const auto load = [&](int i, int x) {
      const bool live = row_at(i) < from.live_rows && x < from.end;
      const In<u8> at = address(from, live ? row_at(i) : 0, live ? x : 0);
      return *reinterpret_cast<In<Vector<u32, 4>>>(at) & -u32(live);
    };
    Row rows[2];
    XE_UNROLL for (int i = 0; i < 2; ++i) rows[i].lo = load(i, x), rows[i].hi = load(i, x + 8);
    store(rows);
  }

  static XE_FN void prefetch(int column, const RowBlock<T>& from) {
    // Two neighbouring strips share their cache lines, so each asks for half of the rows. Rows that
    // are not live are still part of the block.
    const int x = from.begin + column < from.end ? from.begin + column : from.begin;
    const In<u8> at = address(from, xmx::opaque(lane()) + u32(column) / 2 % 16, x);
    __spirv_ocl_prefetch(reinterpret_cast<In<u32>>(at), u64(1));
  }
};

}  // namespace xe
