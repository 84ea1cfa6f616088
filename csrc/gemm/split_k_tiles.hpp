// The block of the output that a work-group computes in a decode-sized GEMM on matrix tiles:
// C::kTiles tiles of output channels for at most C::kRows rows of x. The sub-groups split K, a K
// tile at a time.
#pragma once

#include <xe/prefetch.hpp>

#include "gemm/split_k.hpp"

namespace arc {

template <class C>
struct SplitKTiles {
  static constexpr int kTileRows = xe::min(C::kRows, 8);
  static constexpr int kRowTiles = C::kRows / kTileRows;
  static constexpr int kOutputs = C::kTiles * kTileColumns;
  static constexpr int kPartialCount = kTileRows * kOutputs;
  static constexpr int kLocalBytes = C::kMaxSplits * kPartialCount * 4;

  SplitK split;
  int first_tile, first_row, end_row;
  int weight_tile;  // this sub-group's first column tile of the weight

  // Finds the block from the work-group's number. Row blocks are equally tall and vary fastest, so
  // that work-groups that need the same weights run together and share them in the cache. With an
  // activation, n must be a multiple of kOutputs.
  XE_FN SplitKTiles(u32 group, int rows, u32 row_blocks, u32 n, int activation)
      : split(activation) {
    if constexpr (C::kRows == 1) rows = row_blocks = 1;  // which saves the divisions
    const u32 block = group / row_blocks;
    const int height = ceil_div(rows, row_blocks);
    first_tile = block * C::kTiles;
    weight_tile = first_tile + split.half() * (n / kTileColumns);
    first_row = (group - block * row_blocks) * height;
    end_row = min(first_row + height, rows);
  }

  // Takes a block that the caller chose. The up projection starts `half_tiles` column tiles after
  // the gate.
  XE_FN SplitKTiles(SplitK split, int block, int half_tiles, int first_row, int end_row)
      : split(split),
        first_tile(block * C::kTiles),
        first_row(first_row),
        end_row(end_row),
        weight_tile(first_tile + split.half() * half_tiles) {}

  // Loads the A fragments of two steps: 32 values from column `k_offset` of each row of x
  // [rows, k]. Rows past the end of the block hold no meaning and are not stored.
  template <class T>
  XE_FN void load(FragmentA<T, kTileRows> (&a)[kRowTiles][2], In<T> x, int k, int k_offset) const {
    XE_UNROLL for (int m = 0; m < kRowTiles; ++m) {
      const int row = min(first_row + 8 * m, end_row - 1);
      load_fragment_a(a[m], x + i64(row) * k, k, end_row - row, k_offset);
    }
  }

  // Says where the sub-group's column tiles start in a weight of `k_tiles` K tiles each.
  XE_FN void find_tiles(u32 (&first)[C::kTiles], int k_tiles) const {
    XE_UNROLL for (int t = 0; t < C::kTiles; ++t) first[t] = (weight_tile + t) * k_tiles;
  }

  // Asks for kBytes of each row of x [rows, pitch bytes], from byte `first` on. Their loads wait
  // for each other, so after a miss in L1 each would take a trip to L2 of its own.
  template <int kBytes>
  XE_FN void prefetch(In<void> x, u32 pitch, u32 first) const {
    constexpr u32 kLines = kBytes / kLineBytes;
    const u32 along = min(first + u32(lane()) % kLines * kLineBytes, pitch - 4);
    XE_UNROLL for (int top = 0; top < C::kRows; top += kSubgroupSize / kLines) {
      const int row = min<int>(first_row + top + u32(lane()) / kLines, end_row - 1);
      prefetch_line_near(static_cast<In<u8>>(x) + u64(row) * pitch + along);
    }
  }

  // Reduces the splits and stores the block in out [rows, n]. `epilogue(row, weight row, sum)`
  // applies the scales and the bias.
  template <class T, class V, class Epilogue>
  XE_FN void reduce_and_store(const Accumulator<kTileRows, V> (&acc)[kRowTiles][C::kTiles],
                              Local<u8> local, Out<T> out, int n, Epilogue epilogue) const {
    reduce(acc, local, n, [&](bool live, int row, int output, Local<V> partials) {
      if (!live) return;
      const auto in_row = [&](int at, V sum) { return epilogue(row, at, sum); };
      out[i64(row) * n + output] =
          from_float<T>(split.result<V>(partials, kPartialCount, output, n, in_row));
    });
  }

  // Multiplies each row by its factor, which any thread has left in SLM. That memory is free again
  // on return, so it may be the one that reduce() uses: SLM is allotted in powers of two.
  XE_FN void scale_rows(Accumulator<kTileRows> (&acc)[kRowTiles][C::kTiles],
                        Local<f32> factors) const {
    barrier();
    XE_UNROLL for (int m = 0; m < kRowTiles; ++m) {
      XE_UNROLL for (int r = 0; r < Accumulator<kTileRows>::kCount; ++r) {
        const f32 factor = factors[min(8 * m + row_of(r), C::kRows - 1)];
        XE_UNROLL for (int i = 0; i < C::kTiles * kLaneColumns; ++i) {
          acc[m][i / kLaneColumns].value[i % kLaneColumns][r] *= factor;
        }
      }
    }
    barrier();
  }

  // Returns the output channel of the first element that reduce() gives to this thread.
  XE_FN int own_output() const { return first_tile * kTileColumns + u32(thread_id()) % kOutputs; }

  // Exchanges the accumulators through SLM, and calls visit(live, row, output, partials) in one
  // thread for each element of the block. Sub-group s's sum is partials[s * kPartialCount]. Whole
  // sub-groups make each call, so some lanes get an element that is not `live`.
  template <class V, class Visit>
  XE_FN void reduce(const Accumulator<kTileRows, V> (&acc)[kRowTiles][C::kTiles], Local<u8> local,
                    int n, Visit visit) const {
    const auto partials = reinterpret_cast<Local<V>>(local);
    const auto own_partials = partials + subgroup_id() * kPartialCount;
    XE_UNROLL for (int m = 0; m < kRowTiles; ++m) {
      if (first_row + 8 * m >= end_row) break;
      if (m > 0) barrier();
      XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
        XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
          XE_UNROLL for (int r = 0; r < (Accumulator<kTileRows, V>::kCount); ++r) {
            if (row_of(r) >= kTileRows) continue;
            own_partials[row_of(r) * kOutputs + t * kTileColumns + column_of(c)] =
                acc[m][t].value[c][r];
          }
        }
      }
      barrier();
      _Pragma("unroll 1") for (u32 i = thread_id(); i - lane() < kPartialCount;
                               i += thread_count()) {
        const int row = first_row + 8 * m + i / kOutputs;
        const int output = first_tile * kTileColumns + i % kOutputs;
        visit(i < kPartialCount && row < end_row && output < n, row, output, partials + i);
      }
    }
  }
};

}  // namespace arc
