// Multiplies rows of an SlmRows that neighbouring sub-groups all multiply at the same time.
#pragma once

#include <xe/uniform.hpp>

namespace xe {

// Holds the A fragments of `tiles` tiles of eight rows, at most kTiles, for Rows::kSteps steps from
// `column` on. multiply_add() takes one of those tiles and the B fragments of some column tiles.
//
// The integers must be constants once loops are unrolled. Sub-groups 2i and 2i + 1 must make the
// same calls, under conditions that keep EU fusion (see uniform.hpp).
template <class T, class Rows>
class SharedRows;

#ifndef XE_XMX_INSTRUCTIONS

template <class T, class Rows>
class SharedRows {
 public:
  static constexpr int kTiles = 1;

  XE_FN SharedRows(const Rows& rows, int row, int column, int) { rows.read(steps, row, column); }

  template <int kCount>
  XE_FN void multiply_add(Accumulator<8> (&acc)[kCount], int,
                          const FragmentB<T> (&b)[Rows::kSteps][kCount]) const {
    XE_UNROLL for (int s = 0; s < Rows::kSteps; ++s) {
      XE_UNROLL for (int t = 0; t < kCount; ++t) xe::multiply_add(acc[t], steps[s], b[s][t]);
    }
  }

 private:
  typename Rows::Operand steps[Rows::kSteps];
};

#else

// When registers are scarce, Intel's compiler gives every fragment the same ones, and so waits for
// each read in turn. These reads are in its virtual ISA (vISA), and fill one variable, which it
// cannot split. Operand 1 is an address, the next four are the tiles' offsets from it, and the last
// two are the sizes of Xe2's messages in 64-bit words.
// clang-format off
#define XE_PART(name, words, of) ".decl " name " v_type=G type=UD num_elts=" words " alias=<" of ">\n"
#define XE_TWO_TILES(i, offset, size) XE_PART("TO" i, "128", "%0," i "*512") \
  "lsc_load.slm (M1_NM,1) TO" i ":d64x" size "t flat[%1+" offset "]:a32\n"
#define XE_HALF_TILE(i, offset) XE_PART("TO" i, "32", "%0," i "*128") XE_PART("AT" i, "1", "AT," i "*32") \
  "add (M1_NM,1) AT" i "(0,0)<1> %1(0,0)<0;1,0> " offset ":ud\n" \
  "lsc_load.slm (M1_NM,1) TO" i ":d32x32t flat[AT" i "]:a32\n"
#define XE_READ(messages) \
  asm volatile("{\n.decl AT v_type=G type=UD num_elts=32 align=GRF\n" messages "}" \
               : "=rw"(elements) \
               : "rw"(address), "P"(offset), "P"(offset + 256), "P"(offset + 512), "P"(offset + 768), \
                 "P"(32 * min(tiles, 2)), "P"(32 * (tiles - 2)))
// clang-format on

// On Alchemist each sub-group of a pair reads four of a tile's rows, and `dpasw` pools them.
template <class T, class Rows>
class SharedRows {
 public:
  static constexpr int kTiles = 4;

  XE_FN SharedRows(const Rows& rows, int row, int column, int tiles) {
    const u32 half = kFusedEngines ? (subgroup_id() & 1) * 32 * kHeldRows : 0;
    // Only the first lane's address counts. One that differs by lane keeps a register of its own.
    const u32 address = u32(reinterpret_cast<u64>(rows.memory)) + half + lane();
    const int offset = rows.at(row, column) - rows.memory;
    if constexpr (kFusedEngines) {
#define XE_FIRST_TWO XE_HALF_TILE("0", "%2") XE_HALF_TILE("1", "%3")
      if (tiles == 1) XE_READ(XE_HALF_TILE("0", "%2"));
      if (tiles == 2) XE_READ(XE_FIRST_TWO);
      if (tiles == 3) XE_READ(XE_FIRST_TWO XE_HALF_TILE("2", "%4"));
      if (tiles == 4) XE_READ(XE_FIRST_TWO XE_HALF_TILE("2", "%4") XE_HALF_TILE("3", "%5"));
    } else {
      if (tiles <= 2) XE_READ(XE_TWO_TILES("0", "%2", "%6"));
      else XE_READ(XE_TWO_TILES("0", "%2", "%6") XE_TWO_TILES("1", "%4", "%7"));
    }
  }

  template <int kCount>
  XE_FN void multiply_add(Accumulator<8> (&acc)[kCount], int tile,
                          const FragmentB<T> (&b)[1][kCount]) const {
    if constexpr (kFusedEngines) {
      Vector<int, 4> half;
      XE_UNROLL for (int r = 0; r < 4; ++r) half[r] = elements[4 * tile + r];
      XE_UNROLL for (int t = 0; t < kCount; ++t) xmx::dpasw<T>(acc[t].value[0], half, b[0][t].pair);
      // This only stops the compiler from regrouping them by their B fragments. Each such group
      // would start with a dummy `dpasw`, to work around a fault of Alchemist's.
      asm volatile("fence_sw");
    } else {
      FragmentA<T, 8> a;
      XE_UNROLL for (int r = 0; r < 8; ++r) a.element[r] = elements[8 * tile + r];
      XE_UNROLL for (int t = 0; t < kCount; ++t) xe::multiply_add(acc[t], a, b[0][t]);
    }
  }

 private:
  static constexpr int kHeldRows = kFusedEngines ? 4 : 8;
  Vector<RowElement, kTiles * kHeldRows> elements;
};

#endif

}  // namespace xe
