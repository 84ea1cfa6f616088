// Weight formats. A format says how its codes sit in 32-bit words and how a word is decoded into
// values of a B fragment. The kernels that pack, multiply and dequantize are shared by all formats.
//
// Packed weights are [n / kTileColumns, k / 128, K tile]. A K tile holds 128 values along K for
// each of kTileColumns output channels, in the order in which the lanes consume them. Scales and
// zero points are [n / kTileColumns, groups, kTileColumns]. The layout depends on the target, so it
// is made at load time and is never saved.
//
// Every format has kBits, the width of a code, and decode(word, pair, plane), which returns two
// values of the 16-bit type W in one word. The kPlanes planes of a code add up to its value plus
// kOffset.
#pragma once

#include "xe/xe.hpp"

namespace arc {
using namespace xe;

inline constexpr int kKTileSize = 128;
inline constexpr int kLanePairs = kLaneColumns * kLaneRows;  // in one B fragment

// Shifts a word so that bit `from` of each 16-bit half lands on bit `to`. Bits spill from one half
// into the other, so the caller masks the result.
XE_FN u32 move_bits(u32 word, int from, int to) {
  return to > from ? word << (to - from) : word >> (from - to);
}

// Turns the nibble q at bit `from` of each half into the float 2^kPower * (1 + q / 16), by placing
// it at the top of the mantissa of 2^kPower. That needs no integer-to-float conversion.
template <class W, int kPower>
XE_FN u32 nibbles_as_mantissas(u32 word, int from) {
  constexpr int mantissa = kSame<W, f16> ? 10 : 7, bias = kSame<W, f16> ? 15 : 127;
  return and_or(move_bits(word, from, mantissa - 4), 0x000f000fu << (mantissa - 4),
                0x00010001u * (bias + kPower) << mantissa);
}

// An integer code q stands for (q - zero point) * scale. It decodes to kOffset + q with bit
// operations alone. The GEMM removes the offset and the zero point once per quantization group, by
// subtracting that multiple of the activations' sum.
template <class W>
struct Int4 {
  static constexpr int kBits = 4, kPlanes = 1, kOffset = 16;
  static XE_FN u32 decode(u32 word, int pair, int) {
    return nibbles_as_mantissas<W, 4>(word, 4 * pair);
  }
};

// The mantissa of f16 holds a whole byte. That of bf16 is one bit short, so there each nibble is
// decoded as a plane of its own, and both planes are multiplied.
template <class W>
struct Int8 {
  static constexpr bool kByteFits = kSame<W, f16>;
  static constexpr int kBits = 8, kPlanes = kByteFits ? 1 : 2,
                       kOffset = kByteFits ? 1024 : 16 + 256;
  static XE_FN u32 decode(u32 word, int pair, int plane) {
    if (kByteFits) return and_or(word >> 8 * pair, 0x00ff00ff, 0x64006400);
    return plane == 0 ? nibbles_as_mantissas<W, 4>(word, 8 * pair)
                      : nibbles_as_mantissas<W, 8>(word, 8 * pair + 4);
  }
};

// FP8 and FP4 codes. The sign, exponent and mantissa bits move to their places in W. An exact
// multiplication then makes up the difference between the exponent biases, which is right for
// subnormal codes too.
template <class W, int kExponent, int kMantissa>
struct Minifloat {
  static constexpr int kBits = 1 + kExponent + kMantissa, kPlanes = 1, kOffset = 0;
  static XE_FN u32 decode(u32 word, int pair, int) {
    constexpr int mantissa_shift = (kSame<W, f16> ? 10 : 7) - kMantissa;
    constexpr int power = (kSame<W, f16> ? 15 : 127) - ((1 << (kExponent - 1)) - 1);
    const u32 sign = move_bits(word, kBits * (pair + 1) - 1, 15) & 0x80008000;
    const u32 magnitudes = 0x00010001u * ((1 << (kBits - 1)) - 1) << mantissa_shift;
    return scale_pair<W>(and_or(move_bits(word, kBits * pair, mantissa_shift), magnitudes, sign),
                         bit_cast<f32>((127 + power) << 23));
  }
};
template <class W>
using Fp8 = Minifloat<W, 4, 3>;
template <class W>
using Mxfp4 = Minifloat<W, 2, 1>;

// Returns the zero point of a group. Symmetric integer formats store none and use the middle code.
template <class Format>
XE_FN u32 zero_point_of(In<u8> zeros, u64 index) {
  if constexpr (Format::kOffset == 0) return 0;
  else return zeros ? zeros[index] : 1 << (Format::kBits - 1);
}

template <class Scale>
XE_FN f32 scale_of(Scale scale) {
  if constexpr (kSame<Scale, u8>) return bit_cast<f32>(u32(scale) << 23);  // E8M0
  else return to_float(scale);
}

// A lane's part of a K tile, in registers. The tile is eight steps of 16 along K, and each step
// decodes to one B fragment. Pair p of a word has one code in field p of each 16-bit half.
template <class Format>
struct KTile {
  static constexpr int kWordPairs = 16 / Format::kBits;
  static constexpr int kBlocks = kKTileSize / 16 * kLanePairs / kWordPairs / 4;
  static constexpr int kWords = kBlocks * kBlockWords;  // of the whole sub-group
  Words blocks[kBlocks];

  static XE_FN constexpr int pair_index(int step, int c, int r) {
    return (step * kLaneColumns + c) * kLaneRows + r;
  }
  // Returns the offset along K, within the tile, of the lane's pair `r` of a step.
  static XE_FN int k_offset_of(int step, int r) {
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

// Unquantized weights, which MoE experts use. A whole K tile of them would fill the registers, so
// each step is loaded when it is decoded.
template <class W>
struct Plain {
  static constexpr int kBits = 16, kPlanes = 1, kOffset = 0;
};

template <class W>
struct KTile<Plain<W>> {
  static constexpr int kStepBlocks = kLanePairs / 4;
  static constexpr int kWords = kKTileSize / 16 * kStepBlocks * kBlockWords;
  In<u32> base;

  XE_FN void load(In<u32> from) { base = from; }
  XE_FN PackedB decode(int step, int) const {
    PackedB pairs;
    XE_UNROLL for (int b = 0; b < kStepBlocks; ++b) {
      const Words words = stream_block(base + (step * kStepBlocks + b) * kBlockWords);
      XE_UNROLL for (int i = 0; i < 4; ++i) {
        pairs.pair[(4 * b + i) / kLaneRows][(4 * b + i) % kLaneRows] = words.word[i];
      }
    }
    return pairs;
  }
};

// The block formats, whose scales are stored as words, are loaded by these structs instead. Only
// their own kernels include the definitions, in block_matrix.hpp.
template <class C>
inline constexpr bool kInBlocks = kSame<typename C::Scale, u32>;
template <class C>
struct BlockMatrix;
template <class C>
struct BlockStage;
template <class C>
struct BlockKTile;

}  // namespace arc
