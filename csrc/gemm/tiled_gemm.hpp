// The GEMM of more rows than a decode step has, on packed weights (see formats.hpp). It serves
// linear layers, and MoE experts as a grouped GEMM.
#pragma once

#include "gemm/epilogue.hpp"
#include "gemm/prefetch.hpp"
#include "gemm/row_copier.hpp"
#include "gemm/sum_tiles.hpp"
#include "gemm/weight_stage.hpp"
#include "xe/shared_rows.hpp"

namespace arc {

// Computes out = x weight^T + bias, optionally followed by a gated activation.
//
// A work-group takes a block of at most C::kRows rows, and copies them to SLM in stages of
// C::kDepth values along K. Each of its sub-groups owns C::kTiles column tiles of the weight. It
// dequantizes them in registers, and uses each B fragment for all the rows. With an activation, the
// first half of the sub-groups computes the gate projection and the second the up projection.
//
// Where the blocks are too few to fill the card, a work-group has several teams of such sub-groups.
// Each takes an equal part of its stages, and their sums are added in SLM.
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
  i32 team_shift;    // log2 of the teams
  i32 activation;    // see fused/activations.hpp

  using Weights = typename Choose<kInBlocks<C>, BlockStage<C>, WeightStage<C>>::Type;
  using Accumulators = Accumulator<8>[C::kRows / 8][C::kTiles];

  static constexpr int kSubgroups = C::kSubgroups, kThreads = kSubgroups * kSubgroupSize;
  static constexpr int kColumns = kSubgroups * C::kTiles * kTileColumns;
  // The sums leave through the same SLM, as many row tiles at a time as fit.
  using Sums = SumTiles<kColumns>;
  static constexpr int kLocalBytes = xe::max(
      C::kStages * SlmRows<T, C::kSlmRows, C::kDepth>::kBytes, 4 * Sums::kFloats * C::kTeams);
  static_assert(C::kRows % C::kRowStep == 0 && C::kStages > 1);

  // What one work-group computes.
  struct Block {
    int expert, first_row, height;
    int first_output, split;
  };

  XE_FN int gated() const { return activation != kNoActivation; }

  XE_FN int team_bits() const { return C::kTeams > 1 ? team_shift : 0; }
  static XE_FN int team() { return C::kTeams > 1 ? u32(subgroup_id()) / kSubgroups : 0; }
  static XE_FN int subgroup_in_team() { return subgroup_id() - team() * kSubgroups; }

