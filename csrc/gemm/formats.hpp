// Weight formats. A format says how codes sit in words and how words become tile operands; the
// kernels that pack, multiply and dequantize are shared.
//
// Packed weights are [n / kTileColumns, k / 128, slab]: a slab holds 128 values of each of a tile's
// columns, in the order in which lanes consume them. Scales are [n / kTileColumns, groups,
// kTileColumns]. The layout belongs to the target, is made at load time and is never stored.
#pragma once

#include "xe/xe.hpp"

namespace arc {
using namespace xe;

inline constexpr int kSlabDepth = 128;
inline constexpr int kLanePairs = kLaneColumns * kLaneRows;  // per 16 of depth

// Four-bit codes q that stand for (q - 8) * scale.
struct Int4 {
  static constexpr int kBits = 4;
  // An operand is 16 + q: a code at the top of the mantissa of 16.0 needs no conversion. The
  // offset leaves again once per group, as a multiple of the activations' sum.
  static constexpr f32 kZero = 24.f;

  template <class W>
  static XE_FN u32 decode(u32 word, int pair) {
    constexpr int place = kSame<W, f16> ? 6 : 3;
    constexpr u32 sixteen = kSame<W, f16> ? 0x4c004c00 : 0x41804180;
    const int shift = 4 * pair - place;
    return and_or(shift < 0 ? word << -shift : word >> shift, 0x000f000fu << place, sixteen);
  }
};

// A lane's part of a slab. Pair p of a word has its values in field p of each half.
template <class Format>
struct Slab {
  static constexpr int kWordPairs = 16 / Format::kBits;
  static constexpr int kBlocks = kSlabDepth / 16 * kLanePairs / kWordPairs / 4;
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

  template <class W>
  XE_FN Pairs decode(int step) const {
    Pairs pairs;
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
      XE_UNROLL for (int r = 0; r < kLaneRows; ++r) {
        const int index = pair_index(step, c, r), word = index / kWordPairs;
        pairs.pair[c][r] =
            Format::template decode<W>(blocks[word / 4].word[word % 4], index % kWordPairs);
      }
    }
    return pairs;
  }
};

}  // namespace arc
