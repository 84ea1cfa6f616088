// Sixteen rows of a matrix that go from global memory straight into A fragments. This serves a
// sub-group that shares its rows with no other, and so gains nothing from an SlmTile.
#pragma once

#include "xe/xe.hpp"

namespace xe {

// A 16 x kWidth matrix, of 32 or 64 columns. Only XMX has it; see kHasRegisterTile.
//
// load() starts to fetch the block's values from `column` on. All 16 rows must be readable, and the
// first must be finite even if it is not live. Along the depth of the product, what lies outside
// the block reads as zero or as a copy of finite values, so the B fragment must be zero there. The
// other way it may read as anything, which spoils only its own row of the accumulator.
//
// read() gives 16 x 16 values as SlmTile's does. Unless the tile is transposed, the order of the
// columns is the target's: pair_at(step, r) is the pair of columns that meets pair r of the step's
// B fragment.
template <class T, int kWidth, bool kTransposed, int kLanes = kSubgroupSize>
struct RegisterTile;

#ifndef XE_XMX_INSTRUCTIONS
inline constexpr bool kHasRegisterTile = false;
#else
inline constexpr bool kHasRegisterTile = true;

// Xe2 has a 2D block load for either order.
template <class T, int kWidth, bool kTransposed>
struct RegisterTile<T, kWidth, kTransposed, 16> {
  u16 values[kTransposed ? 1 : kWidth];
  u32 pairs[kTransposed ? kWidth / 2 : 1];

  static XE_FN int pair_at(int step, int r) { return 8 * step + r; }

  XE_FN void load(int column, const RowBlock<T>& from) {
    const int height = max(from.live_rows, 1), x = from.begin + column;
    if constexpr (kTransposed) {
      XE_UNROLL for (int at = 0; at < kWidth; at += 16) {
        u32 block[8];
        xmx::load_2d_transposed(block, from.base, 2 * from.end, height, 2 * from.pitch,
                                (x + at) >> 1, 0);
        XE_UNROLL for (int i = 0; i < 8; ++i) pairs[at / 2 + i] = block[i];
      }
    } else {
      XE_UNROLL for (int at = 0; at < kWidth; at += 32) {
        u16 strip[32];
        xmx::load_2d<16>(strip, from.base, 2 * from.end, height, 2 * from.pitch, x + at, 0);
        XE_UNROLL for (int i = 0; i < 32; ++i) values[at + i] = strip[i];
      }
    }
  }

  XE_FN void read(FragmentA<T, 8> (&halves)[2], int column) const {
    XE_UNROLL for (int i = 0; i < 16; ++i) {
      u16& value = halves[i / 8].element[i % 8];
      if constexpr (kTransposed) value = bit_cast<Vector<u16, 2> >(pairs[(column + i) / 2])[i % 2];
      else value = values[column + i];
    }
  }
};

// On Alchemist a lane holds two values of each row of a fragment. It loads an eighth of every row,
// or for the transpose two whole rows.
template <class T, int kWidth, bool kTransposed>
struct RegisterTile<T, kWidth, kTransposed, 8> {
  static constexpr int kRunWords = kTransposed ? 4 : kWidth / 16;
  using Run = Vector<u32, kRunWords>;
  Run runs[kTransposed ? 2 : 16][kTransposed ? kWidth / 8 : 1];

  static XE_FN int pair_at(int step, int r) { return kWidth / 16 * r + step; }

  XE_FN void load(int column, const RowBlock<T>& from) {
    const auto load_run = [&](int row, int x) {
      x = min(from.begin + column + x, from.end - 2 * kRunWords);
      return *reinterpret_cast<In<Run> >(reinterpret_cast<In<u8> >(from.base) +
                                         u32(2 * (row * from.pitch + x)));
    };
    if constexpr (kTransposed) {
      XE_UNROLL for (int part = 0; part < kWidth / 8; ++part) {
        XE_UNROLL for (int i = 0; i < 2; ++i) {
          runs[i][part] = load_run(2 * lane() + i < from.live_rows ? 2 * lane() + i : 0, 8 * part);
        }
      }
    } else {
      XE_UNROLL for (int r = 0; r < 16; ++r) runs[r][0] = load_run(r, kWidth / 8 * lane());
    }
  }

  XE_FN void read(FragmentA<T, 8> (&halves)[2], int column) const {
    XE_UNROLL for (int i = 0; i < 16; ++i) {
      if constexpr (kTransposed) {
        const auto value = [&](int row) {
          return bit_cast<Vector<u16, 2> >(u32(runs[row][(column + i) / 8][i % 8 / 2]))[i % 2];
        };
        halves[i / 8].element[i % 8] = bit_cast<u32>(Vector<u16, 2>{value(0), value(1)});
      } else {
        halves[i / 8].element[i % 8] = runs[i][0][column / 16];
      }
    }
  }
};
#endif

}  // namespace xe
