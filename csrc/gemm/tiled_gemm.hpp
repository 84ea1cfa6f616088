// The GEMM of more rows than a decode step has, on packed weights (see formats.hpp). It serves
// linear layers, and MoE experts as a grouped GEMM.
#pragma once

#include "gemm/epilogue.hpp"
#include "gemm/weight_stage.hpp"

namespace arc {

// Computes out = x weight^T + bias, optionally followed by a gated activation.
//
// A work-group takes a block of at most C::kRows rows, and copies them to SLM in stages of
// C::kDepth values along K. Each of its sub-groups owns C::kTiles column tiles of the weight. It
// dequantizes them in registers, and uses each B fragment for all the rows. With an activation, the
// first half of the sub-groups computes the gate projection and the second the up projection.
template <class C>
struct TiledGemm {
  using T = typename C::T;
  using Scale = typename C::Scale;

  Out<T> out;         // [rows, n], contiguous
  Out<f32> partials;  // [splits, rows, n] for SumSplits, in place of `out`; or null
  In<T> x;            // [rows or tokens, k], contiguous and 16-byte aligned
  In<T> bias;         // [experts or 1, halves, n] or null
  In<u32> packed;     // linear: [n / kTileColumns, k / 128, K tile]
  In<Scale> scales;   // linear: [n / kTileColumns, groups, kTileColumns]
  In<u8> zeros;       // linear: as the scales, or null
  In<i32> blocks;     // grouped: [row_blocks, 4], from SortByExpert; null for a linear layer
  In<i32> tokens;     // grouped: [rows], the row of x for each; or null if x is sorted too
  In<u8> records;     // grouped: [experts, record_bytes]
  In<u64> addresses;  // grouped: [experts], of their records; or null if they are in `records`
  i64 record_bytes;
  i32 words_offset;  // in bytes within a record, like the next two
  i32 scales_offset;
  i32 zeros_offset;  // negative for none
  i32 half_tiles;    // column tiles from the gate to the up projection
  i32 scale_coding;  // of a block format; see block_scales.hpp
  i32 rows;
  i32 n;           // a multiple of 8 with `partials`
  i32 k;           // a multiple of 8
  i32 block_rows;  // linear: the height of all blocks but the last
  i32 row_blocks;
  i32 split_stages;  // stages that one work-group takes of K
  i32 activation;    // see fused/activations.hpp

  using Rows = SlmRows<T, C::kRows, C::kDepth>;
  using Weights = typename Choose<kInBlocks<C>, BlockStage<C>, WeightStage<C>>::Type;
  using Accumulators = Accumulator<8>[C::kRows / 8][C::kTiles];

  static constexpr int kSubgroups = C::kSubgroups, kThreads = kSubgroups * kSubgroupSize;
  static constexpr int kColumns = kSubgroups * C::kTiles * kTileColumns;
  // A thread copies eight values of every kCopyRows-th row.
  static constexpr int kRowPieces = C::kDepth / 8, kCopyRows = kThreads / kRowPieces;
  // The sums leave through the same SLM, as many row tiles at a time as fit. The padding spreads
  // their rows over the banks.
  static constexpr int kSumPitch = kColumns + 4, kSumTileBytes = 8 * kSumPitch * 4;
  static constexpr int kLocalBytes = xe::max(C::kStages * Rows::kBytes, kSumTileBytes);
  static constexpr int kPassTiles = xe::min(kLocalBytes / kSumTileBytes, C::kRows / 8);
  static_assert(kThreads % kRowPieces == 0 && C::kRows % C::kRowStep == 0 && C::kStages > 1);

  // What one work-group computes.
  struct Block {
    int expert, first_row, height;
    int first_output, split;
  };

  XE_FN int gated() const { return activation != kNoActivation; }

