// The codes of the block formats (see block_formats.hpp), which have 3 to 6 bits.
//
// A lane's codes come in runs of 32, so a run has as many words as a code has bits. A code is cut
// into a low and a high slice of 4, 2 or 1 bits, so that no field straddles a byte, and a run holds
// its low slices first. The unit of a slice is the quad: four codes at the same bits of a word's
// four bytes, which one shift and one mask extract.
#pragma once

#include "gemm/formats.hpp"
#include "xe/words.hpp"

namespace arc {

inline constexpr int kRunPairs = 16, kRunQuads = 8;
inline constexpr int kKTileRuns = kKTileSize / 16 * kLanePairs / kRunPairs;

XE_FN constexpr int low_slice_bits(int bits) { return bits < 4 ? 2 : 4; }
XE_FN constexpr u32 in_each_byte(int bits) { return 0x01010101u * ((1 << bits) - 1); }

// A lane's pairs are numbered by step, then by column, then along K. These two place pair `index`
// in a quad of its run so that, in a slice of 4 bits, it is field index % 4 of both halves of a
// word.
XE_FN constexpr int quad_of(int index) { return index % kRunPairs / 4 * 2 + index % 2; }
XE_FN constexpr int byte_in_quad(int index, int second) { return index / 2 % 2 + 2 * second; }

XE_FN constexpr int pair_number(int step, int c, int r) {
  return (step * kLaneColumns + c) * kLaneRows + r;
}

// One run of a lane's codes.
template <int kBits>
struct CodeRun {
  static constexpr int kLowBits = low_slice_bits(kBits), kHighBits = kBits - kLowBits;
  u32 words[kBits];

  XE_FN void load(In<u32> from) {
    if constexpr (kLowBits == 4) {
      const Words block = stream_block(from);
      XE_UNROLL for (int i = 0; i < 4; ++i) words[i] = block.word[i];
    } else {
      stream_words<kLowBits>(words, from);
    }
    if constexpr (kHighBits > 0) {
      stream_words<kHighBits>(words + kLowBits, from + kLowBits * kSubgroupSize);
    }
  }

  // With 4 bits, returns the word that holds pair `index`.
  XE_FN u32 nibbles(int index) const { return words[index % kRunPairs / 4]; }

  // Returns the quad that holds pair `index`, with one code in each byte.
  XE_FN u32 quad(int index) const {
    const int low_at = quad_of(index) * kLowBits, high_at = quad_of(index) * kHighBits;
    const u32 low = words[low_at / 8] >> low_at % 8 & in_each_byte(kLowBits);
    if constexpr (kHighBits == 0) return low;
    else
      return and_or(move_bits(words[kLowBits + high_at / 8], high_at % 8, kLowBits),
                    in_each_byte(kHighBits) << kLowBits, low);
  }
};

// Packs the codes of any block format. Each sub-group writes one K tile.
template <class C>
struct PackBlockCodes {
  Out<u32> packed;    // [n / kTileColumns, k_tiles, K tile]
  In<u8> codes;       // [n, k], one code per byte, padded to whole tiles
  i32 k_tiles;        // k / 128
  i32 total_k_tiles;  // of all column tiles
  i32 bits;
  i32 for_table;  // whether to use the layout of table_codes.hpp

  static constexpr int kLocalBytes = 0;

  template <int kWidth>
  static XE_FN void store_slice(Out<u32> to, const u32 (&quads)[kRunQuads], int first_bit) {
    Words slice = {};
    XE_UNROLL for (int i = 0; i < kRunQuads; ++i) {
      slice.word[i * kWidth / 8] |= (quads[i] >> first_bit & in_each_byte(kWidth))
                                    << i * kWidth % 8;
    }
    if constexpr (kWidth == 4) store_block(to, slice);
    XE_UNROLL for (int i = 0; i < kWidth % 4; ++i) to[i * kSubgroupSize + lane()] = slice.word[i];
  }

  static XE_FN void store_table_codes(Out<u32> to, const u32 (&quads)[kRunQuads]) {
    Words words = {};
    XE_UNROLL for (int i = 0; i < 32; ++i) {
      if (kPermutesBytes) words.word[i / 8] |= (quads[i / 4] >> i % 4 * 8 & 15) << i % 8 * 4;
      else words.word[i % 4] |= (quads[i / 4] >> i % 4 & in_each_byte(1)) << i / 4;
    }
    store_block(to, words);
  }

  XE_FN void run(Local<u8>) const {
    const u32 index = group_id() * subgroup_count() + subgroup_id(), tile = index / k_tiles;
    if (index >= total_k_tiles) return;
    const int low_bits = low_slice_bits(bits);
    for (int run = 0; run < kKTileRuns; ++run) {
      u32 quads[kRunQuads] = {};
      XE_UNROLL for (int pair = 0; pair < kRunPairs; ++pair) {
        const i64 column = tile * kTileColumns + column_of(pair / kLaneRows % kLaneColumns);
        const In<u8> row = codes + (column * k_tiles + (index - tile * k_tiles)) * kKTileSize;
        const int step = pair / kLanePairs, first = run * (kKTileSize / kKTileRuns);
        const int along = first + step / 2 * 32 + 2 * chunk_pair_of(step % 2, pair % kLaneRows);
        const u32 two_codes = *reinterpret_cast<In<u16>>(row + along);
        quads[quad_of(pair)] |= ((two_codes & 0xff) | two_codes >> 8 << 16)
                                << 8 * byte_in_quad(pair, 0);
      }
      const Out<u32> low = packed + (u64(index) * kKTileRuns + run) * bits * kSubgroupSize;
      if (for_table) store_table_codes(low, quads);
      else if (low_bits == 4) store_slice<4>(low, quads, 0);
      else store_slice<2>(low, quads, 0);
      if (bits - low_bits == 2) store_slice<2>(low + low_bits * kSubgroupSize, quads, low_bits);
      if (bits - low_bits == 1) store_slice<1>(low + low_bits * kSubgroupSize, quads, low_bits);
    }
  }
};

}  // namespace arc
