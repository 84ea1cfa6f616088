// How the shared kernels read a weight in a block format. The three structs stand in for
// PackedMatrix, WeightStage and ScaledKTile, and have their interfaces.
#pragma once

#include "gemm/block_formats.hpp"
#include "gemm/split_k_tiles.hpp"
#include "xe/affine.hpp"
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
  using Rows = FragmentA<T, OutputBlock::kTileRows>;
  static constexpr int kRowTiles = OutputBlock::kRowTiles, kChunkGroups = 32 / C::kGroup;
  static constexpr f32 kOffset = f32(Format::kOffset + Format::kZero) / Format::kDivisor;
  static constexpr bool kSumsX = kOffset != 0 || Format::Scales::kHasBias;

  struct LoadedKTile {
    BlockSpan<Format, kKTileSize> tiles[C::kTiles];
  };

  XE_FN u32 scale_bytes() const { return scale_words(scale_coding) * kTileColumns * 4; }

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

  // Recurs over the K tile's chunks of 32, since the compiler will not unroll so large a loop.
  template <int kChunk = 0>
  XE_FN void multiply(Tile (&acc)[kRowTiles][C::kTiles], const LoadedKTile& weights,
                      const OutputBlock& out_block, In<T> x, int k, int k_tile,
                      f32 factor = 1.f) const {
    // Past the end of K the weights are zero, so the load is clamped instead of masked.
    Rows a[kRowTiles][2];
    out_block.load(a, x, k, min(k_tile * kKTileSize + 32 * kChunk, k - 32));
    Tile x_sums[kChunkGroups][kRowTiles] = {};
    if constexpr (kSumsX) add_products(x_sums, a, 0, ones()), add_products(x_sums, a, 1, ones());
    XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
      const auto& span = weights.tiles[t];
      const auto codes = span.codes_of(2 * kChunk);
      Tile sums[kChunkGroups][kRowTiles] = {};
      XE_UNROLL for (int i = 0; i < 2 * Format::kPlanes; ++i) {
        const int step = i / Format::kPlanes, plane = i % Format::kPlanes;
        add_products(sums, a, step,
                     to_fragment_b<W>(unscaled<Format>(codes, 2 * kChunk + step, plane)));
      }
      XE_UNROLL for (int i = 0; i < kChunkGroups * kLaneColumns; ++i) {
        const int g = i / kLaneColumns, c = i % kLaneColumns;
        const Affine map =
            span.affine(32 * kChunk + 16 * g, 0, c, scale_coding, factor * Format::kDivisor);
        XE_UNROLL for (int j = 0; j < kRowTiles * Tile::kCount; ++j) {
          const int m = j / Tile::kCount, r = j % Tile::kCount;
          add_scaled(acc[m][t].value[c][r], map, sums[g][m].value[c][r], x_sums[g][m].value[c][r]);
        }
      }
    }
    if constexpr (32 * (kChunk + 1) < kKTileSize) {
      multiply<kChunk + 1>(acc, weights, out_block, x, k, k_tile, factor);
    }
  }

  // Multiplies one step of a chunk. Each group has sums of its own, so that no weight is rounded.
  static XE_FN void add_products(Tile (&sums)[kChunkGroups][kRowTiles],
                                 const Rows (&a)[kRowTiles][2], int step, const FragmentB<W>& b) {
    XE_UNROLL for (int i = 0; i < kChunkGroups * kRowTiles; ++i) {
      const int g = i / kRowTiles, m = i % kRowTiles;
      if (kChunkGroups == 1) multiply_add(sums[g][m], a[m][step], b);
      else if (kStepsMixHalves || g == step) multiply_add(sums[g][m], only_half(a[m][step], g), b);
    }
  }

  // Adds a group's share, given its sums of x times the decoded codes and of x alone.
  static XE_FN void add_scaled(f32& total, Affine map, f32 sum, f32 x_sum) {
    if constexpr (Format::Scales::kHasBias) {
      static_assert(Format::kDivisor == 1);
      total =
          xe::fma(xe::fma(-kOffset, map.scale, map.bias), x_sum, xe::fma(map.scale, sum, total));
    } else {
      total = xe::fma(map.scale, kSumsX ? xe::fma(-kOffset, x_sum, sum) : sum, total);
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

    XE_FN u32 scale_bytes() const { return scale_words(scale_coding) * kTileColumns * 4; }
  };

  using Format = typename C::template Format<T>;
  // Integer codes are decoded a pair at a time if the target can scale such pairs.
  static constexpr bool kInPairs = kSame<T, bf16> && Format::kPlanes == 1 && Format::kOffset > 0;

  BlockSpan<Format, C::kDepth> tiles[C::kTiles];

  XE_FN void load(const Source& from, int stage) {
    XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
      tiles[t].load_codes(from.packed, from.first_stage[t] + stage);
    }
    XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
      tiles[t].load_scales(from.scales, from.first_stage[t] + stage, from.scale_coding);
    }
  }

  XE_FN FragmentB<T> fragment(const Source& from, int t, int step) const {
    if constexpr (kHasAffineFragments) {
      const auto codes = tiles[t].codes_of(step);
      const Affine map = tiles[t].affine_of(step, 0, from.scale_coding,
                                            kInPairs ? Format::kOffset : Format::kValueOffset);
      if constexpr (kInPairs) {
        return affine_fragment<T>(unscaled<Format>(codes, step, 0), map.scale, map.bias);
      } else {
        f32 values[2 * kLaneRows];
        XE_UNROLL for (int i = 0; i < 2 * kLaneRows; ++i) {
          values[i] = Format::value(codes, pair_number(step, 0, i / 2), i % 2);
        }
        return affine_fragment<T>(values, map.scale, map.bias);
      }
    } else {
      return to_fragment_b<T>(tiles[t].template weights<T>(step, from.scale_coding));
    }
  }
};

template <class C>
struct BlockKTile {
  using T = typename C::T;

  BlockSpan<typename C::template Format<T>, kKTileSize> span;
  int scale_coding;

  template <class Kernel>
  XE_FN BlockKTile(const Kernel& from, u32 index) : scale_coding(from.scale_coding) {
    span.load_codes(from.packed, index);
    span.load_scales(from.scales, index, scale_coding);
  }
  XE_FN PackedB weights(int step) const {
    return span.template weights<T, true>(step, scale_coding);
  }
};

}  // namespace arc
