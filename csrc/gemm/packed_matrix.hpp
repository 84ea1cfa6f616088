// The main loop body of a GEMM on packed weights (see formats.hpp). The codes are decoded in
// registers, straight into B fragments, so dequantized weights never reach memory.
#pragma once

#include "gemm/formats.hpp"
#include "gemm/split_k_tiles.hpp"

namespace arc {

// A packed [n, k] weight. C::kGroup values along K share a scale and a zero point.
template <class C>
struct PackedMatrix {
  using T = typename C::T;
  using Scale = typename C::Scale;

  In<u32> packed;    // the padding has zero weights or zero scales
  In<Scale> scales;  // [n / kTileColumns, groups, kTileColumns]
  In<u8> zeros;      // as the scales, or null
  int scale_coding;  // only BlockMatrix reads it

  using W = typename Choose<C::kBits == 16, T, WeightOperand<T>>::Type;
  using Format = typename C::template Format<W>;
  using OutputBlock = SplitKTiles<C>;
  using Tile = Accumulator<OutputBlock::kTileRows>;
  static constexpr int kRowTiles = OutputBlock::kRowTiles;
  static constexpr int kKTileGroups = kKTileSize / C::kGroup;
  static constexpr bool kScaled = Format::kBits < 16;
  static constexpr bool kDirect = !kScaled && C::kRows > 1;  // no scale or factor to apply

  // One K tile of each of the work-group's column tiles, with its scales and zero points.
  struct LoadedKTile {
    KTile<Format> codes[C::kTiles];
    Scale scales[C::kTiles][kKTileGroups][kLaneColumns];
    u32 zeros[C::kTiles][kKTileGroups][kLaneColumns];
  };

  XE_FN u32 scale_bytes() const { return kKTileGroups * kTileColumns * sizeof(Scale); }

  XE_FN void load(LoadedKTile& weights, int first_tile, int k_tiles, int k_tile) const {
    XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
      const u32 index = (first_tile + t) * k_tiles + k_tile;
      weights.codes[t].load(packed + u64(index) * KTile<Format>::kWords);
    }
    XE_UNROLL for (int t = 0; t < (kScaled ? C::kTiles : 0); ++t) {
      const u32 first = ((first_tile + t) * k_tiles + k_tile) * (kKTileGroups * kTileColumns);
      XE_UNROLL for (int g = 0; g < kKTileGroups; ++g) {
        XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
          const u64 index = u64(first + column_of(c)) + g * kTileColumns;
          weights.scales[t][g][c] = scales[index];
          weights.zeros[t][g][c] = zero_point_of<Format>(zeros, index);
        }
      }
    }
  }

  // A B fragment of ones. Multiplying by it sums each row of activations.
  static XE_FN FragmentB<W> ones() {
    PackedB pairs;
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
      XE_UNROLL for (int r = 0; r < kLaneRows; ++r) {
        pairs.pair[c][r] = kSame<W, f16> ? 0x3c003c00 : 0x3f803f80;
      }
    }
    return to_fragment_b<W>(pairs);
  }

  // Multiplies the block's rows of x [rows, k] by K tile `k_tile` and adds `factor` times the
  // result to `acc`. Each quantization group is accumulated apart and then scaled. `factor` must be
  // 1 unless C::kRows is 1.
  XE_FN void multiply(Tile (&acc)[kRowTiles][C::kTiles], const LoadedKTile& weights,
                      const OutputBlock& out_block, In<T> x, int k, int k_tile,
                      f32 factor = 1.f) const {
    XE_UNROLL for (int g = 0; g < kKTileGroups; ++g) {
      Tile group_acc[kRowTiles][C::kTiles] = {}, x_sums[kRowTiles] = {};
      XE_UNROLL for (int chunk = g * C::kGroup / 32; chunk < (g + 1) * C::kGroup / 32; ++chunk) {
        // Past the end of K the weights are zero, so the load is clamped instead of masked.
        FragmentA<T, OutputBlock::kTileRows> a[kRowTiles][2];
        out_block.load(a, x, k, min(k_tile * kKTileSize + 32 * chunk, k - 32));
        XE_UNROLL for (int half = 0; half < 2; ++half) {
          XE_UNROLL for (int i = 0; i < C::kTiles * Format::kPlanes; ++i) {
            const int t = i % C::kTiles, plane = i / C::kTiles;
            const auto b = to_fragment_b<W>(weights.codes[t].decode(2 * chunk + half, plane));
            XE_UNROLL for (int m = 0; m < kRowTiles; ++m) {
              multiply_add(kDirect ? acc[m][t] : group_acc[m][t], a[m][half], b);
            }
          }
          if constexpr (Format::kOffset != 0) {
            XE_UNROLL for (int m = 0; m < kRowTiles; ++m) {
              multiply_add(x_sums[m], a[m][half], ones());
            }
          }
        }
      }
      XE_UNROLL for (int t = 0; t < (kDirect ? 0 : C::kTiles); ++t) {
        XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
          const f32 scale = kScaled ? factor * scale_of(weights.scales[t][g][c]) : factor;
          const f32 zero = kScaled ? Format::kOffset + weights.zeros[t][g][c] : 0;
          XE_UNROLL for (int i = 0; i < kRowTiles * Tile::kCount; ++i) {
            const int m = i / Tile::kCount, r = i % Tile::kCount;
            acc[m][t].value[c][r] +=
                scale * (group_acc[m][t].value[c][r] - zero * x_sums[m].value[c][r]);
          }
        }
      }
    }
  }
};

template <class C>
using MatrixOf = typename Choose<kInBlocks<C>, BlockMatrix<C>, PackedMatrix<C>>::Type;

}  // namespace arc
