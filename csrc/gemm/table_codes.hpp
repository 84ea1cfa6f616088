// IQ4's codes, which index a table of sixteen signed bytes.
//
// Arc has no instruction for such a look-up, and a polynomial for the table needs five dependent
// fp32 instructions for each weight. So the codes are stored as bit planes: four words hold the
// four bits of 32 codes. Each bit of the table's entries is then a logic function of those words,
// and transposing the eight results gives the entries as quads. That is two instructions a weight.
//
// Where bytes can be permuted, each half of a word holds the four nibbles of a quad instead.
#pragma once

#include "gemm/block_codes.hpp"

namespace arc {

XE_FN constexpr int table_entry(int code) {
  const int table[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  return table[code];
}

// Returns the magnitudes of eight entries, one in each byte.
XE_FN constexpr u64 table_magnitudes(int first) {
  u64 bytes = 0;
  for (int i = 0; i < 8; ++i) {
    const int entry = table_entry(first + i);
    bytes |= u64(entry < 0 ? -entry : entry) << 8 * i;
  }
  return bytes;
}

// Returns a word whose bit q is bit `bit` of 128 plus entry q.
XE_FN constexpr u32 table_plane(int bit) {
  u32 plane = 0;
  for (int q = 0; q < 16; ++q) plane |= ((128 + table_entry(q)) >> bit & 1) << q;
  return plane;
}

// Applies a function of kInputs bits, given by its truth table, at every bit position.
template <u32 kTruth, int kInputs>
XE_FN u32 logic(const u32* inputs) {
  if constexpr (kInputs == 0) {
    return -kTruth;
  } else {
    constexpr int kHalf = 1 << (kInputs - 1);
    constexpr u32 kIfClear = kTruth % (1 << kHalf), kIfSet = kTruth >> kHalf;
    const u32 last = inputs[kInputs - 1], if_clear = logic<kIfClear, kInputs - 1>(inputs);
    if constexpr (kIfSet == kIfClear) return if_clear;
    else if constexpr ((kIfSet ^ kIfClear) == (1 << kHalf) - 1) return if_clear ^ last;
    else if constexpr (kIfSet == 0) return if_clear & ~last;
    else if constexpr (kIfSet == (1 << kHalf) - 1) return if_clear | last;
    else if constexpr (kIfClear == 0) return logic<kIfSet, kInputs - 1>(inputs) & last;
    else if constexpr (kIfClear == (1 << kHalf) - 1)
      return logic<kIfSet, kInputs - 1>(inputs) | ~last;
    else return select_bits(last, logic<kIfSet, kInputs - 1>(inputs), if_clear);
  }
}

// 128 plus the entries for a run of codes.
struct TableEntries {
  u32 quads[kRunQuads];

  XE_FN explicit TableEntries(const CodeRun<4>& run) {
    if constexpr (kPermutesBytes) from_nibbles(run.words);
    else from_planes(run.words);
  }

  XE_FN void from_nibbles(const u32* words) {
    constexpr u64 kNegative = table_magnitudes(0), kPositive = table_magnitudes(8);
    XE_UNROLL for (int i = 0; i < 8; ++i) {
      const u32 nibbles = words[i / 2] >> i % 2 * 16;
      quads[i] = 0x80808080 + look_up_nibbles(kPositive, nibbles ^ 0x8888) -
                 look_up_nibbles(kNegative, nibbles);
    }
  }

  // Bit p of the planes belongs to byte p / 8 of quad p % 8.
  XE_FN void from_planes(const u32* planes) {
    // With the word for bit j rotated by j, an entry's bits lie side by side from p on, each in
    // another word. Three rounds gather them into word p % 8, twice as many bits in each round.
    look_up<0>(planes);
    XE_UNROLL for (int width = 1; width < 8; width *= 2) {
      const u32 lower = ~0u / ((1 << width) + 1);
      XE_UNROLL for (int i = 0; i < 8; ++i) {
        if (i & width) continue;
        const u32 mask = rotate_left(lower, i % width), low = quads[i], high = quads[i + width];
        quads[i] = select_fixed_bits(mask, low, high);
        quads[i + width] = select_fixed_bits(mask, high, low);
      }
    }
    XE_UNROLL for (int i = 0; i < 8; ++i) quads[i] = rotate_left(quads[i], -i);
  }

  template <int kBit>
  XE_FN void look_up(const u32* planes) {
    quads[kBit] = rotate_left(logic<table_plane(kBit), 4>(planes), kBit);
    if constexpr (kBit < 7) look_up<kBit + 1>(planes);
  }

  XE_FN u32 quad(int index) const { return quads[quad_of(index)]; }
};

}  // namespace arc
