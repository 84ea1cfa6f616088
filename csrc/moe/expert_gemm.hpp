// The GEMMs of MoE experts. A pair is a token with one of its top_k experts. A record is the block
// of bytes that holds all the packed weights, scales and zero points of one expert.
#pragma once

#include "gemm/packed_matrix.hpp"

namespace arc {

// Computes one projection of the experts: gate and up with their activation, or down.
//
// It is a grouped GEMM on rows that are sorted by expert. A work-group takes blocks of one expert's
// rows. Its sub-groups split the output channels, so that all but the first find those rows in the
// core's cache.
template <class C>
struct ExpertGemm {
  using T = typename C::T;
  using Scale = typename C::Scale;

  Out<T> out;          // [rows, n], contiguous
  In<T> x;             // [rows, k], contiguous and 64-byte aligned
  In<u8> records;      // [experts, record_bytes]
  In<u64> addresses;   // [experts], of their records; or null if they are in `records`
  In<T> bias;          // [experts, halves, n] or null
  In<i32> first_rows;  // [experts + 1], from SortByExpert
  i64 record_bytes;
  i32 words_offset;  // in bytes within a record, like the next two
  i32 scales_offset;
  i32 zeros_offset;  // negative for none
  i32 half_tiles;    // column tiles from the gate to the up projection
  i32 n;
  i32 k;           // a multiple of 32
  i32 row_splits;  // work-groups that share an expert's rows
  i32 activation;  // see split_k.hpp

  using Matrix = PackedMatrix<C>;
  using OutputBlock = SplitKTiles<C>;
  using Accumulators = typename Matrix::Tile[OutputBlock::kRowTiles][C::kTiles];
  static constexpr int kExchangeFloats = sizeof(Accumulators) / 4 * kSubgroupSize;  // per sub-group
  static constexpr int kLocalBytes = C::kMaxSplits / 2 * kExchangeFloats * 4;

  XE_FN Matrix matrix_of(int expert) const {
    const In<u8> record =
        addresses ? reinterpret_cast<In<u8>>(addresses[expert]) : records + expert * record_bytes;
    return {reinterpret_cast<In<u32>>(record + words_offset),
            reinterpret_cast<In<Scale>>(record + scales_offset),
            zeros_offset < 0 ? In<u8>() : record + zeros_offset};
  }

  XE_FN f32 bias_at(const SplitK& split, int expert, int index) const {
    return to_float(bias[(expert << split.gated) * n + index]);
  }

  // Calls visit(sum, row, output, index) for each element of the accumulators. `index` is unique
  // within the sub-group, and addresses the exchange through SLM.
  template <class Visit>
  static XE_FN void for_each(Accumulators& acc, const OutputBlock& out_block, Visit visit) {
    constexpr int count = Matrix::Tile::kCount;
    XE_UNROLL for (int m = 0; m < OutputBlock::kRowTiles; ++m) {
      XE_UNROLL for (int i = 0; i < C::kTiles * kLaneColumns * count; ++i) {
        const int t = i / (kLaneColumns * count), c = i / count % kLaneColumns, r = i % count;
        visit(acc[m][t].value[c][r], out_block.first_row + 8 * m + row_of(r),
              (out_block.first_tile + t) * kTileColumns + column_of(c),
              (m * C::kTiles * kLaneColumns * count + i) * kSubgroupSize + lane());
      }
    }
  }

  XE_FN void run_grouped(const SplitK& split, int expert, int row_split, int block,
                         Local<u8> local) const {
    const bool live = block * OutputBlock::kOutputs < n;
    const int k_tiles = live ? ceil_div(k, kKTileSize) : 0, end = first_rows[expert + 1];
    const auto up_sums = reinterpret_cast<Local<f32>>(local) + split.index() * kExchangeFloats;
    for (int first = first_rows[expert] + row_split * C::kRows; first < end;
         first += row_splits * C::kRows) {
      const OutputBlock out_block(split, block, half_tiles, first, min(first + C::kRows, end));
      const Matrix matrix = matrix_of(expert);
      Accumulators acc = {};
      for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
        typename Matrix::LoadedKTile loaded;
        matrix.load(loaded, out_block.weight_tile, k_tiles, k_tile);
        matrix.multiply(acc, loaded, out_block, x, k, k_tile);
      }
      if (bias && live) {
        for_each(acc, out_block, [&](f32& sum, int, int output, int) {
          sum += bias_at(split, expert, split.half() * n + output);
        });
      }
      // The sub-groups of the up projection hand their sums to those of the gate through SLM.
      if (split.gated) {
        if (split.half()) {
          for_each(acc, out_block, [&](f32 sum, int, int, int index) { up_sums[index] = sum; });
        }
        barrier();
        if (!split.half()) {
          for_each(acc, out_block, [&](f32& sum, int, int, int index) {
            sum = gate(sum, up_sums[index], activation);
          });
        }
        barrier();
      }
      if (split.half() || !live) continue;
      for_each(acc, out_block, [&](f32 sum, int row, int output, int) {
        if (row < out_block.end_row) out[i64(row) * n + output] = from_float<T>(sum);
      });
    }
  }

  XE_FN void run(Local<u8> local) const {
    const SplitK split(activation);
    const u32 blocks = ceil_div(n, OutputBlock::kOutputs), id = group_id();
    // The splits of an expert's rows vary fastest, so that they share its weights in the cache.
    const u32 unit = id / row_splits, groups = ceil_div(blocks, split.count());
    run_grouped(split, unit / groups, id - unit * row_splits,
                unit % groups * split.count() + split.index(), local);
  }
};

}  // namespace arc
