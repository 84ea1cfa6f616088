// The scales of the block formats (see block_formats.hpp).
//
// They are stored as words [n / kTileColumns, k / 128, words, kTileColumns], which
// vllm_arc/ops/block_scales.py writes. Words 0 and 1 usually belong to the two halves of the K
// tile. Most codings have two levels: a group's small scale multiplies a block scale, which every K
// tile repeats so that a weight can be cut between any two of them. Zero words mean zero weights.
//
// Each struct below holds one column's words for one half of a K tile. Its at() takes an offset
// along K within that half, and gives `factor` times the map from a code's value to the weight.
#pragma once

#include "gemm/formats.hpp"

namespace arc {

// A struct that reads several of these takes the coding at run time, which saves kernel instances.
enum ScaleCoding {
  kHalves,         // two f16 scales
  kHalvesAndMins,  // the same, and their f16 minimums in words 2 and 3
  kBytesAndMins,   // two of (u8 scale, u8 minimum), and their two f16 block scales in word 2
  kOffsetBytes,  // word 0: 128 plus the scales of groups 0, 2, 1 and 3; word 1: the f32 block scale
  kSignedBytes,  // four i8 scales, and the f32 block scale in word 2
  kFloatBytes,   // four E4M3 scales, and the f32 block scale in word 2
  kSignedSixBits,  // four 6-bit scales, and in the top byte one byte of the f16 block scale
};

// Returns how many words a column has in one K tile.
XE_FN u32 scale_words(int coding) {
  const bool has_third = coding == kBytesAndMins || coding == kSignedBytes || coding == kFloatBytes;
  return coding == kHalvesAndMins ? 4 : 2 + has_third;
}

struct Affine {
  f32 scale, bias;  // weight = scale * value + bias
};

// The scale words of one column in one K tile.
struct ScaleWords {
  In<u32> first;

  XE_FN ScaleWords(In<u32> scales, u32 k_tile, u32 count, int c)
      : first(scales + (k_tile * (count * kTileColumns) + column_of(0)) + c * kColumnStep) {}
  XE_FN u32 operator[](u32 word) const { return first[word * kTileColumns]; }

  static constexpr int kColumnStep = kTileColumns / kLaneColumns;
};

XE_FN f32 f16_at(u32 word, u32 index) { return low_of<f16>(word >> 16 * index); }

// Groups of 32 in kHalves, kHalvesAndMins or kBytesAndMins. In the first, code kZero stands for 0.
//
// All three take the same instructions, with masks and factors that follow from the bits of the
// coding, since Arc's compiler would turn conditions into branches. A byte is read as the subnormal
// f16 that has the same bits.
template <int kZero>
struct ScalesAndMins {
  static constexpr int kGroup = 32;
  static constexpr bool kHasBias = true;
  static_assert(kHalves == 0 && kHalvesAndMins == 1 && kBytesAndMins == 2);
  u32 own, other;

  XE_FN void load(In<u32> scales, u32 k_tile, u32 half, int c, int coding) {
    const u32 bytes = coding >> 1, mins = coding & 1;
    const ScaleWords words(scales, k_tile, 2 + bytes + 2 * mins, c);
    own = words[half], other = words[2 * (bytes + mins) + half * (1 - bytes)];
  }
  XE_FN Affine at(u32 offset, int coding, f32 factor) const {
    const u32 bytes = -(coding >> 1), mask = ~(bytes & 0xff00ff00);
    const u32 mins = and_or(own >> 8, bytes & mask, other & ~bytes);
    const u32 block = and_or(other, bytes, 0x3c003c00 & ~bytes);
    const f32 unit = bit_cast<f32>((127 + (24 & bytes)) << 23);
    const f32 min_unit = coding == kHalves ? -kZero : unit;
    return {f16_at(own & mask, offset / 32) * (low_of<f16>(block) * (unit * factor)),
            f16_at(mins, offset / 32) * (high_of<f16>(block) * (min_unit * factor))};
  }
};

// Groups of 32 in kHalves or kOffsetBytes, which are told apart as in ScalesAndMins.
struct TableScales {
  static constexpr int kGroup = 32;
  static constexpr bool kHasBias = false;
  static_assert(kHalves == 0 && kOffsetBytes == 3);
  u32 own, block, shift;

  XE_FN void load(In<u32> scales, u32 k_tile, u32 half, int c, int coding) {
    const u32 bytes = coding >> 1;
    const ScaleWords words(scales, k_tile, 2, c);
    own = words[half * (1 - bytes)], block = words[1], shift = 8 * half * bytes;
  }
  XE_FN Affine at(u32 offset, int coding, f32 factor) const {
    const u32 bytes = -(coding >> 1), fields = own >> shift & ~(bytes & 0xff00ff00);
    const f32 overall = bit_cast<f32>(and_or(block, bytes, 0x3f800000 & ~bytes));
    const f32 unit = bit_cast<f32>((127 + (24 & bytes)) << 23) * factor;
    const f32 middle = bit_cast<f32>(bit_cast<u32>(-128.f) & bytes) * factor;
    return {xe::fma(f16_at(fields, offset / 32), overall * unit, overall * middle), 0.f};
  }
};

// Groups of 16 in kSignedBytes or kFloatBytes, chosen at compile time.
template <ScaleCoding kCoding>
struct ByteScales {
  static constexpr int kGroup = 16;
  static constexpr bool kHasBias = false;
  u32 own, block;

  XE_FN void load(In<u32> scales, u32 k_tile, u32 half, int c, int) {
    const ScaleWords words(scales, k_tile, 3, c);
    own = words[half], block = words[2];
  }
  XE_FN Affine at(u32 offset, int, f32 factor) const {
    const u32 byte = own >> offset / 16 * 8;
    const f32 scale =
        kCoding == kSignedBytes ? i8(byte) : low_of<f16>(Fp8<f16>::decode(byte, 0, 0));
    return {scale * (bit_cast<f32>(block) * factor), 0.f};
  }
};

// Groups of 16 in kSignedSixBits. A third word would add 7% to a weight of 3-bit codes.
struct SixBitScales {
  static constexpr int kGroup = 16;
  static constexpr bool kHasBias = false;
  u32 own, low, high;

  XE_FN void load(In<u32> scales, u32 k_tile, u32 half, int c, int) {
    const ScaleWords words(scales, k_tile, 2, c);
    own = words[half], low = words[0], high = words[1];
  }
  XE_FN Affine at(u32 offset, int, f32 factor) const {
    const f32 block = low_of<f16>(low >> 24 | high >> 24 << 8) * factor;
    return {(i32(own << (26 - offset / 16 * 6)) >> 26) * block, 0.f};
  }
};

}  // namespace arc
