// The codes of the block formats (see block_formats.hpp), which have 3 to 6 bits.
//
// A code is cut into a low and a high slice of 4, 2 or 1 bits, so that no field straddles a byte.
// A K tile holds all its low slices and then all its high ones. The unit of a slice is the quad:
// four codes at the same bits of a word's four bytes, which one shift and one mask extract.
#pragma once

#include "gemm/formats.hpp"
#include "xe/words.hpp"

namespace arc {

inline constexpr int kKTileQuads = kKTileSize / 16 * kLanePairs / 2;      // of one lane
inline constexpr int kWordsPerCodeBit = kKTileQuads / 8 * kSubgroupSize;  // in a K tile

XE_FN constexpr int low_slice_bits(int bits) { return bits < 4 ? 2 : 4; }

// A lane's pairs are numbered by step, then by column, then along K. These two place pair `index`
// in its quad so that, in a slice of 4 bits, it is field index % 4 of both halves of a word.
XE_FN constexpr int quad_of(int index) { return index / 4 * 2 + index % 2; }
XE_FN constexpr int byte_in_quad(int index, int second) { return index / 2 % 2 + 2 * second; }

XE_FN constexpr int pair_number(int step, int c, int r) {
  return (step * kLaneColumns + c) * kLaneRows + r;
}
// Returns the offset along K of the lane's pair `r` of a step.
XE_FN int pair_offset(int step, int r) { return step / 2 * 32 + 2 * chunk_pair_of(step % 2, r); }

// A lane's slices of kWidth bits, for kDepth values along K.
template <int kWidth, int kDepth>
struct CodeSlice {
  static constexpr int kCount = kKTileQuads * kWidth / 8 * kDepth / kKTileSize;
  u32 words[kCount];

  // `from` is the K tile's slice, and `part` counts runs of kDepth values in it.
  XE_FN void load(In<u32> from, u32 part) {
    from += part * (kCount * kSubgroupSize);
    if constexpr (kWidth == 4) {
      static_assert(kCount % 4 == 0);
      XE_UNROLL for (int b = 0; b < kCount / 4; ++b) {
        const Words block = stream_block(from + b * kBlockWords);
        XE_UNROLL for (int i = 0; i < 4; ++i) words[4 * b + i] = block.word[i];
      }
    } else {
      stream_words(words, from);
    }
  }

  // Returns `others` with a quad's slices put in, from bit `at` of each byte.
  XE_FN u32 insert_quad(int quad, int at, u32 others) const {
    const u32 moved = move_bits(words[quad * kWidth / 8], quad * kWidth % 8, at);
    const u32 mask = 0x01010101u * ((1 << kWidth) - 1) << at;
    return at == 0 ? moved & mask : and_or(moved, mask, others);
  }
};

template <int kDepth>
struct CodeSlice<0, kDepth> {
  XE_FN void load(In<u32>, u32) {}
  XE_FN u32 insert_quad(int, int, u32 others) const { return others; }
};

// A lane's codes for kDepth values along K.
template <int kBits, int kDepth>
struct BlockCodes {
  static constexpr int kLowBits = low_slice_bits(kBits);
  CodeSlice<kLowBits, kDepth> low;
  CodeSlice<kBits - kLowBits, kDepth> high;

  XE_FN void load(In<u32> packed, u32 k_tile, u32 part) {
    const In<u32> from = packed + u64(k_tile) * (kBits * kWordsPerCodeBit);
    low.load(from, part);
    high.load(from + kLowBits * kWordsPerCodeBit, part);
  }

  // Returns what holds the quads of a step, which for TableCodes is another struct.
  XE_FN const BlockCodes& of_step(int) const { return *this; }

  // Returns the quad that holds pair `index`, with one code in each byte.
  XE_FN u32 quad(int index) const {
    return high.insert_quad(quad_of(index), kLowBits, low.insert_quad(quad_of(index), 0, 0));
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
  static XE_FN void store_slice(Out<u32> to, const u32 (&quads)[kKTileQuads], int first_bit) {
    constexpr int kCount = kKTileQuads * kWidth / 8;
    u32 words[kCount] = {};
    XE_UNROLL for (int quad = 0; quad < kKTileQuads; ++quad) {
      const u32 fields = quads[quad] >> first_bit & 0x01010101u * ((1 << kWidth) - 1);
      words[quad * kWidth / 8] |= fields << quad * kWidth % 8;
    }
    XE_UNROLL for (int i = 0; i < kCount; i += kWidth == 4 ? 4 : 1) {
      if constexpr (kWidth == 4) {
        store_block(to + i * kSubgroupSize, {words[i], words[i + 1], words[i + 2], words[i + 3]});
      } else {
        to[i * kSubgroupSize + lane()] = words[i];
      }
    }
  }

  static XE_FN void store_table_codes(Out<u32> to, const u32 (&quads)[kKTileQuads]) {
    XE_UNROLL for (int run = 0; run < kKTileQuads / 8; ++run) {
      Words words = {};
      XE_UNROLL for (int i = 0; i < 32; ++i) {
        const u32 quad = quads[8 * run + i / 4];
        if (kPermutesBytes) words.word[i / 8] |= (quad >> i % 4 * 8 & 15) << i % 8 * 4;
        else words.word[i % 4] |= (quad >> i % 4 & 0x01010101) << i / 4;
      }
      store_block(to + run * kBlockWords, words);
    }
  }

  XE_FN void run(Local<u8>) const {
    const u32 index = group_id() * subgroup_count() + subgroup_id(), tile = index / k_tiles;
    if (index >= total_k_tiles) return;
    u32 quads[kKTileQuads] = {};
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
      const i64 column = tile * kTileColumns + column_of(c);
      const In<u8> row = codes + (column * k_tiles + (index - tile * k_tiles)) * kKTileSize;
      XE_UNROLL for (int i = 0; i < kKTileSize / 16 * kLaneRows; ++i) {
        const int step = i / kLaneRows, r = i % kLaneRows, pair = pair_number(step, c, r);
        const u32 two_codes = *reinterpret_cast<In<u16>>(row + pair_offset(step, r));
        quads[quad_of(pair)] |= ((two_codes & 0xff) | two_codes >> 8 << 16)
                                << 8 * byte_in_quad(pair, 0);
      }
    }
    const int low_bits = low_slice_bits(bits);
    const Out<u32> low = packed + u64(index) * bits * kWordsPerCodeBit;
    const Out<u32> high = low + low_bits * kWordsPerCodeBit;
    if (for_table) store_table_codes(low, quads);
    else if (low_bits == 4) store_slice<4>(low, quads, 0);
    else store_slice<2>(low, quads, 0);
    if (bits - low_bits == 2) store_slice<2>(high, quads, low_bits);
    if (bits - low_bits == 1) store_slice<1>(high, quads, low_bits);
  }
};

}  // namespace arc
