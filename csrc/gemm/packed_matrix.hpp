// A weight in the layout of formats.hpp, decoded in registers straight into the tile's Columns
// operand.
#pragma once

#include "gemm/formats.hpp"
#include "gemm/split_k_tiles.hpp"

namespace arc {

template <class C>
struct PackedMatrix {
  using T = typename C::T;
  using Scale = typename C::Scale;

  In<u32> packed;  // padding has zero weights or zero scales
  In<Scale> scales;
  In<u8> zeros;  // or null

  using W = typename Choose<C::kBits == 16, T, WeightOperand<T>>::Type;
  using Format = typename C::template Format<W>;
  using Frame = SplitKTiles<C>;
  using Tile = Accumulator<Frame::kTileRows>;
  static constexpr int kRowTiles = Frame::kRowTiles;
  static constexpr int kKTileGroups = kKTileSize / C::kGroup;
  static constexpr bool kScaled = Format::kBits < 16;
  static constexpr bool kDirect = !kScaled && C::kRows > 1;  // nothing scales the sums

  // One slab of each of the work-group's tiles.
  struct Weights {
    KTile<Format> codes[C::kTiles];
    Scale scales[C::kTiles][kKTileGroups][kLaneColumns];
    u32 zeros[C::kTiles][kKTileGroups][kLaneColumns];
  };

  XE_FN void load(Weights& weights, int first_tile, int k_tiles, int k_tile) const {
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
          weights.zeros[t][g][c] = zero_code_of<Format>(zeros, index);
        }
      }
    }
  }

  static XE_FN FragmentB<W> ones() {
    PackedB pairs;
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
      XE_UNROLL for (int r = 0; r < kLaneRows; ++r) {
        pairs.pair[c][r] = kSame<W, f16> ? 0x3c003c00 : 0x3f803f80;
      }
    }
    return to_fragment_b<W>(pairs);
  }

  // Adds `factor` times the product of the slab with the frame's rows of x [rows, k]. Only
  // one row may have a factor.
  XE_FN void multiply(Tile (&sums)[kRowTiles][C::kTiles], const Weights& weights,
                      const Frame& frame, In<T> x, int k, int k_tile, f32 factor = 1.f) const {
    XE_UNROLL for (int g = 0; g < kKTileGroups; ++g) {
      Tile raw[kRowTiles][C::kTiles] = {}, x_sums[kRowTiles] = {};
      XE_UNROLL for (int chunk = g * C::kGroup / 32; chunk < (g + 1) * C::kGroup / 32; ++chunk) {
        // Past the end of x the weights count for nothing, so any of its values will do.
        FragmentA<T, Frame::kTileRows> inputs[kRowTiles][2];
        frame.load(inputs, x, k, min(k_tile * kKTileSize + 32 * chunk, k - 32));
        XE_UNROLL for (int half = 0; half < 2; ++half) {
          XE_UNROLL for (int i = 0; i < C::kTiles * Format::kPlanes; ++i) {
            const int t = i % C::kTiles, plane = i / C::kTiles;
            const auto w = to_fragment_b<W>(weights.codes[t].decode(2 * chunk + half, plane));
            XE_UNROLL for (int m = 0; m < kRowTiles; ++m) {
              multiply_add(kDirect ? sums[m][t] : raw[m][t], inputs[m][half], w);
            }
          }
          if constexpr (Format::kOffset != 0) {
            XE_UNROLL for (int m = 0; m < kRowTiles; ++m) {
              multiply_add(x_sums[m], inputs[m][half], ones());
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
            sums[m][t].value[c][r] +=
                scale * (raw[m][t].value[c][r] - zero * x_sums[m].value[c][r]);
          }
        }
      }
    }
  }
};

}  // namespace arc
