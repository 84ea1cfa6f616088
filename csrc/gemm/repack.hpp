// Into and out of the packed layout of formats.hpp. A sub-group takes one slab.
#pragma once

#include "gemm/formats.hpp"

namespace arc {

template <class C>
struct PackWeights {
  Out<u32> packed;
  In<u8> codes;  // [n, k], one code a byte; both padded to whole slabs
  i32 slabs;     // per tile
  i32 total_slabs;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    using Codes = Slab<typename C::Format>;
    const u32 index = group_id() * subgroup_count() + subgroup_id(), tile = index / slabs;
    if (index >= total_slabs) return;
    Codes slab = {};
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
      const i64 column = tile * kTileColumns + column_of(c);
      const In<u8> row = codes + (column * slabs + (index - tile * slabs)) * kSlabDepth;
      XE_UNROLL for (int step = 0; step < kSlabDepth / 16; ++step) {
        XE_UNROLL for (int r = 0; r < kLaneRows; ++r) {
          const u32 two = *reinterpret_cast<In<u16>>(row + Codes::depth_of(step, r));
          slab.insert(step, c, r, two & 0xff, two >> 8);
        }
      }
    }
    slab.store(packed + i64(index) * Codes::kWords);
  }
};

template <class C>
struct Dequantize {
  using T = typename C::T;

  Out<T> out;      // [tiles * kTileColumns, slabs * 128], contiguous
  In<u32> packed;  // from the first tile wanted
  In<T> scales;    // likewise
  i32 slabs;       // per tile
  i32 total_slabs;
  i32 group_shift;  // log2 of the group size

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    using Format = typename C::Format;
    using W = WeightOperand<T>;
    const u32 index = group_id() * subgroup_count() + subgroup_id(), tile = index / slabs;
    if (index >= total_slabs) return;
    Slab<Format> slab;
    slab.load(packed + i64(index) * slab.kWords);
    XE_UNROLL for (int step = 0; step < kSlabDepth / 16; ++step) {
      const Pairs pairs = slab.template decode<W>(step);
      const i64 group = (i64(index) * kSlabDepth + 16 * step) >> group_shift;
      XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
        const f32 scale = to_float(scales[group * kTileColumns + column_of(c)]);
        const i64 column = tile * kTileColumns + column_of(c);
        const Out<T> row = out + (column * slabs + (index - tile * slabs)) * kSlabDepth;
        // A lane's pairs of one step are neighbours.
        constexpr int run = xe::min(2 * kLaneRows, 8);
        XE_UNROLL for (int first = 0; first < kLaneRows; first += run / 2) {
          f32 values[run];
          XE_UNROLL for (int i = 0; i < run / 2; ++i) {
            values[2 * i] = (low_of<W>(pairs.pair[c][first + i]) - Format::kZero) * scale;
            values[2 * i + 1] = (high_of<W>(pairs.pair[c][first + i]) - Format::kZero) * scale;
          }
          store_floats(row + slab.depth_of(step, first), values);
        }
      }
    }
  }
};

}  // namespace arc
