// Meteor Lake, unknown GPUs and the CPU device: the tile as multiply-adds on sub-groups of 16.
// Every lane reads the shared operand from the same address, so no shuffle is needed.
// load_fragment_a and SlmTile keep the contracts stated in xe2.hpp.
#pragma once

namespace xe {
inline constexpr int kSubgroupSize = 16;
// The CPU device transposes a block read of several words a lane, at great cost.
inline constexpr bool kWideBlocks = false;
// On some processors, the CPU device's fast_exp2 is too coarse for a result that stays in fp32.
inline constexpr bool kCoarseFastExp = true;
}  // namespace xe

#include "xe/lane_per_column.hpp"

namespace xe {

XE_FN bf16 round_to_bf16(f32 x) { return round_to_bf16_by_integers(x); }

// An A fragment is a view of memory, which is read while multiplying.
template <class T, int kRows>
struct FragmentA {
  In<u32> row[kRows];
};

template <class T>
struct FragmentB {
  f32 value[16];
};

template <>
struct FragmentB<i8x2> : PackedB {};

// Weights are widened anyway, and bf16 widens with one integer operation.
template <class T>
using WeightOperand = bf16;

template <class T>
XE_FN FragmentB<T> to_fragment_b(const PackedB& pairs) {
  FragmentB<T> columns;
  XE_UNROLL for (int i = 0; i < 8; ++i) {
    const u32 pair = pairs.pair[0][i];
    columns.value[2 * i] = to_float(T(pair & 0xffff));
    columns.value[2 * i + 1] = to_float(T(pair >> 16));
  }
  return columns;
}

template <>
XE_FN FragmentB<i8x2> to_fragment_b(const PackedB& pairs) {
  return {pairs};
}

template <class T>
XE_FN FragmentB<T> to_fragment_b(const Accumulator<8>& top, const Accumulator<8>& bottom) {
  FragmentB<T> columns;
  XE_UNROLL for (int i = 0; i < 8; ++i) {
    columns.value[i] = top.value[0][i];
    columns.value[8 + i] = bottom.value[0][i];
  }
  return columns;
}

template <class T, int kRows>
XE_FN void load_fragment_a(FragmentA<T, kRows> (&steps)[2], In<T> base, int pitch, int live_rows,
                           int k) {
  XE_UNROLL for (int r = 0; r < kRows; ++r) {
    steps[0].row[r] = reinterpret_cast<In<u32>>(base + ((r < live_rows ? r * pitch : 0) + k));
    steps[1].row[r] = steps[0].row[r] + 8;
  }
}

template <class T, class W, int kRows>
XE_FN void multiply_add(Accumulator<kRows>& acc, const FragmentA<T, kRows>& rows,
                        const FragmentB<W>& columns) {
  XE_UNROLL for (int r = 0; r < kRows; ++r) {
    XE_UNROLL for (int i = 0; i < 8; ++i) {
      const u32 pair = rows.row[r][i];
      acc.value[0][r] += to_float(T(pair & 0xffff)) * columns.value[2 * i];
      acc.value[0][r] += to_float(T(pair >> 16)) * columns.value[2 * i + 1];
    }
  }
}

template <int kRows>
XE_FN void multiply_add(Accumulator<kRows, i32>& acc, const FragmentA<i8x2, kRows>& rows,
                        const FragmentB<i8x2>& columns) {
  XE_UNROLL for (int i = 0; i < 32; ++i) {
    const i32 weight = i32(columns.pair[0][i / 4] << (24 - i % 4 * 8)) >> 24;
    XE_UNROLL for (int r = 0; r < kRows; ++r) {
      acc.value[0][r] += i8(rows.row[r][i / 4] >> (i % 4 * 8)) * weight;
    }
  }
}

XE_FN void store_accumulator(Local<f32> to, const Accumulator<8>& acc) {
  XE_UNROLL for (int r = 0; r < 8; ++r) to[r * kSubgroupSize + lane()] = acc.value[0][r];
}
XE_FN Accumulator<8> load_accumulator(Local<f32> from) {
  Accumulator<8> acc;
  XE_UNROLL for (int r = 0; r < 8; ++r) acc.value[0][r] = from[r * kSubgroupSize + lane()];
  return acc;
}

template <class Cell, int kWidth, bool kTransposed>
struct SlmTileRows {
  Local<Cell> corner;
};

template <class T, class Cell, int kWidth, bool kTransposed>
XE_FN void multiply_add(Accumulator<8>& acc, const SlmTileRows<Cell, kWidth, kTransposed>& rows,
                        const FragmentB<T>& columns) {
  // The loops run in memory order, so that neighbouring reads merge.
  XE_UNROLL for (int i = 0; i < 128; ++i) {
    const int r = kTransposed ? i % 8 : i / 16, k = kTransposed ? i / 8 : i % 16;
    const Cell cell = rows.corner[kTransposed ? k * kWidth + r : r * kWidth + k];
    acc.value[0][r] += to_float(cell) * columns.value[k];
  }
}

template <class T, int kHeight, int kWidth, bool kTransposed>
struct SlmTile {
  // Values are widened to fp32 once, while filling, where 64 KB of SLM has room for that.
  using Cell = typename Choose<(kWidth <= 256), f32, T>::Type;
  using Operand = SlmTileRows<Cell, kWidth, kTransposed>;
  static constexpr int kBytes = kHeight * kWidth * sizeof(Cell);
  static constexpr int kFillWidth = 16;
  Local<u8> memory;

