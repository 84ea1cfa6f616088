// W8A8 GEMMs: int8 activations times int8 weights, accumulated in int32.
//
// The weights need no decoding. They are [n / kTileColumns, k / 128, K tile], where a K tile is
// four B fragments of 32 values along K, in lane order.
#pragma once

#include "gemm/prefetch.hpp"
#include "gemm/split_k_tiles.hpp"
#include "xe/uniform.hpp"

namespace arc {

// A lane's part of a K tile, in registers.
struct Int8KTile {
  static constexpr int kDepth = 128, kSteps = 4, kStepWords = kLaneColumns * kLaneRows;
  static constexpr int kBlocks = kSteps * kStepWords / 4, kWords = kBlocks * kBlockWords;
  Words blocks[kBlocks];

  XE_FN u32& word(int step, int c, int r) {
    const int index = step * kStepWords + c * kLaneRows + r;
    return blocks[index / 4].word[index % 4];
  }
  XE_FN void load(In<u32> from) {
    XE_UNROLL for (int b = 0; b < kBlocks; ++b) blocks[b] = stream_block(from + b * kBlockWords);
  }
  // Calls visit(word, c, i) for each word, which is word i of the 32 of the lane's column c.
  template <class Visit>
  XE_FN void for_each(Visit visit) {
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
      XE_UNROLL for (int i = 0; i < kSteps * kLaneRows; ++i) {
        const int step = i / kLaneRows, r = i % kLaneRows;
        visit(word(step, c, r), c, step / 2 * 16 + chunk_pair_of(step % 2, r));
      }
    }
  }
};

// Packs row-major int8 weights, or unpacks them. Each sub-group moves one K tile.
template <class C>
struct RepackInt8 {
  Out<u32> packed;    // [n / kTileColumns, k_tiles, K tile]
  Out<i8> plain;      // [n, k], padded to whole tiles
  i32 k_tiles;        // k / 128
  i32 total_k_tiles;  // of all column tiles
  i32 unpack;         // whether to read `packed` and write `plain`

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const u32 index = group_id() * subgroup_count() + subgroup_id(), tile = index / k_tiles;
    if (index >= total_k_tiles) return;
    const Out<u32> words = packed + u64(index) * Int8KTile::kWords;
    const auto row = [&](int c) {
      const u64 column = tile * kTileColumns + column_of(c);
      const Out<i8> at = plain + (column * k_tiles + (index - tile * k_tiles)) * Int8KTile::kDepth;
      return reinterpret_cast<Out<u32>>(at);
    };
    Int8KTile k_tile;
    if (unpack) {
      k_tile.load(words);
      k_tile.for_each([&](u32& word, int c, int i) { row(c)[i] = word; });
    } else {
      k_tile.for_each([&](u32& word, int c, int i) { word = row(c)[i]; });
      XE_UNROLL for (int b = 0; b < Int8KTile::kBlocks; ++b) {
        store_block(words + b * kBlockWords, k_tile.blocks[b]);
      }
    }
  }
};

template <class T>
XE_FN f32 rescaled(i32 sum, f32 x_scale, f32 weight_scale, In<T> bias, int output) {
  return with_bias<T>(sum * (x_scale * weight_scale), bias, output);
}

// Computes out = (x weight^T) * x_scales * scales + bias for a decode-sized x. Each work-group
// computes one block of the output, and its sub-groups split K (see split_k_tiles.hpp).
template <class C>
struct Int8Gemv {
  using T = typename C::T;

  Out<T> out;        // [rows, n], contiguous
  In<i8> x;          // [rows, k], contiguous and 64-byte aligned
  In<u32> packed;    // [n / kTileColumns, k / 128, K tile]
  In<f32> x_scales;  // [rows]
  In<f32> scales;    // [n]
  In<T> bias;        // [n] or null
  i32 rows;
  i32 n;
  i32 k;           // a multiple of 128
  i32 row_blocks;  // work-groups that share the rows
  i32 activation;  // see split_k.hpp

