// The GEMM of a decode-sized batch with quantized weights. With one row it is a GEMV.
#pragma once

#include "gemm/packed_matrix.hpp"

namespace arc {

// Computes out = x weight^T + bias, optionally followed by a gated activation. Each work-group
// computes one block of the output, and its sub-groups split K (see split_k_tiles.hpp).
template <class C>
struct QuantizedGemv {
  using T = typename C::T;
  using Scale = typename C::Scale;

  Out<T> out;        // [rows, n], contiguous
  In<T> x;           // [rows, k], contiguous and 64-byte aligned
  In<u32> packed;    // [n / kTileColumns, k / 128, K tile]; see formats.hpp
  In<Scale> scales;  // [n / kTileColumns, groups, kTileColumns]
  In<u8> zeros;      // as the scales, or null
  In<T> bias;        // [n] or null
  i32 rows;
  i32 n;
  i32 k;           // a multiple of 32
  i32 row_blocks;  // work-groups that share the rows
  i32 activation;  // see split_k.hpp

  using Matrix = PackedMatrix<C>;
  using OutputBlock = SplitKTiles<C>;
  static constexpr int kLocalBytes = OutputBlock::kLocalBytes;

  XE_FN void run(Local<u8> local) const {
    const OutputBlock out_block(rows, row_blocks, n, activation);
    const int k_tiles = ceil_div(k, kKTileSize);
    const Matrix matrix{packed, scales, zeros};
    typename Matrix::Tile acc[OutputBlock::kRowTiles][C::kTiles] = {};
    // With kAhead, the next K tile is prefetched. That doubles the weights' registers, but keeps
    // memory busy during the multiplications, and stops the compiler from delaying each load until
    // its first use.
    typename Matrix::LoadedKTile next;
    if constexpr (C::kAhead) {
      matrix.load(next, out_block.weight_tile, k_tiles, min(out_block.split.index(), k_tiles - 1));
    }
    for (int k_tile = out_block.split.index(); k_tile < k_tiles;
         k_tile += out_block.split.count()) {
      if constexpr (!C::kAhead) matrix.load(next, out_block.weight_tile, k_tiles, k_tile);
      const auto weights = next;
      if (C::kAhead && k_tile + out_block.split.count() < k_tiles) {
        matrix.load(next, out_block.weight_tile, k_tiles, k_tile + out_block.split.count());
      }
      matrix.multiply(acc, weights, out_block, x, k, k_tile);
    }
    out_block.template reduce_and_store<T>(acc, local, out, n, [&](int, int output, f32 sum) {
      return with_bias<T>(sum, bias, output);
    });
  }
};

}  // namespace arc