  // Work-groups that need the same weights have neighbouring ids, so they share them in the cache.
  XE_FN Block find_block() const {
    const u32 outputs = kColumns >> gated(), across = ceil_div(n, outputs), id = group_id();
    if (blocks) {
      const u32 index = id / across;
      const In<i32> block = blocks + 4 * index;
      return {block[0], block[1], block[2], int((id - index * across) * outputs), 0};
    }
    const u32 column = id / u32(row_blocks), split = column / across;
    const int first_row = (id - column * row_blocks) * block_rows;
    return {0, first_row, min(block_rows, rows - first_row),
            int((column - split * across) * outputs), int(split)};
  }

  XE_FN typename Weights::Source weights_of(const Block& block) const {
    typename Weights::Source source{packed, scales, zeros, scale_coding};
    if (blocks) {
      const In<u8> record = addresses ? reinterpret_cast<In<u8>>(addresses[block.expert])
                                      : records + block.expert * record_bytes;
      source = {reinterpret_cast<In<u32>>(record + words_offset),
                reinterpret_cast<In<Scale>>(record + scales_offset),
                zeros_offset < 0 ? In<u8>() : record + zeros_offset, scale_coding};
    }
    const int half = gated() && subgroup_id() >= kSubgroups / 2;
    const int first = u32(block.first_output) / kTileColumns +
                      (subgroup_id() - half * (kSubgroups / 2)) * C::kTiles;
    XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
      // Past the end of N, the last tile is computed again and not stored.
      const int tile = min(first + t, ceil_div(n, kTileColumns) - 1) + half * half_tiles;
      source.first_stage[t] = tile * ceil_div(k, kKTileSize) * (kKTileSize / C::kDepth);
    }
    return source;
  }

  // The loop over K, for the first kHeight rows of the block.
  template <int kHeight>
  XE_FN void multiply(Accumulators& acc, const Block& block, Local<u8> local) const {
    constexpr int kCopies = (kHeight + kCopyRows - 1) / kCopyRows;
    const int copy_row = u32(thread_id()) / kRowPieces, piece = u32(thread_id()) % kRowPieces;
    const auto row_of_copy = [&](int i) { return copy_row + i * kCopyRows; };
    const auto copies = [&](int i) {
      return (i + 1) * kCopyRows <= kHeight || row_of_copy(i) < kHeight;
    };
    // Rows past the end of the block repeat its last. Past the end of K the weights are zero, so
    // there too the load is clamped instead of masked.
    const u32 pieces = u32(k) / 8;
    u32 first_piece[kCopies];
    XE_UNROLL for (int i = 0; i < kCopies; ++i) {
      const int row = block.first_row + min(row_of_copy(i), block.height - 1);
      first_piece[i] = (tokens ? tokens[row] : row) * pieces;
    }
    const auto buffer = [&](int index) { return Rows{local + index * Rows::kBytes}; };
    typename Rows::Copy in_flight[kCopies];
    const auto start_copies = [&](int stage, int index) {
      const u32 along = min<u32>(stage * kRowPieces + piece, pieces - 1);
      XE_UNROLL for (int i = 0; i < kCopies; ++i) {
        const In<T> from = x + u64(first_piece[i] + along) * 8;
        in_flight[i] = buffer(index).start_copy(row_of_copy(i), 8 * piece, from, copies(i));
      }
      commit_fills();
    };
    const auto finish_copies = [&](int index) {
      XE_UNROLL for (int i = 0; i < kCopies; ++i) {
        if (copies(i)) buffer(index).finish_copy(row_of_copy(i), 8 * piece, in_flight[i]);
      }
    };

    const auto source = weights_of(block);
    const int begin = block.split * split_stages;
    const int last = min(begin + split_stages, ceil_div(k, C::kDepth)) - 1;
    Weights next;
    next.load(source, begin);
    XE_UNROLL for (int i = 0; i < C::kStages - 1; ++i) {
      start_copies(min(begin + i, last), i);
      finish_copies(i);
    }
    // The last iterations copy the last stage again, which costs less than a branch.
    int reading = 0, filling = C::kStages - 1;
    _Pragma("unroll 1") for (int stage = begin; stage <= last; ++stage) {
      // The branch also stops nvcc from delaying these loads to save registers.
      const Weights weights = next;
      if (!kSkipsLoads || stage < last) next.load(source, min(stage + 1, last));
      await_fills<C::kStages - 2>();
      barrier();
      start_copies(min(stage + C::kStages - 1, last), filling);
      XE_UNROLL for (int step = 0; step < C::kDepth / 16; step += Rows::kSteps) {
        FragmentB<T> b[Rows::kSteps][C::kTiles];
        XE_UNROLL for (int s = 0; s < Rows::kSteps; ++s) {
          XE_UNROLL for (int t = 0; t < C::kTiles; ++t) b[s][t] =
              weights.fragment(source, t, step + s);
        }
        XE_UNROLL for (int m = 0; m < kHeight / 8; ++m) {
          typename Rows::Operand a[Rows::kSteps];
          buffer(reading).read(a, 8 * m, 16 * step);
          XE_UNROLL for (int s = 0; s < Rows::kSteps; ++s) {
            XE_UNROLL for (int t = 0; t < C::kTiles; ++t) multiply_add(acc[m][t], a[s], b[s][t]);
          }
        }
      }
      finish_copies(filling);
      filling = reading;
      reading = reading + 1 == C::kStages ? 0 : reading + 1;
    }
    await_fills<0>();
  }

