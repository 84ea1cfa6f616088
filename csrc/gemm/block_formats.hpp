// The block formats: those of GGUF, and NVFP4. What sets them apart from the formats of formats.hpp
// is codes of 3, 5 or 6 bits, groups of 16, minimums, or scales on two levels.
//
// A block format joins a kind of code with a struct of block_scales.hpp. A kind of code decodes the
// lane's pair `index` from its Codes, which are made from the pair's run, in two ways:
//
//   value(codes, index, second)  one of its two values in fp32, plus kValueOffset
//   pair(codes, index, plane)    both in the 16-bit type W; the kPlanes planes add up to
//                                (value + kOffset) / kDivisor
//
// A weight is scale * (value - kZero) + bias.
#pragma once

#include "gemm/block_codes.hpp"
#include "gemm/block_scales.hpp"
#include "gemm/table_codes.hpp"

namespace arc {

// Returns 2^kBits plus the code at bit `from` of a word, by making the code the top of a mantissa.
// Arc would take three moves to convert a byte.
template <int kBits>
XE_FN f32 above_power_of_two(u32 word, int from) {
  constexpr int kAt = 23 - kBits;
  return bit_cast<f32>(
      and_or(move_bits(word, from, kAt), ((1 << kBits) - 1) << kAt, (127 + kBits) << 23));
}

template <class W, int kWidth, int kZeroCode>
struct IntegerCode {
  static constexpr int kBits = kWidth, kPlanes = 1, kZero = kZeroCode, kValueOffset = 1 << kBits;
  static constexpr int kByteOffset = kSame<W, f16> ? 1024 : 128;  // where W's values are 1 apart
  static constexpr int kOffset = kBits == 4 ? Int4<W>::kOffset : kByteOffset, kDivisor = 1;
  using Codes = CodeRun<kBits>;

  static XE_FN f32 value(const Codes& codes, int index, int second) {
    if (kBits == 4) {
      return above_power_of_two<4>(codes.nibbles(index), index % 4 * 4 + 16 * second);
    }
    return above_power_of_two<kBits>(codes.quad(index), 8 * byte_in_quad(index, second));
  }
  static XE_FN u32 pair(const Codes& codes, int index, int) {
    if (kBits == 4) return Int4<W>::decode(codes.nibbles(index), index % 4, 0);
    return and_or(codes.quad(index) >> 8 * byte_in_quad(index, 0), 0x00ff00ff,
                  kSame<W, f16> ? 0x64006400 : 0x43004300);
  }
};

template <class W>
struct E2m1Code {
  static constexpr int kBits = 4, kPlanes = 1, kZero = 0, kValueOffset = 0, kOffset = 0;
  static constexpr int kDivisor = 1;
  using Codes = CodeRun<4>;

  static XE_FN f32 value(const Codes& codes, int index, int second) {
    // The signed shift leaves the sign in place, and brings the rest to that of a tiny float.
    const i32 at_top = codes.nibbles(index) << (28 - index % 4 * 4 - 16 * second);
    return bit_cast<f32>(at_top >> 6 & 0x81c00000) * 0x1p126f;
  }
  static XE_FN u32 pair(const Codes& codes, int index, int) {
    return Mxfp4<W>::decode(codes.nibbles(index), index % 4, 0);
  }
};

// Once it is looked up, this is an 8-bit integer code. In bf16 that takes two planes, unless the
// target can permute bytes.
template <class W>
struct TableCode {
  static constexpr bool kWidened = kPermutesBytes && kSame<W, bf16>;
  static constexpr int kBits = 4, kZero = 128, kValueOffset = 256;
  static constexpr int kPlanes = kWidened ? 1 : Int8<W>::kPlanes, kDivisor = kWidened ? 64 : 1;
  static constexpr int kOffset = kWidened ? -128 : Int8<W>::kOffset;
  using Codes = TableEntries;

