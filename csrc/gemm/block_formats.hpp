// The block formats: those of GGUF, and NVFP4. What sets them apart from the formats of formats.hpp
// is codes of 3, 5 or 6 bits, groups of 16, minimums, or scales on two levels.
//
// A block format joins a kind of code with a struct of block_scales.hpp. A kind of code decodes the
// lane's pair `index` of some BlockCodes in two ways:
//
//   value(codes, index, second)  one of its two values in fp32, plus kValueOffset
//   pair(codes, index)           both in the 16-bit type W, as (kOffset + value) * kUnit
//
// A weight is scale * (value - kZero) + bias.
#pragma once

#include "gemm/block_codes.hpp"
#include "gemm/block_scales.hpp"

namespace arc {

template <class W, int kWidth, int kZeroCode>
struct IntegerCodes {
  static constexpr int kBits = kWidth, kZero = kZeroCode, kValueOffset = 1 << kBits;
  static constexpr int kOffset = kBits == 4 ? Int4<W>::kOffset : kSame<W, f16> ? 1024 : 128;
  static constexpr f32 kUnit = 1.f;

  template <class Codes>
  static XE_FN f32 value(const Codes& codes, int index, int second) {
    return codes.template as_mantissa<kBits>(index, second);
  }
  template <class Codes>
  static XE_FN u32 pair(const Codes& codes, int index) {
    if constexpr (kBits == 4) return Int4<W>::decode(codes.low.words[index / 4], index % 4, 0);
    return and_or(codes.quad(index) >> 8 * byte_in_quad(index, 0), 0x00ff00ff,
                  kSame<W, f16> ? 0x64006400 : 0x43004300);
  }
};

template <class W>
struct E2m1Codes {
  static constexpr int kBits = 4, kZero = 0, kValueOffset = 0, kOffset = 0;
  static constexpr f32 kUnit = 1.f;

  template <class Codes>
  static XE_FN f32 value(const Codes& codes, int index, int second) {
    // The signed shift leaves the sign in place, and brings the rest to that of a tiny float.
    const i32 at_top = codes.low.words[index / 4] << (28 - index % 4 * 4 - 16 * second);
    return bit_cast<f32>(at_top >> 6 & 0x81c00000) * 0x1p126f;
  }
  template <class Codes>
  static XE_FN u32 pair(const Codes& codes, int index) {
    return Mxfp4<W>::decode(codes.low.words[index / 4], index % 4, 0);
  }
};

// IQ4's codes, which index this table:
//
//   -127 -104 -83 -65 -49 -35 -22 -10 1 13 25 38 53 69 89 113
//
// Arc has no instruction for such a look-up, but a quartic comes within 0.44 of every entry, and
// so rounds to it. No cubic comes closer than 0.69.
template <class W>
struct TableCodes {
  static constexpr int kBits = 4, kZero = 0, kValueOffset = 0, kOffset = kPermutesBytes ? 128 : 0;
  static constexpr f32 kUnit = !kPermutesBytes ? 1.f : kSame<W, f16> ? 0x1p-9f : 0x1p-6f;

  // Returns 128 plus the entry for each of the low four nibbles. No magnitude has its top bit set,
  // so a nibble that belongs to the other half of the table selects 0.
  static XE_FN u32 entries(u32 nibbles, u32 flipped) {
    return 0x80808080 + permute_bytes(0x26190d01, 0x71594535, flipped) -
           permute_bytes(0x4153687f, 0x0a162331, nibbles);
  }