  // The loop is compiled for every multiple of C::kRowStep rows, so a short block costs less.
  template <int kHeight = C::kRowStep>
  XE_FN void multiply_live_rows(Accumulators& acc, const Block& block, Local<u8> local) const {
    if constexpr (kHeight < C::kRows) {
      if (block.height > kHeight) {
        return multiply_live_rows<kHeight + C::kRowStep>(acc, block, local);
      }
    }
    multiply<kHeight>(acc, block, local);
  }

  // Stores `height` rows of sums, from row `first` of the block on, eight outputs to a thread.
  XE_FN void store_rows(const Block& block, Local<f32> sums, int first, int height) const {
    const u32 across = kColumns / 8 >> gated();
    const In<T> own_bias = bias ? bias + (block.expert << gated()) * n : bias;
    _Pragma("unroll 1") for (u32 i = thread_id(); i < height * across; i += kThreads) {
      const u32 r = i / (kColumns / 16) >> (1 - gated()), column = 8 * (i - r * across);
      const int output = block.first_output + column;
      if (output >= n) continue;
      const i64 row = block.split * rows + block.first_row + first + r;
      const auto read = [&](f32 (&values)[8], int half) {
        const Local<f32> from = sums + r * kSumPitch + half * (kColumns / 2) + column;
        XE_UNROLL for (int j = 0; j < 8; ++j) values[j] = from[j];
      };
      if (partials) {
        f32 values[8];
        read(values, 0);
        store_sums(partials + row * n + output, values);
      } else {
        finish_outputs<T>(out + row * n, output, n, own_bias, activation, read);
      }
    }
  }

  XE_FN void run(Local<u8> local) const {
    const Block block = find_block();
    if (block.height == 0) return;
    Accumulators acc = {};
    multiply_live_rows(acc, block, local);

    const auto sums = reinterpret_cast<Local<f32>>(local);
    const auto own_sums = sums + subgroup_id() * (C::kTiles * kTileColumns);
    _Pragma("unroll 1") for (int first = 0; first < block.height; first += 8 * kPassTiles) {
      barrier();
      XE_UNROLL for (int m = 0; m < C::kRows / 8; ++m) {
        if (m / kPassTiles * kPassTiles * 8 != first) continue;
        XE_UNROLL for (int i = 0; i < C::kTiles * kLaneColumns * kLaneRows; ++i) {
          const int t = i / (kLaneColumns * kLaneRows), c = i / kLaneRows % kLaneColumns;
          const int r = i % kLaneRows;
          own_sums[(m % kPassTiles * 8 + row_of(r)) * kSumPitch + t * kTileColumns + column_of(c)] =
              acc[m][t].value[c][r];
        }
      }
      barrier();
      store_rows(block, sums, first, min(block.height - first, 8 * kPassTiles));
    }
  }
};

}  // namespace arc
