// x * weight^T for decode-sized x and quantized weights, which are decoded in registers straight
// into the tile's Columns operand.
//
// A work-group takes kTiles tiles of outputs for kRows rows of x. Its sub-groups split K by slabs
// and add their sums in a fixed order, so results repeat from run to run.
#pragma once

#include "gemm/formats.hpp"

namespace arc {

template <class C>
struct QuantizedGemv {
  using T = typename C::T;

  Out<T> out;      // [rows, n], contiguous
  In<T> x;         // [rows, k], contiguous and 64-byte aligned
  In<u32> packed;  // see formats.hpp; padding has zero scales
  In<T> scales;
  In<T> bias;  // [n] or null
  i32 rows;
  i32 n;
  i32 k;  // a multiple of 32
  i32 row_blocks;

  using Format = typename C::Format;
  using W = WeightOperand<T>;
  static constexpr int kTileRows = xe::min(C::kRows, 8);
  static constexpr int kRowTiles = C::kRows / kTileRows;
  static constexpr int kOutputs = C::kTiles * kTileColumns;
  static constexpr int kSlabGroups = kSlabDepth / C::kGroup;
  static constexpr int kPartCount = kTileRows * kOutputs;
  static constexpr int kLocalBytes = C::kMaxSplits * kPartCount * 4;
  using Tile = Sums<kTileRows>;

  // One slab of each of the work-group's tiles.
  struct Weights {
    Slab<Format> codes[C::kTiles];
    T scales[C::kTiles][kSlabGroups][kLaneColumns];
  };

  XE_FN void load(Weights& weights, int first_tile, int slabs, int slab) const {
    XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
      const u32 index = (first_tile + t) * slabs + slab;
      weights.codes[t].load(packed + u64(index) * Slab<Format>::kWords);
      const In<T> from = scales + u64(index) * (kSlabGroups * kTileColumns);
      XE_UNROLL for (int g = 0; g < kSlabGroups; ++g) {
        XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
          weights.scales[t][g][c] = from[g * kTileColumns + column_of(c)];
        }
      }
    }
  }

  static XE_FN Columns<W> ones() {
    Pairs pairs;
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
      XE_UNROLL for (int r = 0; r < kLaneRows; ++r) {
        pairs.pair[c][r] = kSame<W, f16> ? 0x3c003c00 : 0x3f803f80;
      }
    }
    return to_columns<W>(pairs);
  }

  XE_FN void multiply(Tile (&sums)[kRowTiles][C::kTiles], const Weights& weights, int first_row,
                      int slab) const {
    XE_UNROLL for (int g = 0; g < kSlabGroups; ++g) {
      Tile raw[kRowTiles][C::kTiles] = {}, x_sums[kRowTiles] = {};
      XE_UNROLL for (int chunk = g * C::kGroup / 32; chunk < (g + 1) * C::kGroup / 32; ++chunk) {
        // Past the end of x the scales are zero, so any of its values will do.
        const int depth = min(slab * kSlabDepth + 32 * chunk, k - 32);
        Rows<T, kTileRows> inputs[kRowTiles][2];
        XE_UNROLL for (int m = 0; m < kRowTiles; ++m) {
          const int row = min(first_row + 8 * m, rows - 1);
          load_rows(inputs[m], x + i64(row) * k, k, rows - row, depth);
        }
        XE_UNROLL for (int half = 0; half < 2; ++half) {
          XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
            const auto w = to_columns<W>(weights.codes[t].template decode<W>(2 * chunk + half));
            XE_UNROLL for (int m = 0; m < kRowTiles; ++m) {
              multiply_add(raw[m][t], inputs[m][half], w);
            }
          }
          XE_UNROLL for (int m = 0; m < kRowTiles; ++m) {
            multiply_add(x_sums[m], inputs[m][half], ones());
          }
        }
      }
      XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
        XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
          const f32 scale = to_float(weights.scales[t][g][c]);
          XE_UNROLL for (int i = 0; i < kRowTiles * Tile::kCount; ++i) {
            const int m = i / Tile::kCount, r = i % Tile::kCount;
            sums[m][t].value[c][r] +=
                scale * (raw[m][t].value[c][r] - Format::kZero * x_sums[m].value[c][r]);
          }
        }
      }
    }
  }

  XE_FN void add_splits(const Tile (&sums)[C::kTiles], Local<f32> parts, int first_row,
                        int first_output) const {
    const Local<f32> mine = parts + subgroup_id() * kPartCount;
    XE_UNROLL for (int t = 0; t < C::kTiles; ++t) {
      XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
        XE_UNROLL for (int r = 0; r < Tile::kCount; ++r) {
          if (row_of(r) >= kTileRows) continue;
          mine[row_of(r) * kOutputs + t * kTileColumns + column_of(c)] = sums[t].value[c][r];
        }
      }
    }
    barrier();
    for (u32 i = thread_id(); i < kPartCount; i += thread_count()) {
      const int row = first_row + i / kOutputs, output = first_output + i % kOutputs;
      if (row >= rows || output >= n) continue;
      f32 sum = bias ? to_float(bias[output]) : 0.f;
      for (int split = 0; split < subgroup_count(); ++split) sum += parts[split * kPartCount + i];
      out[i64(row) * n + output] = from_float<T>(sum);
    }
  }

  XE_FN void run(Local<u8> local) const {
    // Row blocks vary fastest, so that they find each other's weights in the cache.
    const u32 block = u32(group_id()) / row_blocks;
    const int first_row = (group_id() - block * row_blocks) * C::kRows;
    const int slabs = ceil_div(k, kSlabDepth);
    Tile sums[kRowTiles][C::kTiles] = {};
    for (int slab = subgroup_id(); slab < slabs; slab += subgroup_count()) {
      Weights weights;
      load(weights, block * C::kTiles, slabs, slab);
      multiply(sums, weights, first_row, slab);
    }
    XE_UNROLL for (int m = 0; m < kRowTiles; ++m) {
      if (m > 0) barrier();
      add_splits(sums[m], reinterpret_cast<Local<f32>>(local), first_row + 8 * m, block * kOutputs);
    }
  }
};

}  // namespace arc