  static XE_FN f32 value(const Codes& codes, int index, int second) {
    return above_power_of_two<8>(codes.quad(index), 8 * byte_in_quad(index, second));
  }
  static XE_FN u32 pair(const Codes& codes, int index, int plane) {
    const u32 quad = codes.quad(index), first = byte_in_quad(index, 0);
    if constexpr (kWidened) return bytes_as_bf16(quad, first);
    else return Int8<W>::decode(quad, first, plane);
  }
};

template <class Code, class GroupScales>
struct BlockFormat : Code {
  using Scales = GroupScales;
};

template <class W>
using Q3K = BlockFormat<IntegerCode<W, 3, 4>, SixBitScales>;
template <class W>
using Q4K = BlockFormat<IntegerCode<W, 4, 0>, ScalesAndMins<8>>;  // and Q4_0 and Q4_1
template <class W>
using Q5K = BlockFormat<IntegerCode<W, 5, 0>, ScalesAndMins<16>>;  // and Q5_0 and Q5_1
template <class W>
using Q6K = BlockFormat<IntegerCode<W, 6, 32>, ByteScales<kSignedBytes>>;
template <class W>
using Iq4 = BlockFormat<TableCode<W>, TableScales>;  // IQ4_XS and IQ4_NL
template <class W>
using Nvfp4 = BlockFormat<E2m1Code<W>, ByteScales<kFloatBytes>>;

// A lane's codes and scales for kDepth values along K of one column tile.
template <class Format, int kDepth>
struct BlockSpan {
  static constexpr int kParts = kKTileSize / kDepth, kHalfCount = (kDepth + 63) / 64;
  static constexpr int kRuns = kKTileRuns / kParts;
  CodeRun<Format::kBits> runs[kRuns];
  typename Format::Scales scales[kHalfCount][kLaneColumns];
  u32 start;  // along K, within the first of those halves

  // `index` counts spans of kDepth values from the start of the weight.
  XE_FN void load_codes(In<u32> packed, u32 index) {
    constexpr int kRunWords = Format::kBits * kSubgroupSize;
    const In<u32> from = packed + u64(index) * (kRuns * kRunWords);
    XE_UNROLL for (int i = 0; i < kRuns; ++i) runs[i].load(from + i * kRunWords);
  }
  XE_FN void load_scales(In<u32> from, u32 index, int coding) {
    const u32 first = index % kParts * kDepth;
    start = first % 64;
    XE_UNROLL for (int i = 0; i < kHalfCount * kLaneColumns; ++i) {
      const int half = i / kLaneColumns, c = i % kLaneColumns;
      scales[half][c].load(from, index / kParts, first / 64 + half, c, coding);
    }
  }

  XE_FN typename Format::Codes codes_of(int step) const {
    return typename Format::Codes(runs[step * kLanePairs / kRunPairs]);
  }

  // Returns `factor` times column c's scale and bias at `first` + `more` along K. The two must lie
  // in the same half of a K tile, and only `more` may be unknown at compile time.
  XE_FN Affine affine(int first, u32 more, int c, int coding, f32 factor = 1.f) const {
    return scales[first / 64][c].at(start + first % 64 + more, coding, factor);
  }

  // Returns the map to the lane's weights of a step, from values that are `offset` too large.
  //
  // Taking the offset out of the bias saves an instruction for each weight. That is exact, unless
  // a minimum and its scale are so far apart that their sum is rounded to fp32.
  XE_FN Affine affine_of(int step, int c, int coding, int offset) const {
    const u32 half = Format::Scales::kGroup == 16 ? u32(chunk_pair_of(step % 2, 0)) / 8 : 0;
    const auto [scale, bias] = affine(step / 2 * 32, 16 * half, c, coding);
    const f32 zero = offset + Format::kZero;
    return {scale, Format::Scales::kHasBias ? xe::fma(-zero, scale, bias) : -zero * scale};
  }

  // Returns the weights of a step, each rounded once to T. With kExact, no bias is rounded.
  template <class T, bool kExact = false>
  XE_FN PackedB weights(int step, int coding) const {
    constexpr int kTakenOut = kExact && Format::Scales::kHasBias ? Format::kValueOffset : 0;
    const auto codes = codes_of(step);
    PackedB pairs;
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
      const Affine map = affine_of(step, c, coding, Format::kValueOffset - kTakenOut);
      XE_UNROLL for (int r = 0; r < kLaneRows; ++r) {
        const auto weight = [&](int second) {
          const f32 value = Format::value(codes, pair_number(step, c, r), second) - kTakenOut;
          return xe::fma(value, map.scale, map.bias);
        };
        pairs.pair[c][r] = pack_pair<T>(weight(0), weight(1));
      }
    }
    return pairs;
  }
};

// Returns one plane of a step's codes as Format::pair() decodes them.
template <class Format>
XE_FN PackedB unscaled(const typename Format::Codes& codes, int step, int plane) {
  PackedB pairs;
  XE_UNROLL for (int i = 0; i < kLanePairs; ++i) {
    const int c = i / kLaneRows, r = i % kLaneRows;
    pairs.pair[c][r] = Format::pair(codes, pair_number(step, c, r), plane);
  }
  return pairs;
}

}  // namespace arc
