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

// Dequantizes a range of column tiles into a row-major matrix, for GEMMs that are large enough to
// go to torch. Each sub-group decodes one K tile.
template <class C>
struct Dequantize {
  using T = typename C::T;
  using Scale = typename C::Scale;

  Out<T> out;         // [tiles * kTileColumns, k_tiles * 128], contiguous
  In<u32> packed;     // [tiles, k_tiles, K tile], from the first tile wanted
  In<Scale> scales;   // [tiles, groups, kTileColumns]
  In<u8> zeros;       // as the scales, or null
  i32 k_tiles;        // k / 128
  i32 total_k_tiles;  // tiles * k_tiles
  i32 group_shift;    // log2 of the group size

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    using W = WeightOperand<T>;
    using Format = typename C::template Format<W>;
    const u32 index = group_id() * subgroup_count() + subgroup_id(), tile = index / k_tiles;
    if (index >= total_k_tiles) return;
    KTile<Format> k_tile;
    k_tile.load(packed + u64(index) * k_tile.kWords);
    XE_UNROLL for (int chunk = 0; chunk < kKTileSize / 32; ++chunk) {
      const u64 group = (u64(index) * kKTileSize + 32 * chunk) >> group_shift;
      XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
        const f32 scale = scale_of(scales[group * kTileColumns + column_of(c)]);
        const f32 zero =
            Format::kOffset + zero_point_of<Format>(zeros, group * kTileColumns + column_of(c));
        const u64 column = tile * kTileColumns + column_of(c);
        const Out<T> row = out + (column * k_tiles + (index - tile * k_tiles)) * kKTileSize;
        // A lane's pairs of one chunk are adjacent along K, so four of them make one store.
        XE_UNROLL for (int first = 0; first < 2 * kLaneRows; first += 4) {
          f32 values[8];
          XE_UNROLL for (int i = 0; i < 4; ++i) {
            const int step = 2 * chunk + (first + i) / kLaneRows, r = (first + i) % kLaneRows;
            f32 low = -zero, high = -zero;
            XE_UNROLL for (int plane = 0; plane < Format::kPlanes; ++plane) {
              const u32 pair = k_tile.decode(step, plane).pair[c][r];
              low += low_of<W>(pair);
              high += high_of<W>(pair);
            }
            values[2 * i] = low * scale;
            values[2 * i + 1] = high * scale;
          }
          store_floats(row + k_tile.k_offset_of(2 * chunk + first / kLaneRows, first % kLaneRows),
                       values);
        }
      }
    }
  }
};

}  // namespace arc