  // Work-groups that need the same weights have neighbouring ids, so they share them in the cache.
  XE_FN Block find_block() const {
    const u32 outputs = kColumns >> gated(), across = ceil_div(n, outputs);
    const u32 id = group_uniform(group_id());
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
    const int half = gated() && subgroup_in_team() >= kSubgroups / 2;
    const int first = u32(block.first_output) / kTileColumns +
                      (subgroup_in_team() - half * (kSubgroups / 2)) * C::kTiles;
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
    using Copier = RowCopier<T, kHeight, C::kDepth, kThreads>;
    using Rows = typename Copier::Rows;
    using A = SharedRows<T, Rows>;
    Copier copier(x, k, thread_id() - team() * kThreads, [&](int r) {
      const int row = block.first_row + min(r, block.height - 1);
      return tokens ? tokens[row] : row;
    });
    local += team() * (C::kStages * Rows::kBytes);
    const auto buffer = [&](int index) { return Rows{local + index * Rows::kBytes}; };

    const auto source = weights_of(block);
    const int first = block.split * split_stages;
    const int count = min(split_stages, ceil_div(k, C::kDepth) - first) >> team_bits();
    const int begin = first + team() * count, last = begin + count - 1;
    // The weights either come through L1, C::kAhead stages early, or wait a stage in registers.
    const WeightPrefetcher<C, C::kDepth> prefetcher(source, source.first_stage);
    const auto prefetch = [&](int stage) {
      copier.prefetch(min(stage + 1, last));
      prefetcher.prefetch(min(stage, last));
    };

    Weights next;
    if constexpr (!C::kAhead) next.load(source, begin);
    XE_UNROLL for (int i = 0; i < C::kStages - 1; ++i) {
      copier.start(min(begin + i, last), buffer(i));
      XE_UNROLL for (int j = 0; j < (i == 0 ? C::kAhead : 0); ++j) prefetch(begin + j);
      copier.finish(buffer(i));
    }
    // The last iterations copy the last stage again, which costs less than a branch.
    int reading = 0, filling = C::kStages - 1;
    _Pragma("unroll 1") for (int done = 0; done < count; ++done) {
      const int stage = begin + done;
      if constexpr (C::kAhead) next.load(source, stage);
      Weights weights = next;
      // The branch also stops nvcc from delaying these loads to save registers.
      if (!C::kAhead && (!kSkipsLoads || stage < last)) next.load(source, min(stage + 1, last));
      await_fills<C::kStages - 2>();
      barrier();
      copier.start(min(stage + C::kStages - 1, last), buffer(filling));
      if constexpr (C::kAhead) prefetch(stage + C::kAhead);
      XE_UNROLL for (int step = 0; step < C::kDepth / 16; step += Rows::kSteps) {
        FragmentB<T> b[Rows::kSteps][C::kTiles];
        XE_UNROLL for (int s = 0; s < Rows::kSteps; ++s) {
          XE_UNROLL for (int t = 0; t < C::kTiles; ++t) b[s][t] =
              weights.fragment(source, t, step + s);
        }
        XE_UNROLL for (int top = 0; top < kHeight / 8; top += A::kTiles) {
          const int tiles = min(kHeight / 8 - top, A::kTiles);
          const A a(buffer(reading), 8 * top, 16 * step, tiles);
          XE_UNROLL for (int m = 0; m < A::kTiles; ++m) {
            if (m < tiles) a.multiply_add(acc[top + m], m, b);
          }
        }
      }
      copier.finish(buffer(filling));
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

  // Returns a team's sums of row tile m of those in SLM.
  XE_FN Sums sums_at(Local<u8> local, int m, int team) const {
    return {reinterpret_cast<Local<f32>>(local) + ((m << team_bits()) + team) * Sums::kFloats};
  }

  // Stores `height` rows of sums, from row `first` of the block on, eight outputs to a thread.
  XE_FN void store_rows(const Block& block, Local<u8> local, int first, int height) const {
    const In<T> own_bias = bias ? bias + (block.expert << gated()) * n : bias;
    const u32 count = Sums::run_count(height, gated());
    _Pragma("unroll 1") for (u32 i = thread_id(); i < count; i += kThreads << team_bits()) {
      const auto run = Sums::run_at(i, gated());
      const u32 m = run.tile, r = run.row, column = run.column;
      const int output = block.first_output + column;
      if (output >= n || (Sums::kBlocks && 8 * m + r >= height)) continue;
      const i64 row = block.split * rows + block.first_row + first + 8 * m + r;
      const auto read = [&](f32 (&values)[8], int half) {
        Local<f32> from = sums_at(local, m, 0).at(r, half * (kColumns / 2) + column);
        XE_UNROLL for (int j = 0; j < 8; ++j) values[j] = from[j];
        _Pragma("unroll 1") for (int other = 1; other < 1 << team_bits(); ++other) {
          from += Sums::kFloats;
          XE_UNROLL for (int j = 0; j < 8; ++j) values[j] += from[j];
        }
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

    constexpr int kPassTiles = kLocalBytes / (Sums::kFloats * 4);
    const int pass_rows = 8 * (kPassTiles >> team_bits());
    _Pragma("unroll 1") for (int first = 0; first < block.height; first += pass_rows) {
      const int height = min(block.height - first, pass_rows);
      barrier();
      XE_UNROLL for (int m = 0; m < C::kRows / 8; ++m) {
        if (u32(8 * m - first) >= height) continue;
        const int slot = C::kTeams > 1 ? m - u32(first) / 8 : m % kPassTiles;
        const Sums sums = sums_at(local, slot, team());
        XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
          sums.store(subgroup_in_team() * C::kTiles + t, acc[m][t]);
        }
      }
      barrier();
      store_rows(block, local, first, height);
    }
  }
};

}  // namespace arc
