// x * weight^T for decode-sized x and quantized weights. With one row it is a GEMV, with more a
// skinny GEMM.
#pragma once

#include "gemm/packed_matrix.hpp"

namespace arc {

template <class C>
struct QuantizedGemv {
  using T = typename C::T;
  using Scale = typename C::Scale;

  Out<T> out;      // [rows, n], contiguous
  In<T> x;         // [rows, k], contiguous and 64-byte aligned
  In<u32> packed;  // see packed_matrix.hpp
  In<Scale> scales;
  In<u8> zeros;  // or null
  In<T> bias;    // [n] or null
  i32 rows;
  i32 n;
  i32 k;  // a multiple of 32
  i32 row_blocks;
  i32 activation;  // see split_depth.hpp

  using Matrix = PackedMatrix<C>;
  using Frame = SplitKTiles<C>;
  static constexpr int kLocalBytes = Frame::kLocalBytes;

  XE_FN void run(Local<u8> local) const {
    const Frame frame(rows, row_blocks, n, activation);
    const int k_tiles = ceil_div(k, kKTileSize);
    const Matrix matrix{packed, scales, zeros};
    typename Matrix::Tile sums[Frame::kRowTiles][C::kTiles] = {};
    // Loading a round ahead doubles the weights' registers, but keeps memory busy during the
    // products, and keeps the compiler from delaying each load until its first use.
    typename Matrix::Weights next;
    if constexpr (C::kAhead) {
      matrix.load(next, frame.weight_tile, k_tiles, min(frame.split.index(), k_tiles - 1));
    }
    for (int k_tile = frame.split.index(); k_tile < k_tiles; k_tile += frame.split.count()) {
      if constexpr (!C::kAhead) matrix.load(next, frame.weight_tile, k_tiles, k_tile);
      const auto weights = next;
      if (C::kAhead && k_tile + frame.split.count() < k_tiles) {
        matrix.load(next, frame.weight_tile, k_tiles, k_tile + frame.split.count());
      }
      matrix.multiply(sums, weights, frame, x, k, k_tile);
    }
    frame.template finish<T>(sums, local, out, n, [&](int, int output, f32 sum) {
      return with_bias<T>(sum, bias, output);
    });
  }
};

}  // namespace arc
