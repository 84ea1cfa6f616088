// x * weight^T for decode-sized x and quantized weights, which are decoded in registers straight
// into the tile's Columns operand. With one row it is a GEMV, with more a skinny GEMM.
#pragma once

#include "gemm/formats.hpp"
#include "gemm/split_tiles.hpp"

namespace arc {

template <class C>
struct QuantizedGemv {
  using T = typename C::T;
  using Scale = typename C::Scale;

  Out<T> out;      // [rows, n], contiguous
  In<T> x;         // [rows, k], contiguous and 64-byte aligned
  In<u32> packed;  // see formats.hpp; padding has zero weights or zero scales
  In<Scale> scales;
  In<u8> zeros;  // or null
  In<T> bias;    // [n] or null
  i32 rows;
  i32 n;
  i32 k;  // a multiple of 32
  i32 row_blocks;
  i32 activation;  // see split_depth.hpp

  using W = WeightOperand<T>;
  using Format = typename C::template Format<W>;
  using Frame = SplitTiles<C>;
  using Tile = Sums<Frame::kTileRows>;
  static constexpr int kRowTiles = Frame::kRowTiles;
  static constexpr int kSlabGroups = kSlabDepth / C::kGroup;
  static constexpr int kLocalBytes = Frame::kLocalBytes;

  // One slab of each of the work-group's tiles.
  struct Weights {
    Slab<Format> codes[C::kTiles];
    Scale scales[C::kTiles][kSlabGroups][kLaneColumns];
    u32 zeros[C::kTiles][kSlabGroups][kLaneColumns];
  };

  XE_FN void load(Weights& weights, int first_tile, int slabs, int slab) const {
    XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
      const u32 index = (first_tile + t) * slabs + slab;
      weights.codes[t].load(packed + u64(index) * Slab<Format>::kWords);
    }
    XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
      const u32 first = ((first_tile + t) * slabs + slab) * (kSlabGroups * kTileColumns);
      XE_UNROLL for (int g = 0; g < kSlabGroups; ++g) {
        XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
          const u64 index = u64(first + column_of(c)) + g * kTileColumns;
          weights.scales[t][g][c] = scales[index];
          weights.zeros[t][g][c] = zero_code_of<Format>(zeros, index);
        }
      }
    }
  }

  static XE_FN Columns<W> ones() {
    Pairs pairs;
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
      XE_UNROLL for (int r = 0; r < kLaneRows; ++r) {
        pairs.pair[c][r] = kSame<W, f16> ? 0x3c003c00 : 0x3f803f80;
      }
    }
    return to_columns<W>(pairs);
  }

  XE_FN void multiply(Tile (&sums)[kRowTiles][C::kTiles], const Weights& weights,
                      const Frame& frame, int slab) const {
    XE_UNROLL for (int g = 0; g < kSlabGroups; ++g) {
      Tile raw[kRowTiles][C::kTiles] = {}, x_sums[kRowTiles] = {};
      XE_UNROLL for (int chunk = g * C::kGroup / 32; chunk < (g + 1) * C::kGroup / 32; ++chunk) {
        // Past the end of x the weights count for nothing, so any of its values will do.
        Rows<T, Frame::kTileRows> inputs[kRowTiles][2];
        frame.load(inputs, x, k, min(slab * kSlabDepth + 32 * chunk, k - 32));
        XE_UNROLL for (int half = 0; half < 2; ++half) {
          XE_UNROLL for (int i = 0; i < C::kTiles * Format::kPlanes; ++i) {
            const int t = i % C::kTiles, plane = i / C::kTiles;
            const auto w = to_columns<W>(weights.codes[t].decode(2 * chunk + half, plane));
            XE_UNROLL for (int m = 0; m < kRowTiles; ++m) {
              multiply_add(raw[m][t], inputs[m][half], w);
            }
          }
          if constexpr (Format::kOffset != 0) {
            XE_UNROLL for (int m = 0; m < kRowTiles; ++m) {
              multiply_add(x_sums[m], inputs[m][half], ones());
            }
          }
        }
      }
      XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
        XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
          const f32 scale = scale_of(weights.scales[t][g][c]);
 const f32 zero = Format::kOffset + weights.zeros[t][g][c];
          XE_UNROLL for (int i = 0; i < kRowTiles * Tile::kCount; ++i) {
            const int m = i / Tile::kCount, r = i % Tile::kCount;
            sums[m][t].value[c][r] += scale * (raw[m][t].value[c][r] - zero * x_sums[m].value[c][r]);
          }
        }
      }
    }
  }

  XE_FN void run(Local<u8> local) const {
    const Frame frame(rows, row_blocks, n, activation);
    const int slabs = ceil_div(k, kSlabDepth);
    Tile sums[kRowTiles][C::kTiles] = {};
    // Loading a round ahead doubles the weights' registers, but keeps memory busy during the
    // products, and keeps the compiler from delaying each load until its first use.
    Weights next;
    if constexpr (C::kAhead) load(next, frame.weight_tile, slabs, min(frame.split.index(), slabs - 1));
    for (int slab = frame.split.index(); slab < slabs; slab += frame.split.count()) {
      if constexpr (!C::kAhead) load(next, frame.weight_tile, slabs, slab);
      const Weights weights = next;
      if (C::kAhead && slab + frame.split.count() < slabs) {
        load(next, frame.weight_tile, slabs, slab + frame.split.count());
      }
      multiply(sums, weights, frame, slab);
    }
    frame.template finish<T>(sums, local, out, n, [&](int, int output, f32 sum) { return with_bias<T>(sum, bias, output); });
  }
};

}  // namespace arc
