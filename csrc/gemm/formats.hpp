// Weight formats. A format says how codes sit in words and how words become tile operands; the
// kernels that pack, multiply and dequantize are shared.
//
// Packed weights are [n / kTileColumns, k / 128, slab]: a slab holds 128 values of each of a tile's
// columns, in the order in which lanes consume them. Scales and zero points are
// [n / kTileColumns, groups, kTileColumns]. The layout belongs to the target, is made at load time
// and is never stored.
#pragma once

#include "xe/xe.hpp"

namespace arc {
using namespace xe;

inline constexpr int kKTileSize = 128;
inline constexpr int kLanePairs = kLaneColumns * kLaneRows;  // per 16 of depth

// Both halves of a word, moved from bit `from` to bit `to`. What spills over is masked off later.
XE_FN u32 move_bits(u32 word, int from, int to) {
  return to > from ? word << (to - from) : word >> (from - to);
}

// A nibble q at the top of the mantissa of 2^kPower is the value 2^kPower * (1 + q / 16).
template <class W, int kPower>
XE_FN u32 nibbles_as_mantissas(u32 word, int from) {
  constexpr int mantissa = kSame<W, f16> ? 10 : 7, bias = kSame<W, f16> ? 15 : 127;
  return and_or(move_bits(word, from, mantissa - 4), 0x000f000fu << (mantissa - 4),
                0x00010001u * (bias + kPower) << mantissa);
}

// Integer codes q stand for (q - zero point) * scale. They become operands without a conversion,
// as kPlanes values that add up to kOffset + q. The offset and the zero point leave again once per
// group, as a multiple of the activations' sum.
template <class W>
struct Int4 {
  static constexpr int kBits = 4, kPlanes = 1, kOffset = 16;
  static XE_FN u32 decode(u32 word, int pair, int) {
    return nibbles_as_mantissas<W, 4>(word, 4 * pair);
  }
};

// The mantissa of bf16 is one bit short of a byte, so there each nibble is a plane.
template <class W>
struct Int8 {
  static constexpr bool kWhole = kSame<W, f16>;
  static constexpr int kBits = 8, kPlanes = kWhole ? 1 : 2, kOffset = kWhole ? 1024 : 16 + 256;
  static XE_FN u32 decode(u32 word, int pair, int plane) {
    if (kWhole) return and_or(word >> 8 * pair, 0x00ff00ff, 0x64006400);
    return plane == 0 ? nibbles_as_mantissas<W, 4>(word, 8 * pair)
                      : nibbles_as_mantissas<W, 8>(word, 8 * pair + 4);
  }
};

// Small floats. Their fields move to the same places of W, and an exact multiplication makes up
// the difference between the exponent biases, for subnormal codes too.
template <class W, int kExponent, int kMantissa>
struct Minifloat {
  static constexpr int kBits = 1 + kExponent + kMantissa, kPlanes = 1, kOffset = 0;
  static XE_FN u32 decode(u32 word, int pair, int) {
    constexpr int place = (kSame<W, f16> ? 10 : 7) - kMantissa;
    constexpr int power = (kSame<W, f16> ? 15 : 127) - ((1 << (kExponent - 1)) - 1);
    const u32 sign = move_bits(word, kBits * (pair + 1) - 1, 15) & 0x80008000;
    const u32 magnitudes = 0x00010001u * ((1 << (kBits - 1)) - 1) << place;
    return scale_pair<W>(and_or(move_bits(word, kBits * pair, place), magnitudes, sign),
                         bit_cast<f32>((127 + power) << 23));
  }
};
template <class W>
using Fp8 = Minifloat<W, 4, 3>;
template <class W>
using Mxfp4 = Minifloat<W, 2, 1>;

// Without a zero point, integer codes are centred. A decoded value exceeds its code by kOffset.
template <class Format>
XE_FN u32 zero_code_of(In<u8> zeros, u64 index) {
  if constexpr (Format::kOffset == 0) return 0;
  else return zeros ? zeros[index] : 1 << (Format::kBits - 1);
}

template <class Scale>
XE_FN f32 scale_of(Scale scale) {
  if constexpr (kSame<Scale, u8>) return bit_cast<f32>(u32(scale) << 23);  // E8M0
  else return to_float(scale);
}

// A lane's part of a slab. Pair p of a word has its values in field p of each half.
template <class Format>
struct KTile {
  static constexpr int kWordPairs = 16 / Format::kBits;
  static constexpr int kBlocks = kKTileSize / 16 * kLanePairs / kWordPairs / 4;
  static constexpr int kWords = kBlocks * kBlockWords;  // of the whole sub-group
  Words blocks[kBlocks];

  static XE_FN constexpr int pair_index(int step, int c, int r) {
    return (step * kLaneColumns + c) * kLaneRows + r;
  }
  // Where in the slab's depth a pair starts.
  static XE_FN int depth_of(int step, int r) {
    return step / 2 * 32 + 2 * chunk_pair_of(step % 2, r);
  }

  XE_FN void load(In<u32> from) {
    XE_UNROLL for (int b = 0; b < kBlocks; ++b) blocks[b] = stream_block(from + b * kBlockWords);
  }
  XE_FN void store(Out<u32> to) const {
    XE_UNROLL for (int b = 0; b < kBlocks; ++b) store_block(to + b * kBlockWords, blocks[b]);
  }

  XE_FN void insert(int step, int c, int r, u32 low, u32 high) {
    const int index = pair_index(step, c, r), word = index / kWordPairs;
    blocks[word / 4].word[word % 4] |= (low | high << 16) << (index % kWordPairs * Format::kBits);
  }

  XE_FN PackedB decode(int step, int plane) const {
    PackedB pairs;
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
      XE_UNROLL for (int r = 0; r < kLaneRows; ++r) {
        const int index = pair_index(step, c, r), word = index / kWordPairs;
        pairs.pair[c][r] =
            Format::decode(blocks[word / 4].word[word % 4], index % kWordPairs, plane);
      }
    }
    return pairs;
  }
};

// Unquantized weights, for the experts of a mixture. A slab of them would fill the registers, so
// each step is fetched when it is used.
template <class W>
struct Plain {
  static constexpr int kBits = 16, kPlanes = 1, kOffset = 0;
};

template <class W>
struct KTile<Plain<W>> {
  static constexpr int kStepBlocks = kLanePairs / 4;
  static constexpr int kWords = kKTileSize / 16 * kStepBlocks * kBlockWords;
  In<u32> memory;

  XE_FN void load(In<u32> from) { memory = from; }
  XE_FN PackedB decode(int step, int) const {
    PackedB pairs;
    XE_UNROLL for (int b = 0; b < kStepBlocks; ++b) {
      const Words words = stream_block(memory + (step * kStepBlocks + b) * kBlockWords);
      XE_UNROLL for (int i = 0; i < 4; ++i) {
        pairs.pair[(4 * b + i) / kLaneRows][(4 * b + i) % kLaneRows] = words.word[i];
      }
    }
    return pairs;
  }
};

}  // namespace arc
