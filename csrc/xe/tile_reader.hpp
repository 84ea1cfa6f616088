// Reads an SlmTile that many sub-groups multiply at once, with the least traffic to SLM.
#pragma once

#include "xe/uniform.hpp"

namespace xe {

// Gives the fragments of SlmTile::read() for a tile's columns from `first_column` on.
//
// With kFusedEngines, sub-groups 2i and 2i + 1 each read half of a fragment and pool the halves in
// a `dpasw`. They must make the same calls, and the kernel must keep EU fusion: see uniform.hpp.
template <class Tile>
struct TileReader {
  using Operand = typename Tile::Operand;
  Tile tile;
  int first_column;

  XE_FN void read(Operand (&halves)[2], int row, int column) const {
    tile.read(halves, row, first_column + column);
  }
};

#ifdef XE_XMX_INSTRUCTIONS

// The upper four rows of an A fragment in an even sub-group, and the lower four in an odd one.
template <class T>
struct PooledFragmentA {
  Vector<int, 4> rows;
};

template <class T>
XE_FN void multiply_add(Accumulator<8>& acc, const PooledFragmentA<T>& a, const FragmentB<T>& b) {
  xmx::dpasw<T>(acc.value[0], a.rows, b.pair);
}

template <class T, int kHeight, int kWidth, bool kTransposed>
struct TileReader<SlmTile<T, kHeight, kWidth, kTransposed>> {
  using Tile = SlmTile<T, kHeight, kWidth, kTransposed>;
  using Operand = typename Choose<kFusedEngines, PooledFragmentA<T>, FragmentA<T, 8>>::Type;
  Tile tile;

  XE_FN TileReader(Tile whole, int first_column) {
    const auto corner = whole.operand(0, first_column, 0);
    const u32 at = reinterpret_cast<u64>(corner + kFusedEngines * (subgroup_id() & 1) * 32);
    // Behind a broadcast, each read's address stays this one plus a constant.
    tile.memory = Local<u8>(u64(__spirv_GroupBroadcast(spirv::kSubgroup, at + lane(), 0u)));
  }

  XE_FN void read(Operand (&halves)[2], int row, int column) const {
    if constexpr (kFusedEngines) {
      XE_UNROLL for (int h = 0; h < 2; ++h) {
        halves[h].rows = bit_cast<Vector<int, 4>>(
            __spirv_SubgroupBlockReadINTEL<Vector<RowElement, 4>>(tile.operand(row, column, h)));
      }
    } else {
      const auto both =
          __spirv_SubgroupBlockReadINTEL<Vector<RowElement, 16>>(tile.operand(row, column, 0));
      XE_UNROLL for (int i = 0; i < 16; ++i) halves[i / 8].element[i % 8] = both[i];
    }
  }
};

#endif

}  // namespace xe