  using OutputBlock = SplitKTiles<C>;
  static constexpr int kLocalBytes = OutputBlock::kLocalBytes;
  static_assert(C::kPaired == kFusedEngines, "the plan must launch whole pairs of sub-groups");

  XE_FN void run(Local<u8> local) const {
    const OutputBlock out_block(group_id(), rows, row_blocks, n, activation);
    const int k_tiles = k / Int8KTile::kDepth;
    Accumulator<OutputBlock::kTileRows, i32> acc[OutputBlock::kRowTiles][C::kTiles] = {};
    const int first = out_block.split.index(), stride = out_block.split.count();
    u32 first_tiles[C::kTiles];
    out_block.find_tiles(first_tiles, k_tiles);
    const CodePrefetcher<C, Int8KTile::kDepth> prefetcher(packed, first_tiles);
    const auto prefetch = [&](int k_tile) {
      out_block.template prefetch<Int8KTile::kDepth>(x, k, Int8KTile::kDepth * k_tile);
      prefetcher.prefetch(k_tile);
    };
    if constexpr (C::kPrefetch) prefetch(min(first, k_tiles - 1));
    // The second sub-group of a fused pair stays for the first one's last round, and adds zeros.
    const int lead = kFusedEngines && !out_block.split.gated ? first & 1 : 0;
    for (int k_tile = first; group_uniform(k_tile - lead) < k_tiles; k_tile += stride) {
      const int live_tile = kFusedEngines ? min(k_tile, k_tiles - 1) : k_tile;
      const u32 keep = -u32(live_tile == k_tile);
      if (C::kPrefetch && k_tile + stride < k_tiles) prefetch(k_tile + stride);
      Int8KTile weights[C::kTiles];
      XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
        weights[t].load(packed +
                        u64((out_block.weight_tile + t) * k_tiles + live_tile) * Int8KTile::kWords);
      }
      XE_UNROLL for (int chunk = 0; chunk < 2; ++chunk) {
        FragmentA<i8x2, OutputBlock::kTileRows> a[OutputBlock::kRowTiles][2];
        out_block.load(a, reinterpret_cast<In<i8x2>>(x), k / 2, 64 * live_tile + 32 * chunk);
        XE_UNROLL for (int i = 0; i < 2 * C::kTiles; ++i) {
          const int half = i / C::kTiles, t = i % C::kTiles;
          PackedB pairs;
          XE_UNROLL for (int w = 0; w < Int8KTile::kStepWords; ++w) {
            const int c = w / kLaneRows, r = w % kLaneRows;
            pairs.pair[c][r] = weights[t].word(2 * chunk + half, c, r) & keep;
          }
          XE_UNROLL for (int m = 0; m < OutputBlock::kRowTiles; ++m) {
            multiply_add(acc[m][t], a[m][half], to_fragment_b<i8x2>(pairs));
          }
        }
      }
    }
    out_block.template reduce_and_store<T>(acc, local, out, n, [&](int row, int output, i32 sum) {
      return rescaled<T>(sum, x_scales[row], scales[output], bias, output);
    });
  }
};

// The epilogue of a W8A8 GEMM that torch computed: it applies the scales and the bias to the int32
// sums. Each work-group takes one row.
template <class C>
struct RescaleInt32 {
  using T = typename C::T;

  Out<T> out;        // [rows, n]
  In<i32> sums;      // [rows, n]
  In<f32> x_scales;  // [rows]
  In<f32> scales;    // [n]
  In<T> bias;        // [n] or null
  i64 out_stride;
  i64 sums_stride;
  i32 n;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    const int row = group_id();
    _Pragma("unroll 4") for (int i = thread_id(); i < n; i += thread_count()) {
      out[row * out_stride + i] = from_float<T>(
          rescaled<T>(sums[row * sums_stride + i], x_scales[row], scales[i], bias, i));
    }
  }
};

}  // namespace arc
