// How the shared kernels read a weight in a block format. The three structs stand in for
// PackedMatrix, WeightStage and ScaledKTile, and have their interfaces.
#pragma once

#include "gemm/block_formats.hpp"
#include "gemm/split_k_tiles.hpp"
#include "xe/chunk_halves.hpp"

namespace arc {

template <class C>
struct BlockMatrix {
  using T = typename C::T;

  In<u32> packed;
  In<u32> scales;  // see block_scales.hpp
  In<u8> zeros;    // unused
  int scale_coding;

  using W = WeightOperand<T>;
  using Format = typename C::template Format<W>;
  using OutputBlock = SplitKTiles<C>;
  using Tile = Accumulator<OutputBlock::kTileRows>;
  static constexpr int kRowTiles = OutputBlock::kRowTiles;
  static constexpr int kOffset = Format::kOffset + Format::kZero;
  static constexpr bool kSumsX = kOffset != 0 || Format::Scales::kHasBias;

  struct LoadedKTile {
    BlockRun<Format, kKTileSize> tiles[C::kTiles];
  };

  XE_FN void load(LoadedKTile& weights, int first_tile, int k_tiles, int k_tile) const {
    XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
      weights.tiles[t].load_codes(packed, (first_tile + t) * k_tiles + k_tile);
    }
    XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
      weights.tiles[t].load_scales(scales, (first_tile + t) * k_tiles + k_tile, scale_coding);
    }
  }

  static XE_FN FragmentB<W> ones() {
    PackedB pairs;
    XE_UNROLL for (int i = 0; i < kLanePairs; ++i) {
      pairs.pair[i / kLaneRows][i % kLaneRows] = kSame<W, f16> ? 0x3c003c00 : 0x3f803f80;
    }
    return to_fragment_b<W>(pairs);
  }

  // Each group is accumulated apart and then scaled, so no weight is rounded.
  XE_FN void multiply(Tile (&acc)[kRowTiles][C::kTiles], const LoadedKTile& weights,
                      const OutputBlock& out_block, In<T> x, int k, int k_tile,
                      f32 factor = 1.f) const {
    FragmentA<T, OutputBlock::kTileRows> a[kRowTiles][2];
    XE_UNROLL for (int first = 0; first < kKTileSize; first += C::kGroup) {
      // Past the end of K the weights are zero, so the load is clamped instead of masked.
      if (first % 32 == 0) out_block.load(a, x, k, min(k_tile * kKTileSize + first, k - 32));
      Tile sums[kRowTiles][C::kTiles] = {}, x_sums[kRowTiles] = {};
      XE_UNROLL for (int s = 0; s < 2; ++s) {
        const int half = first / 16 % 2;
        if (C::kGroup == 16 && !kStepsMixHalves && s != half) continue;
        const auto rows = [&](int m) {
          return C::kGroup == 16 ? only_half(a[m][s], half) : a[m][s];
        };
        XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
          const auto b = to_fragment_b<W>(weights.tiles[t].unscaled(first / 32 * 2 + s));
          XE_UNROLL for (int m = 0; m < kRowTiles; ++m) multiply_add(sums[m][t], rows(m), b);
        }
        XE_UNROLL for (int m = 0; m < (kSumsX ? kRowTiles : 0); ++m) {
          multiply_add(x_sums[m], rows(m), ones());
        }
      }
      XE_UNROLL for (int i = 0; i < C::kTiles * kLaneColumns; ++i) {
        const int t = i / kLaneColumns, c = i % kLaneColumns;
        const Affine map =
            weights.tiles[t].affine(first, 0, c, scale_coding, factor / Format::kUnit);
        const f32 offset = kOffset * Format::kUnit, per_x = map.bias - offset * map.scale;
        XE_UNROLL for (int j = 0; j < kRowTiles * Tile::kCount; ++j) {
          const int m = j / Tile::kCount, r = j % Tile::kCount;
          const f32 sum = sums[m][t].value[c][r], x_sum = x_sums[m].value[c][r];
          f32& total = acc[m][t].value[c][r];
          if (Format::Scales::kHasBias)
            total = xe::fma(per_x, x_sum, xe::fma(map.scale, sum, total));
          else total = xe::fma(map.scale, kSumsX ? xe::fma(-offset, x_sum, sum) : sum, total);
        }
      }
    }
  }
};

template <class C>
struct BlockStage {
  using T = typename C::T;

  struct Source {
    In<u32> packed;
    In<u32> scales;
    In<u8> zeros;  // unused
    int scale_coding;
    u32 first_stage[C::kTiles];
  };

  BlockRun<typename C::template Format<T>, C::kDepth> tiles[C::kTiles];

  XE_FN void load(const Source& from, int stage) {
    XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
      tiles[t].load_codes(from.packed, from.first_stage[t] + stage);
    }
    XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
      tiles[t].load_scales(from.scales, from.first_stage[t] + stage, from.scale_coding);
    }
  }

  XE_FN FragmentB<T> fragment(const Source& from, int t, int step) const {
    return to_fragment_b<T>(tiles[t].template weights<T>(step, from.scale_coding));
  }
};

template <class C>
struct BlockKTile {
  using T = typename C::T;

  BlockRun<typename C::template Format<T>, kKTileSize> run;
  int scale_coding;

  template <class Kernel>
  XE_FN BlockKTile(const Kernel& from, u32 index) : scale_coding(from.scale_coding) {
    run.load_codes(from.packed, index);
    run.load_scales(from.scales, index, scale_coding);
  }
  XE_FN PackedB weights(int step) const {
    return run.template weights<T, true>(step, scale_coding);
  }
};

}  // namespace arc
