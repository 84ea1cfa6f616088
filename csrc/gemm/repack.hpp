// Kernels that convert weights into and out of the packed layout of formats.hpp.
#pragma once

#include "gemm/formats.hpp"

namespace arc {

// Packs 4-bit or 8-bit codes. Each sub-group writes one K tile.
template <class C>
struct PackWeights {
  Out<u32> packed;    // [n / kTileColumns, k_tiles, K tile]
  In<u8> codes;       // [n, k], one code per byte, padded to whole tiles
  i32 k_tiles;        // k / 128
  i32 total_k_tiles;  // of all column tiles

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    using Codes = KTile<typename C::template Format<bf16>>;
    const u32 index = group_id() * subgroup_count() + subgroup_id(), tile = index / k_tiles;
    if (index >= total_k_tiles) return;
    Codes k_tile = {};
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
      const i64 column = tile * kTileColumns + column_of(c);
      const In<u8> row = codes + (column * k_tiles + (index - tile * k_tiles)) * kKTileSize;
      XE_UNROLL for (int step = 0; step < kKTileSize / 16; ++step) {
        XE_UNROLL for (int r = 0; r < kLaneRows; ++r) {
          const u32 two_codes = *reinterpret_cast<In<u16>>(row + Codes::k_offset_of(step, r));
          k_tile.insert(step, c, r, two_codes & 0xff, two_codes >> 8);
        }
      }
    }
    k_tile.store(packed + i64(index) * Codes::kWords);
  }
};

// Packs unquantized 16-bit weights. Each sub-group writes one K tile.
template <class C>
struct PackPlain {
  Out<u32> packed;    // [n / kTileColumns, k_tiles, K tile]
  In<u32> pairs;      // [n, k / 2] pairs of 16-bit values, padded to whole tiles
  i32 k_tiles;        // k / 128
  i32 total_k_tiles;  // of all column tiles

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    using Layout = KTile<Plain<bf16>>;
    const u32 index = group_id() * subgroup_count() + subgroup_id(), tile = index / k_tiles;
    if (index >= total_k_tiles) return;
    for (int step = 0; step < kKTileSize / 16; ++step) {
      XE_UNROLL for (int b = 0; b < Layout::kStepBlocks; ++b) {
        Words words;
        XE_UNROLL for (int i = 0; i < 4; ++i) {
          const i64 column = tile * kTileColumns + column_of((4 * b + i) / kLaneRows);
          const In<u32> row =
              pairs + (column * k_tiles + (index - tile * k_tiles)) * (kKTileSize / 2);
          words.word[i] = row[step / 2 * 16 + chunk_pair_of(step % 2, (4 * b + i) % kLaneRows)];
        }
        store_block(
            packed + i64(index) * Layout::kWords + (step * Layout::kStepBlocks + b) * kBlockWords,
            words);
      }
    }
  }
};

// A lane's part of a K tile, which gives its weights one step at a time, each rounded once to T.
template <class C>
struct ScaledKTile {
  using T = typename C::T;
  using W = WeightOperand<T>;
  using Format = typename C::template Format<W>;

  KTile<Format> codes;
  f32 scales[kKTileSize / 32][kLaneColumns], zeros[kKTileSize / 32][kLaneColumns];

  template <class Kernel>
  XE_FN ScaledKTile(const Kernel& from, u32 index) {
    codes.load(from.packed + u64(index) * codes.kWords);
    XE_UNROLL for (int i = 0; i < kKTileSize / 32 * kLaneColumns; ++i) {
      const int chunk = i / kLaneColumns, c = i % kLaneColumns;
      const u64 group = (u64(index) * kKTileSize + 32 * chunk) >> from.group_shift;
      const u64 at = group * kTileColumns + column_of(c);
      scales[chunk][c] = scale_of(from.scales[at]);
      zeros[chunk][c] = Format::kOffset + zero_point_of<Format>(from.zeros, at);
    }
  }

  XE_FN PackedB weights(int step) const {
    PackedB pairs;
    XE_UNROLL for (int i = 0; i < kLanePairs; ++i) {
      const int c = i / kLaneRows, r = i % kLaneRows;
      f32 low = -zeros[step / 2][c], high = low;
      XE_UNROLL for (int plane = 0; plane < Format::kPlanes; ++plane) {
        const u32 pair = codes.decode(step, plane).pair[c][r];
        low += low_of<W>(pair);
        high += high_of<W>(pair);
      }
      pairs.pair[c][r] = pack_pair<T>(low * scales[step / 2][c], high * scales[step / 2][c]);
    }
    return pairs;
  }
};

// Dequantizes rows of a weight into a row-major matrix: a range of column tiles, for GEMMs that are
// large enough to go to torch, or the rows that `ids` lists, for an embedding. Each sub-group
// decodes one K tile, and for an embedding it stores just one of its columns.
template <class C>
struct Dequantize {
  using T = typename C::T;
  using Scale = typename C::Scale;

  Out<T> out;         // [tiles * kTileColumns or ids, k_tiles * 128], contiguous
  In<u32> packed;     // [tiles, k_tiles, K tile], from the first tile wanted
  In<Scale> scales;   // [tiles, groups, kTileColumns]
  In<u8> zeros;       // as the scales, or null
  In<i32> ids;        // or null
  i32 last_id;        // an id beyond it, or a negative one, reads this row
  i32 k_tiles;        // k / 128
  i32 total_k_tiles;  // k_tiles times the tiles or the ids
  i32 group_shift;    // log2 of the group size
  i32 scale_coding;   // of a block format; see block_scales.hpp

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const u32 index = group_id() * subgroup_count() + subgroup_id(), unit = index / k_tiles;
    if (index >= total_k_tiles) return;
    const u32 id = ids ? min<u32>(ids[unit], last_id) : unit * kTileColumns;
    const u32 along = index - unit * k_tiles;
    const typename Choose<kInBlocks<C>, BlockKTile<C>, ScaledKTile<C>>::Type k_tile(
        *this, id / kTileColumns * k_tiles + along);
    XE_UNROLL for (int step = 0; step < kKTileSize / 16; step += 2) {
      const PackedB steps[2] = {k_tile.weights(step), k_tile.weights(step + 1)};
      XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
        if (ids && column_of(c) != id % kTileColumns) continue;
        const u64 row = ids ? unit : id + column_of(c);
        const Out<T> chunk = out + (row * k_tiles + along) * kKTileSize + 16 * step;
        // A lane's pairs of one chunk are adjacent along K, so four of them make one store.
        XE_UNROLL for (int first = 0; first < 2 * kLaneRows; first += 4) {
          Words words;
          XE_UNROLL for (int i = 0; i < 4; ++i) {
            words.word[i] = steps[(first + i) / kLaneRows].pair[c][(first + i) % kLaneRows];
          }
          store_words(chunk + 2 * chunk_pair_of(first / kLaneRows, first % kLaneRows), words);
        }
      }
    }
  }
};

}  // namespace arc