  template <class Codes>
  static XE_FN f32 value(const Codes& codes, int index, int second) {
    if constexpr (kPermutesBytes) {
      const u32 word = codes.low.words[index / 4], shift = 16 * second;
      return float_of_byte(entries(word >> shift, (word ^ 0x88888888) >> shift), index % 4) - 128;
    } else {
      constexpr f32 kRounding = 0x1.8p23f;  // a sum this large has no fraction
      const f32 t = codes.template as_mantissa<0>(index, second);
      const f32 quadratic = xe::fma(xe::fma(103.934158f, t, -288.386047f), t, -109.676605f);
      return xe::fma(xe::fma(quadratic, t, 1055.56104f), t, kRounding - 888) - kRounding;
    }
  }
  template <class Codes>
  static XE_FN u32 pair(const Codes& codes, int index) {
    if constexpr (kPermutesBytes) {
      const u32 word = codes.low.words[index / 4], flipped = word ^ 0x88888888;
      const u32 two_pairs =
          permute_bytes(entries(word, flipped), entries(word >> 16, flipped >> 16),
                        index % 4 < 2 ? 0x5410 : 0x7632);
      // The floats whose bits are 0 to 255 are evenly spaced, in bf16 as well.
      return scale_pair<W>(permute_bytes(two_pairs, 0, index % 2 ? 0x4341 : 0x4240),
                           kSame<W, f16> ? 0x1p15f : 0x1p127f);
    } else if constexpr (kSame<W, bf16>) {
      return bit_cast<u32>(value(codes, index, 0)) >> 16 | bit_cast<u32>(value(codes, index, 1));
    } else {
      return pack_pair<W>(value(codes, index, 0), value(codes, index, 1));
    }
  }
};

template <class Code, class GroupScales>
struct BlockFormat : Code {
  using Scales = GroupScales;
};

template <class W>
using Q3K = BlockFormat<IntegerCodes<W, 3, 4>, SixBitScales>;
template <class W>
using Q4K = BlockFormat<IntegerCodes<W, 4, 0>, ScalesAndMins<8>>;  // and Q4_0 and Q4_1
template <class W>
using Q5K = BlockFormat<IntegerCodes<W, 5, 0>, ScalesAndMins<16>>;  // and Q5_0 and Q5_1
template <class W>
using Q6K = BlockFormat<IntegerCodes<W, 6, 32>, ByteScales<kSignedBytes>>;
template <class W>
using Iq4 = BlockFormat<TableCodes<W>, TableScales>;  // IQ4_XS and IQ4_NL
template <class W>
using Nvfp4 = BlockFormat<E2m1Codes<W>, ByteScales<kFloatBytes>>;

// A lane's codes and scales for kDepth values along K of one column tile.
template <class Format, int kDepth>
struct BlockRun {
  static constexpr int kParts = kKTileSize / kDepth, kHalfCount = (kDepth + 63) / 64;
  BlockCodes<Format::kBits, kDepth> codes;
  typename Format::Scales scales[kHalfCount][kLaneColumns];
  u32 start;  // along K, within the first of those halves

  // `index` counts runs of kDepth values from the start of the weight.
  XE_FN void load_codes(In<u32> packed, u32 index) {
    codes.load(packed, index / kParts, index % kParts);
  }
  XE_FN void load_scales(In<u32> from, u32 index, int coding) {
    const u32 first = index % kParts * kDepth;
    start = first % 64;
    XE_UNROLL for (int i = 0; i < kHalfCount * kLaneColumns; ++i) {
      const int half = i / kLaneColumns, c = i % kLaneColumns;
      scales[half][c].load(from, index / kParts, first / 64 + half, c, coding);
    }
  }

  // Returns `factor` times column c's scale and bias at `first` + `more` along K. The two must lie
  // in the same half of a K tile, and only `more` may be unknown at compile time.
  XE_FN Affine affine(int first, u32 more, int c, int coding, f32 factor = 1.f) const {
    return scales[first / 64][c].at(start + first % 64 + more, coding, factor);
  }

  // Returns the weights of a step, each rounded once to T.
  //
  // The codes' offset is taken out of the bias, which saves an instruction for each weight. That is
  // exact, unless a block's two scales are more than 2^6 apart. Then the bias is rounded to fp32,
  // which kExact avoids.
  template <class T, bool kExact = false>
  XE_FN PackedB weights(int step, int coding) const {
    constexpr bool kHasBias = Format::Scales::kHasBias;
    constexpr int kEarly = kExact && kHasBias ? Format::kValueOffset : 0;
    constexpr int kLate = Format::kValueOffset - kEarly + Format::kZero;
    PackedB pairs;
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
      const u32 half = Format::Scales::kGroup == 16 ? u32(chunk_pair_of(step % 2, 0)) / 8 : 0;
      const Affine map = affine(step / 2 * 32, 16 * half, c, coding);
      const f32 bias = kHasBias ? xe::fma(-kLate, map.scale, map.bias) : -kLate * map.scale;
      XE_UNROLL for (int r = 0; r < kLaneRows; ++r) {
        const auto weight = [&](int second) {
          const f32 value = Format::value(codes, pair_number(step, c, r), second) - kEarly;
          return kHasBias || kLate ? xe::fma(value, map.scale, bias) : value * map.scale;
        };
        pairs.pair[c][r] = pack_pair<T>(weight(0), weight(1));
      }
    }
    return pairs;
  }

  // Returns the codes of a step as Format::pair() decodes them.
  XE_FN PackedB unscaled(int step) const {
    PackedB pairs;
    XE_UNROLL for (int i = 0; i < kLanePairs; ++i) {
      const int c = i / kLaneRows, r = i % kLaneRows;
      pairs.pair[c][r] = Format::pair(codes, pair_number(step, c, r));
    }
    return pairs;
  }
};

}  // namespace arc
