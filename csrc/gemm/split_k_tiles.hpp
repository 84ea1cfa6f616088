// The frame of a decode-sized product on the tile. A work-group takes kTiles tiles of outputs for
// a block of at most kRows rows of x. Its sub-groups split K by slabs.
#pragma once

#include "gemm/split_k.hpp"

namespace arc {

template <class C>
struct SplitKTiles {
  static constexpr int kTileRows = xe::min(C::kRows, 8);
  static constexpr int kRowTiles = C::kRows / kTileRows;
  static constexpr int kOutputs = C::kTiles * kTileColumns;
  static constexpr int kPartCount = kTileRows * kOutputs;
  static constexpr int kLocalBytes = C::kMaxSplits * kPartCount * 4;

  SplitK split;
  int first_tile, first_row, end_row;
  int weight_tile;  // this sub-group's first

  // Row blocks are equally tall and vary fastest, so that they find each other's weights in the
  // cache. With an activation, n is a multiple of kOutputs.
  XE_FN SplitKTiles(int rows, u32 row_blocks, u32 n, int activation) : split(activation) {
    const u32 block = group_id() / row_blocks;
    const int height = ceil_div(rows, row_blocks);
    first_tile = block * C::kTiles;
    weight_tile = first_tile + split.half() * (n / kTileColumns);
    first_row = (group_id() - block * row_blocks) * height;
    end_row = min(first_row + height, rows);
  }

  // For work that is placed otherwise. The up projection starts `half_tiles` after the gate.
  XE_FN SplitKTiles(SplitK split, int block, int half_tiles, int first_row, int end_row)
      : split(split),
        first_tile(block * C::kTiles),
        first_row(first_row),
        end_row(end_row),
        weight_tile(first_tile + split.half() * half_tiles) {}

  // 32 values from column `depth` of each row of x [rows, k]. Rows past the end repeat a live one.
  template <class T>
  XE_FN void load(FragmentA<T, kTileRows> (&inputs)[kRowTiles][2], In<T> x, int k,
                  int depth) const {
    XE_UNROLL for (int m = 0; m < kRowTiles; ++m) {
      const int row = min(first_row + 8 * m, end_row - 1);
      load_fragment_a(inputs[m], x + i64(row) * k, k, end_row - row, depth);
    }
  }

  // Stores the results in out [rows, n]. `complete(row, weight row, sum)` applies scales and bias.
  template <class T, class V, class Complete>
  XE_FN void finish(const Accumulator<kTileRows, V> (&sums)[kRowTiles][C::kTiles], Local<u8> local,
                    Out<T> out, int n, Complete complete) const {
    gather(sums, local, n, [&](int row, int output, Local<V> parts) {
      const auto in_row = [&](int at, V sum) { return complete(row, at, sum); };
      out[i64(row) * n + output] =
          from_float<T>(split.result<V>(parts, kPartCount, output, n, in_row));
    });
  }

  // Calls visit(row, output, parts) once for each result. Sub-group s's sum is parts[s *
  // kPartCount].
  template <class V, class Visit>
  XE_FN void gather(const Accumulator<kTileRows, V> (&sums)[kRowTiles][C::kTiles], Local<u8> local,
                    int n, Visit visit) const {
    const auto parts = reinterpret_cast<Local<V>>(local);
    const auto mine = parts + subgroup_id() * kPartCount;
    XE_UNROLL for (int m = 0; m < kRowTiles; ++m) {
      if (first_row + 8 * m >= end_row) break;
      if (m > 0) barrier();
      XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
        XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
          XE_UNROLL for (int r = 0; r < (Accumulator<kTileRows, V>::kCount); ++r) {
            if (row_of(r) >= kTileRows) continue;
            mine[row_of(r) * kOutputs + t * kTileColumns + column_of(c)] = sums[m][t].value[c][r];
          }
        }
      }
      barrier();
      for (u32 i = thread_id(); i < kPartCount; i += thread_count()) {
        const int row = first_row + 8 * m + i / kOutputs;
        const int output = first_tile * kTileColumns + i % kOutputs;
        if (row >= end_row || output >= n) continue;
        visit(row, output, parts + i);
      }
    }
  }
};

}  // namespace arc
