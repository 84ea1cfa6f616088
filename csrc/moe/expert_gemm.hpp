// One projection of a mixture's experts. A (token, chosen expert) is a pair.
//
// With kRows of 1, the decode path, a work-group reads just the expert of a pair; or, for the down
// projection, those of all a token's pairs, which it weights and adds. Its sub-groups split K.
//
// Otherwise the rows of x are sorted by expert, and a work-group takes blocks of one expert's rows.
// Its sub-groups split the outputs, so that all but the first find those rows in the core's cache.
#pragma once

#include "gemm/packed_matrix.hpp"

namespace arc {

template <class C>
struct ExpertGemm {
  using T = typename C::T;
  using Scale = typename C::Scale;

  Out<T> out;          // [rows, n], contiguous
  In<T> x;             // [rows or tokens, k], contiguous and 64-byte aligned
  In<u8> records;      // [experts, record_bytes]
  In<u64> addresses;   // [experts], of their records; or null if they are in `records`
  In<T> bias;          // [experts, halves, n] or null
  In<i32> topk_ids;    // one row: [pairs], the experts
  In<f32> weights;     // one row: [pairs], or null
  In<T> addend;        // one row: [rows, n], or null
  In<i32> first_rows;  // grouped: [experts + 1]
  i64 record_bytes;
  i32 words_offset;  // of this projection's parts within a record
  i32 scales_offset;
  i32 zeros_offset;  // negative for none
  i32 half_tiles;
  i32 n;
  i32 k;              // a multiple of 32
  i32 pairs_per_row;  // one row: of out
  i32 pairs_per_x;    // one row: that share a row of x
  i32 row_splits;     // grouped: work-groups that share an expert's rows
  i32 activation;
  f32 addend_scale;

  using Matrix = PackedMatrix<C>;
  using Frame = SplitKTiles<C>;
  using Tiles = typename Matrix::Tile[Frame::kRowTiles][C::kTiles];
  static constexpr int kHandedOver = sizeof(Tiles) / 4 * kSubgroupSize;  // from up to gate
  static constexpr int kLocalBytes =
      C::kRows == 1 ? Frame::kLocalBytes : C::kMaxSplits / 2 * kHandedOver * 4;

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

  XE_FN void one_row(const SplitK& split, int row, int block, Local<u8> local) const {
    const Frame frame(split, block, half_tiles, 0, 1);
    const u32 k_tiles = ceil_div(k, kKTileSize), first_pair = row * pairs_per_row;
    Tiles sums = {};
    // The pairs' slabs are dealt out as if they were one long row.
    u32 k_tile = split.index();
    for (u32 pair = first_pair; pair < first_pair + pairs_per_row; ++pair, k_tile -= k_tiles) {
      if (k_tile >= k_tiles) continue;
      if (topk_ids[pair] < 0) {  // another rank's
        while (k_tile < k_tiles) k_tile += split.count();
        continue;
      }
      const Matrix matrix = matrix_of(topk_ids[pair]);
      const In<T> inputs = x + i64(pair / pairs_per_x) * k;
      const f32 weight = weights ? weights[pair] : 1.f;
      for (; k_tile < k_tiles; k_tile += split.count()) {
        typename Matrix::Weights loaded;
        matrix.load(loaded, frame.weight_tile, k_tiles, k_tile);
        matrix.multiply(sums, loaded, frame, inputs, k, k_tile, weight);
      }
    }
    frame.gather(sums, local, n, [&](int, int output, Local<f32> parts) {
      const auto total = [&](int half) {
        f32 sum = split.total<f32>(parts, Frame::kPartCount, half);
        for (u32 pair = first_pair; bias && pair < first_pair + pairs_per_row; ++pair) {
          if (topk_ids[pair] >= 0) {
            sum +=
                (weights ? weights[pair] : 1.f) * bias_at(split, topk_ids[pair], half * n + output);
          }
        }
        return sum;
      };
      f32 value = split.gated ? gate(total(0), total(1), activation) : total(0);
      const i64 at = i64(row) * n + output;
      if (addend) value += addend_scale * to_float(addend[at]);
      out[at] = from_float<T>(value);
    });
  }

  // Calls visit(sum, row, output, place), where each sum of a sub-group has its own place.
  template <class Visit>
  static XE_FN void for_each(Tiles& sums, const Frame& frame, Visit visit) {
    constexpr int count = Matrix::Tile::kCount;
    XE_UNROLL for (int m = 0; m < Frame::kRowTiles; ++m) {
      XE_UNROLL for (int i = 0; i < C::kTiles * kLaneColumns * count; ++i) {
        const int t = i / (kLaneColumns * count), c = i / count % kLaneColumns, r = i % count;
        visit(sums[m][t].value[c][r], frame.first_row + 8 * m + row_of(r),
              (frame.first_tile + t) * kTileColumns + column_of(c),
              (m * C::kTiles * kLaneColumns * count + i) * kSubgroupSize + lane());
      }
    }
  }

  XE_FN void grouped(const SplitK& split, int expert, int part, int block, Local<u8> local) const {
    const bool live = block * Frame::kOutputs < n;
    const int k_tiles = live ? ceil_div(k, kKTileSize) : 0, end = first_rows[expert + 1];
    const auto ups = reinterpret_cast<Local<f32>>(local) + split.index() * kHandedOver;
    for (int first = first_rows[expert] + part * C::kRows; first < end;
         first += row_splits * C::kRows) {
      const Frame frame(split, block, half_tiles, first, min(first + C::kRows, end));
      const Matrix matrix = matrix_of(expert);
      Tiles sums = {};
      for (int k_tile = 0; k_tile < k_tiles; ++k_tile) {
        typename Matrix::Weights loaded;
        matrix.load(loaded, frame.weight_tile, k_tiles, k_tile);
        matrix.multiply(sums, loaded, frame, x, k, k_tile);
      }
      if (bias && live) {
        for_each(sums, frame, [&](f32& sum, int, int output, int) {
          sum += bias_at(split, expert, split.half() * n + output);
        });
      }
      if (split.gated) {
        if (split.half()) {
          for_each(sums, frame, [&](f32 sum, int, int, int place) { ups[place] = sum; });
        }
        barrier();
        if (!split.half()) {
          for_each(sums, frame,
                   [&](f32& sum, int, int, int place) { sum = gate(sum, ups[place], activation); });
        }
        barrier();
      }
      if (split.half() || !live) continue;
      for_each(sums, frame, [&](f32 sum, int row, int output, int) {
        if (row < frame.end_row) out[i64(row) * n + output] = from_float<T>(sum);
      });
    }
  }

  XE_FN void run(Local<u8> local) const {
    const SplitK split(activation);
    const u32 blocks = ceil_div(n, Frame::kOutputs), id = group_id();
    if constexpr (C::kRows == 1) {
      one_row(split, id / blocks, id % blocks, local);
    } else {
      // The parts of an expert's rows vary fastest, so that they find its weights in the cache.
      const u32 unit = id / row_splits, groups = ceil_div(blocks, split.count());
      grouped(split, unit / groups, id - unit * row_splits,
              unit % groups * split.count() + split.index(), local);
    }
  }
};

}  // namespace arc
