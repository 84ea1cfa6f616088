// The matrix tile on XMX's DPAS instruction, for Xe2 and Alchemist. They differ in the sub-group
// size, and hence in how many of an A row's 16 values a lane holds: one on Xe2, two on Alchemist.
#pragma once

#include "xe/lane_per_column.hpp"

#ifndef XE_XMX_INSTRUCTIONS
#define XE_XMX_INSTRUCTIONS "xe/xmx_instructions.hpp"
#endif
#include XE_XMX_INSTRUCTIONS

namespace xe {

using RowElement = Choose<kSubgroupSize == 16, u16, u32>::Type;

template <class T, int kRows>
struct FragmentA {
  RowElement element[kRows];
};

template <class T>
struct FragmentB {
  u32 pair[8];
};

// The type to decode weights into, for activations of type T.
template <class T>
using WeightOperand = T;

template <class T>
XE_FN FragmentB<T> to_fragment_b(const PackedB& pairs) {
  FragmentB<T> b;
  XE_UNROLL for (int i = 0; i < 8; ++i) b.pair[i] = pairs.pair[0][i];
  return b;
}

// Rounds two accumulators to a B fragment: their 16 rows become the K of the next GEMM.
template <class T>
XE_FN FragmentB<T> to_fragment_b(const Accumulator<8>& top, const Accumulator<8>& bottom) {
  FragmentB<T> b;
  XE_UNROLL for (int i = 0; i < 4; ++i) {
    b.pair[i] = pack_pair<T>(top.value[0][2 * i], top.value[0][2 * i + 1]);
    b.pair[4 + i] = pack_pair<T>(bottom.value[0][2 * i], bottom.value[0][2 * i + 1]);
  }
  return b;
}

template <class T, int kRows, class V>
XE_FN void multiply_add(Accumulator<kRows, V>& acc, const FragmentA<T, kRows>& a,
                        const FragmentB<T>& b) {
  xmx::dpas<T>(acc.value[0], a.element, b.pair);
}

// Stores an accumulator in 8 * kTileColumns floats of SLM, for another sub-group to load.
XE_FN void store_accumulator(Local<f32> to, const Accumulator<8>& acc) {
  u32 bits[8];
  XE_UNROLL for (int r = 0; r < 8; ++r) bits[r] = bit_cast<u32>(acc.value[0][r]);
  xmx::write_local(reinterpret_cast<Local<u32>>(to), bits);
}
XE_FN Accumulator<8> load_accumulator(Local<f32> from) {
  u32 bits[8];
  xmx::read_local(bits, reinterpret_cast<Local<u32>>(from));
  Accumulator<8> acc;
  XE_UNROLL for (int r = 0; r < 8; ++r) acc.value[0][r] = bit_cast<f32>(bits[r]);
  return acc;
}

// The layout of an SLM tile: a grid of 16 x 16 blocks, each stored as its two A fragments in
// register order, so that reading a fragment is one block load. The target's SlmTile adds fill().
template <class T, int kHeight, int kWidth, bool kTransposed>
struct OperandGrid {
  using Operand = FragmentA<T, 8>;
  static constexpr int kBytes = kHeight * kWidth * 2;
  Local<u8> memory;

  XE_FN Local<RowElement> operand(int row, int column, int half) const {
    return reinterpret_cast<Local<RowElement>>(memory + row * (2 * kWidth) + column * 32 +
                                               half * 256);
  }

  XE_FN void put(int row, int column, const Words (&words)[kPutRows]) const {
    if constexpr (kTransposed) {
      RowElement elements[8];
      XE_UNROLL for (int i = 0; i < 8; ++i) {
        const auto value = [&](int r) {
          return bit_cast<Vector<u16, 2>>(words[r].word[i / 2])[i % 2];
        };
        if constexpr (kPutRows == 1) elements[i] = value(0);
        else elements[i] = bit_cast<u32>(Vector<u16, 2>{value(0), value(kPutRows - 1)});
      }
      xmx::write_local(operand(row, column & ~15, column >> 3 & 1), elements);
    } else {
      const auto block = reinterpret_cast<Local<Vector<u32, 4>>>(operand(row, column & ~15, 0));
      XE_UNROLL for (int i = 0; i < kPutRows; ++i) {
        const u32 (&w)[4] = words[i].word;
        block[2 * put_row(i) + (column >> 3 & 1)] = Vector<u32, 4>{w[0], w[1], w[2], w[3]};
      }
    }
  }

  XE_FN void read(Operand (&halves)[2], int row, int column) const {
    XE_UNROLL for (int h = 0; h < 2; ++h) {
      xmx::read_local(halves[h].element, operand(row, column, h));
    }
  }
};

// kRows rows of a GEMM's activations in SLM, kDepth values of each, stored as A fragments.
//
// A thread copies eight values at a time, from any 16-byte aligned address, and only if `wanted`.
// It can work between start_copy() and finish_copy(). Others see the values after await_fills() and
// a barrier. read() gives kSteps of the fragments that load_fragment_a() would for eight rows.
template <class T, int kRows, int kDepth>
struct SlmRows {
  using Operand = FragmentA<T, 8>;
  using Copy = Vector<u32, 4>;
  static constexpr int kBytes = kRows * kDepth * 2, kSteps = 1;
  Local<u8> memory;

  XE_FN Local<u8> at(u32 row, u32 column) const {
    return memory + (column / 16 * kRows + row) * 32 + column % 16 * 2;
  }
  XE_FN Copy start_copy(int, int, In<T> from, bool) const {
    return *reinterpret_cast<In<Copy>>(from);
  }
  XE_FN void finish_copy(int row, int column, Copy copy) const {
    *reinterpret_cast<Local<Copy>>(at(row, column)) = copy;
  }
  XE_FN void read(Operand (&steps)[kSteps], int row, int column) const {
    xmx::read_local(steps[0].element, reinterpret_cast<Local<RowElement>>(at(row, column)));
  }
};

}  // namespace xe
