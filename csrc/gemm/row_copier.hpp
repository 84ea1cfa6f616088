// Copies a block's rows of x to SLM for the tiled GEMM, one stage of K at a time.
#pragma once

#include <xe/prefetch.hpp>

namespace arc {
using namespace xe;

// kThreads threads copy kHeight rows, in pieces of eight values. Rows past the end of the block
// repeat its last. Past the end of K the weights are zero, so there too a load is clamped instead
// of masked.
template <class T, int kHeight, int kDepth, int kThreads>
class RowCopier {
 public:
  using Rows = SlmRows<T, kHeight, kDepth>;

  // `row_in_x(r)` is where row r of the block is in x [rows, k].
  template <class RowInX>
  XE_FN RowCopier(In<T> x, int k, u32 thread, RowInX row_in_x)
      : x(x), pieces(u32(k) / 8), last_start(max(k - kDepth, 0)) {
    const u32 subgroup = thread / kSubgroupSize, in_subgroup = thread % kSubgroupSize;
    row =
        kRuns == 1 ? thread / kRun : subgroup / kRuns * (kSubgroupSize / kRun) + in_subgroup / kRun;
    piece = subgroup % kRuns * kRun + thread % kRun;
    XE_UNROLL for (int i = 0; i < kCopies; ++i) first_piece[i] = row_in_x(row_of(i)) * pieces;
    const u32 line = thread % kLines * kLinePieces;
    far = x + u64(row_in_x(thread / kLines) * pieces + min(line, pieces - 1)) * 8;
  }

  // Starts to copy a stage. The thread can work until it calls finish().
  XE_FN void start(int stage, const Rows& to) {
    const u32 along = min<u32>(stage * kRowPieces + piece, pieces - 1);
    XE_UNROLL for (int i = 0; i < kCopies; ++i) {
      const In<T> from = kAsynchronousFills ? x + u64(first_piece[i] + along) * 8
                                            : x + u64(first_piece[i]) * 8 + along * 8;
      in_flight[i] = to.start_copy(row_of(i), 8 * piece, from, copies(i));
    }
    commit_fills();
  }
  XE_FN void finish(const Rows& to) const {
    XE_UNROLL for (int i = 0; i < kCopies; ++i) {
      if (copies(i)) to.finish_copy(row_of(i), 8 * piece, in_flight[i]);
    }
  }

  XE_FN void prefetch(int stage) const {
    prefetch_line(far + u32(min(stage * kDepth, last_start)));
  }

 private:
  static constexpr int kRowPieces = kDepth / 8, kPassRows = kThreads / kRowPieces;
  static constexpr int kCopies = ceil_div(kHeight, kPassRows);
  static constexpr int kLinePieces = kLineBytes / 16, kLines = kRowPieces / kLinePieces;
  // Neighbouring lanes copy a run of a row. SLM holds a row in parts of half a cache line, so the
  // shortest run that fetches whole lines stores to the fewest. Asynchronous copies take whole
  // rows.
  static constexpr int kRun = kAsynchronousFills ? kRowPieces : kLinePieces;
  static constexpr int kRuns = kRowPieces / kRun;
  static_assert(kThreads % kRowPieces == 0 && kThreads / kSubgroupSize % kRuns == 0);

  In<T> x, far;
  u32 pieces;      // in a row of x
  int last_start;  // along K, of a whole stage
  int row, piece;
  u32 first_piece[kCopies];
  typename Rows::Copy in_flight[kCopies];

  XE_FN int row_of(int i) const { return row + i * kPassRows; }
  XE_FN bool copies(int i) const { return (i + 1) * kPassRows <= kHeight || row_of(i) < kHeight; }
};

}  // namespace arc