  XE_FN Local<Cell> cell(int row, int column) const {
    return reinterpret_cast<Local<Cell>>(memory) + (row * kWidth + column);
  }

  XE_FN void fill(int row, int column, const RowBlock<T>& from) const {
    // The last strip may hold only eight live columns: read the sixteen that end with them.
    const int x = from.begin + column;
    const int start = x + 16 <= from.end ? x : from.end - 16;
    const bool live = start + lane() >= x;
    const int to = start == x ? lane() : lane() ^ 8;
    for (int r = 0; r < 16; ++r) {
      T value{};
      if (r < from.live_rows) {
        value = T(__spirv_SubgroupBlockReadINTEL<u16>(
            reinterpret_cast<In<u16>>(from.base + (r * from.pitch + start))));
      }
      if (start == x) set(cell(row + r, column) + lane(), value);
      else set(cell(row + r, column) + to, live ? value : T{});
    }
  }

  XE_FN void put(int row, int column, const Words (&words)[1]) const {
    XE_UNROLL for (int i = 0; i < 8; ++i) {
      set(cell(row + lane(), column + i), T(words[0].word[i / 2] >> i % 2 * 16));
    }
  }

  XE_FN void read(Operand (&halves)[2], int row, int column) const {
    halves[0].corner = cell(row, column);
    halves[1].corner = kTransposed ? cell(row, column + 8) : cell(row + 8, column);
  }

  static XE_FN void set(Local<Cell> to, T value) {
    if constexpr (kSame<Cell, T>) *to = value;
    else *to = to_float(value);
  }
};

// Keeps the contract stated in xmx_tile.hpp. Values are widened once, while they are copied.
template <class T, int kRows, int kDepth>
struct SlmRows {
  using Operand = SlmTileRows<f32, kDepth, false>;
  using Copy = Words;
  static constexpr int kBytes = kRows * kDepth * 4, kSteps = 1;
  Local<u8> memory;

  XE_FN Local<f32> at(int row, int column) const {
    return reinterpret_cast<Local<f32>>(memory) + (row * kDepth + column);
  }
  XE_FN Copy start_copy(int, int, In<T> from, bool) const { return load_words(from); }
  XE_FN void finish_copy(int row, int column, const Copy& copy) const {
    XE_UNROLL for (int i = 0; i < 8; ++i) {
      at(row, column)[i] = to_float(T(copy.word[i / 2] >> i % 2 * 16));
    }
  }
  XE_FN void read(Operand (&steps)[kSteps], int row, int column) const {
    steps[0].corner = at(row, column);
  }
};

}  // namespace xe
