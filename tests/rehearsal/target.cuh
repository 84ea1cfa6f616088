// The matrix tile on mma.sync.m16n8k16, which is the Xe2 tile transposed: our 16 columns are its
// rows, so FragmentB is its A operand and FragmentA its B operand. Four lanes share two columns.
#pragma once

#include "core.cuh"

namespace xe {

inline constexpr int kTileColumns = 16;
inline constexpr int kLaneColumns = 2;
inline constexpr int kLaneRows = 2;

constexpr int lane_rows(int) { return kLaneRows; }
XE_FN int column_of(int c) { return threadIdx.x % 32 / 4 + 8 * c; }
XE_FN int row_of(int r) { return threadIdx.x % 4 * 2 + r; }
XE_FN int pair_of(int r) { return threadIdx.x % 4 + 4 * r; }
// The order of the depth is free, so let a lane's share of a chunk be one 16-byte load.
XE_FN int chunk_pair_of(int step, int r) { return threadIdx.x % 4 * 4 + 2 * step + r; }
inline constexpr int kPutRows = 1, kPutWidth = 64;
XE_FN int put_row(int) { return threadIdx.x % 16; }
XE_FN int put_column() { return threadIdx.x % 32 / 16 * 32; }
XE_FN f32 column_max(f32 x) { return max_of_lanes<4>(x); }
XE_FN f32 column_sum(f32 x) { return sum_of_lanes<4>(x); }

}  // namespace xe

#include "xe/tile.hpp"

namespace xe {

template <class T, int kRows>
struct FragmentA {
  u32 pair[2];
};

template <class T>
struct FragmentB : PackedB {};

template <class T>
using WeightOperand = T;

template <class T>
XE_FN FragmentB<T> to_fragment_b(const PackedB& pairs) {
  return {pairs};
}

template <class T>
XE_FN FragmentB<T> to_fragment_b(const Accumulator<8>& top, const Accumulator<8>& bottom) {
  FragmentB<T> columns;
  XE_UNROLL for (int c = 0; c < 2; ++c) {
    columns.pair[c][0] = pack_pair<T>(top.value[c][0], top.value[c][1]);
    columns.pair[c][1] = pack_pair<T>(bottom.value[c][0], bottom.value[c][1]);
  }
  return columns;
}

template <class T, int kRows>
XE_FN void multiply_add(Accumulator<kRows>& sums, const FragmentA<T, kRows>& rows,
                        const FragmentB<T>& columns) {
#define XE_MMA(type)                                                               \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                       \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"       \
      : "+f"(sums.value[0][0]), "+f"(sums.value[0][1]), "+f"(sums.value[1][0]),    \
        "+f"(sums.value[1][1])                                                     \
      : "r"(columns.pair[0][0]), "r"(columns.pair[1][0]), "r"(columns.pair[0][1]), \
        "r"(columns.pair[1][1]), "r"(rows.pair[0]), "r"(rows.pair[1]))
  if constexpr (kSame<T, f16>) XE_MMA("f16");
  else XE_MMA("bf16");
#undef XE_MMA
}

template <int kRows>
XE_FN void multiply_add(Accumulator<kRows, i32>& sums, const FragmentA<i8x2, kRows>& rows,
                        const FragmentB<i8x2>& columns) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums.value[0][0]), "+r"(sums.value[0][1]), "+r"(sums.value[1][0]),
        "+r"(sums.value[1][1])
      : "r"(columns.pair[0][0]), "r"(columns.pair[1][0]), "r"(columns.pair[0][1]),
        "r"(columns.pair[1][1]), "r"(rows.pair[0]), "r"(rows.pair[1]));
}

template <class T, int kRows>
XE_FN void load_fragment_a(FragmentA<T, kRows> (&steps)[2], In<T> base, int pitch, int live_rows,
                           int k) {
  const int row = kRows > 1 && column_of(0) < live_rows ? column_of(0) : 0;
  const Words words = load_words(base + u32(row * pitch + k + 2 * chunk_pair_of(0, 0)));
  steps[0] = {{words.word[0], words.word[1]}};
  steps[1] = {{words.word[2], words.word[3]}};
}

