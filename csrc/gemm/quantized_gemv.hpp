// The GEMM of a decode-sized batch with quantized weights. With one row it is a GEMV.
#pragma once

#include "gemm/dense_gemv.hpp"
#include "gemm/packed_matrix.hpp"
#include "gemm/prefetch.hpp"

namespace arc {

// Computes out = x weight^T + bias, optionally followed by a gated activation. Each work-group
// computes one block of the output, and its sub-groups split K (see split_k_tiles.hpp).
//
// With C::kFused it can be on either side of a deferred RMSNorm, and its first work-groups may
// compute a side projection, a small GEMV of the same x with 16-bit weights.
template <class C>
struct QuantizedGemv {
  using T = typename C::T;
  using Scale = typename C::Scale;

  Out<T> out;        // [rows, n], with rows that are n + out_gap apart
  In<T> x;           // [rows, k], contiguous and 64-byte aligned
  In<u32> packed;    // [n / kTileColumns, k / 128, K tile]; see formats.hpp
  In<Scale> scales;  // [n / kTileColumns, groups, kTileColumns]
  In<u8> zeros;      // as the scales, or null
  In<T> bias;        // [n] or null
  In<f32> squares;   // of the hidden states whose RMSNorm x defers, or null; see stage_norm_factors
  In<T> hidden;      // [rows, k], those hidden states, for the side projection
  In<T> residual;    // see NormProducer for this and the next three
  In<T> norm_weight;
  Out<T> scaled_out;
  Out<f32> squares_out;
  Out<T> side_out;    // [rows, side_n], contiguous
  In<T> side_weight;  // [side_n, k], contiguous
  i32 rows;
  i32 n;
  i32 out_gap;       // 0 with a residual
  i32 k;             // a multiple of 32
  i32 row_blocks;    // work-groups that share the rows
  i32 activation;    // see split_k.hpp
  i32 scale_coding;  // of a block format; see block_scales.hpp
  i32 side_n;
  i32 side_groups;
  i32 square_count;
  i32 squares_pitch;  // see NormProducer for this and the next two
  f32 weight_scale;
  f32 weight_shift;
  f32 norm_gain;  // of the deferred norm of x, like the next
  f32 epsilon;

  using Matrix = MatrixOf<C>;
  using OutputBlock = SplitKTiles<C>;
  // One row's factor has SLM of its own, which saves the two barriers of scale_rows().
  static constexpr bool kOneFactor = C::kFused && C::kRows == 1;
  static constexpr int kLocalBytes = OutputBlock::kLocalBytes + 4 * kOneFactor;

  struct SideConfig {
    using T = typename C::T;
    static constexpr int kRows = C::kSideRows, kOutputs = C::kSideOutputs;
    static constexpr int kMaxSplits = C::kMaxSplits;
  };
  using Side = DenseGemv<SideConfig>;
  static_assert(Side::kLocalBytes <= kLocalBytes);

  XE_FN void run(Local<u8> local) const {
    if constexpr (C::kFused) {
      if (group_id() < side_groups) return Side::side_of(*this).multiply(local, group_id());
    }
    const OutputBlock out_block(group_id() - side_groups, rows, row_blocks, n, activation);
    const NormProducer<QuantizedGemv, OutputBlock::kOutputs> producer{*this};
    const auto factors =
        reinterpret_cast<Local<f32>>(local + kOneFactor * OutputBlock::kLocalBytes);
    // One row is over so soon that the latency of its epilogue's loads would show.
    // The smallest groups leave no registers for them on Meteor Lake.
    constexpr bool kLoadsEarly = C::kFused && C::kRows == 1 && C::kGroup > 32;
    const auto early = producer.load(
        out_block.first_row,
        kLoadsEarly && thread_id() < OutputBlock::kOutputs ? out_block.own_output() : n);
    const int k_tiles = ceil_div(k, kKTileSize);
    const Matrix matrix{packed, scales, zeros, scale_coding};
    typename Matrix::Tile acc[OutputBlock::kRowTiles][C::kTiles] = {};
    // With kAhead, the next K tile is prefetched. That doubles the weights' registers, but keeps
    // memory busy during the multiplications, and stops the compiler from delaying each load until
    // its first use.
    const int first = out_block.split.index(), stride = out_block.split.count();
    typename Matrix::LoadedKTile next;
    if constexpr (C::kAhead) {
      matrix.load(next, out_block.weight_tile, k_tiles, min(first, k_tiles - 1));
    }
    u32 first_tiles[C::kTiles];
    out_block.find_tiles(first_tiles, k_tiles);
    const WeightPrefetcher<C, kKTileSize> prefetcher(matrix, first_tiles);
    const auto prefetch = [&](int k_tile) {
      out_block.template prefetch<2 * kKTileSize>(x, 2 * k, 2 * kKTileSize * k_tile);
      prefetcher.prefetch(k_tile);
    };
    if constexpr (C::kPrefetch) prefetch(min(first, k_tiles - 1));
    if (C::kFused && squares) {
      stage_norm_factors<C::kRows == 1 ? kSubgroupSize : 8>(
          *this, factors, out_block.first_row, out_block.end_row - out_block.first_row);
    }
    for (int k_tile = first; k_tile < k_tiles; k_tile += stride) {
      if (C::kPrefetch && k_tile + stride < k_tiles) prefetch(k_tile + stride);
      if constexpr (!C::kAhead) matrix.load(next, out_block.weight_tile, k_tiles, k_tile);
      const auto weights = next;
      if (C::kAhead && k_tile + stride < k_tiles) {
        matrix.load(next, out_block.weight_tile, k_tiles, k_tile + stride);
      }
      matrix.multiply(acc, weights, out_block, x, k, k_tile);
    }
    if (C::kFused && !kOneFactor && squares) out_block.scale_rows(acc, factors);
    out_block.reduce(acc, local, n, [&](bool live, int row, int output, Local<f32> partials) {
      f32 value = 0.f;
      if (live) {
        const f32 factor = kOneFactor && squares ? *factors : 1.f;
        const auto epilogue = [&](int at, f32 sum) { return with_bias<T>(factor * sum, bias, at); };
        value = out_block.split.template result<f32>(partials, OutputBlock::kPartialCount, output,
                                                     n, epilogue);
      }
      if constexpr (C::kFused) {
        const bool is_early = kLoadsEarly && output == out_block.own_output();
        producer.store(live, row, output + row * out_gap, value,
                       is_early ? early : producer.load(row, live ? output : n));
      } else if (live) {
        out[i64(row) * (n + out_gap) + output] = from_float<T>(value);
      }
    });
  }
};

}  // namespace arc