XE_FN void store_accumulator(Local<f32> to, const Accumulator<8>& sums) {
  reinterpret_cast<float4*>(to)[lane()] = bit_cast<float4>(sums);
}
XE_FN Accumulator<8> load_accumulator(Local<f32> from) {
  return bit_cast<Accumulator<8>>(reinterpret_cast<float4*>(from)[lane()]);
}

template <class T, int kHeight, int kWidth, bool kTransposed>
struct SlmTile {
  using Operand = FragmentA<T, 8>;
  static constexpr int kPitch = 2 * kWidth + 16;  // bytes; the padding spreads rows over the banks
  static constexpr int kBytes = kHeight * kPitch;
  static constexpr int kFillWidth = kWidth % 64 == 0 ? 64 : 32;
  Local<u8> memory;

  XE_FN u32 address(int row, int column) const {
    return u32(__cvta_generic_to_shared(memory)) + row * kPitch + 2 * column;
  }

  XE_FN void fill(int row, int column, const RowBlock<T>& from) const {
    constexpr u32 across = kFillWidth / 8, down = kSubgroupSize / across;
    const int first = u32(lane()) / across;
    column += u32(lane()) % across * 8;
    const int live_rows = from.begin + column < from.end ? from.live_rows : 0;
    const In<T> source = from.base + u32(first * from.pitch + from.begin + column);
    XE_UNROLL for (int r = 0; r < 16; r += down) {
      // A source size of zero reads nothing and writes zeros.
      asm volatile(
          "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address(row + first + r, column)),
          "l"(source + u32(r * from.pitch)), "r"(first + r < live_rows ? 16 : 0)
          : "memory");
    }
  }

  XE_FN void put(int row, int column, const Words (&words)[1]) const {
    store_words(memory + (row + put_row(0)) * kPitch + 2 * column, words[0]);
  }

  XE_FN void read(Operand (&halves)[2], int row, int column) const {
    const u32 l = lane();
#define XE_LOAD_MATRICES(suffix, from)                                                      \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(halves[0].pair[0]), "=r"(halves[0].pair[1]), "=r"(halves[1].pair[0]), \
                 "=r"(halves[1].pair[1])                                                    \
               : "r"(from))
    if constexpr (kTransposed) {
      XE_LOAD_MATRICES(".trans", address(row + l % 16, column + l / 16 * 8));
    } else {
      XE_LOAD_MATRICES("", address(row + l / 16 * 8 + l % 8, column + l / 8 % 2 * 8));
    }
#undef XE_LOAD_MATRICES
  }
};

// Each run of 32 columns is stored apart, so that a warp reads 512 consecutive bytes.
template <class T, int kRows, int kDepth>
struct SlmRows {
  using Operand = FragmentA<T, 8>;
  struct Copy {};
  static constexpr int kChunkBytes = (kRows + 1) * 64;  // the padding spreads a row over the banks
  static constexpr int kBytes = kDepth / 32 * kChunkBytes, kSteps = 2;
  Local<u8> memory;

  XE_FN Local<u8> at(u32 row, u32 column) const {
    return memory + column / 32 * kChunkBytes + row * 64 + column % 32 * 2;
  }
  XE_FN Copy start_copy(int row, int column, In<T> from, bool wanted) const {
    const u32 to = __cvta_generic_to_shared(at(row, column));
    if (wanted) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from));
    return {};
  }
  XE_FN void finish_copy(int, int, Copy) const {}
  XE_FN void read(Operand (&steps)[kSteps], int row, int column) const {
    const Words words = load_words(at(row, column) + 16 * lane());
    steps[0] = {{words.word[0], words.word[1]}};
    steps[1] = {{words.word[2], words.word[3]}};
  }
};

}  // namespace xe
