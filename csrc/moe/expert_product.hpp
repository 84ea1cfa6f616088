// One projection of a mixture's experts. A (token, chosen expert) is a pair.
//
// With kRows of 1, the decode path, a work-group reads just the expert of a pair; or, for the down
// projection, those of all a token's pairs, which it weights and adds. Otherwise the rows of x are
// sorted by expert, and a work-group takes blocks of one expert's rows.
#pragma once

#include "gemm/packed_matrix.hpp"

namespace arc {

template <class C>
struct ExpertProduct {
  using T = typename C::T;
  using Scale = typename C::Scale;

  Out<T> out;          // [rows, n], contiguous
  In<T> x;             // [rows or tokens, k], contiguous and 64-byte aligned
  In<u8> records;      // [experts, record_bytes]
  In<u64> addresses;   // [experts], of their records; or null if they are in `records`
  In<T> bias;          // [experts, halves, n] or null
  In<i32> choices;     // one row: [pairs], the experts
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
  using Frame = SplitTiles<C>;
  using Tiles = typename Matrix::Tile[Frame::kRowTiles][C::kTiles];
  static constexpr int kLocalBytes = Frame::kLocalBytes;

  XE_FN Matrix matrix_of(int expert) const {
    const In<u8> record =
        addresses ? reinterpret_cast<In<u8>>(addresses[expert]) : records + expert * record_bytes;
    return {reinterpret_cast<In<u32>>(record + words_offset),
            reinterpret_cast<In<Scale>>(record + scales_offset),
            zeros_offset < 0 ? In<u8>() : record + zeros_offset};
  }

  // `bias_of(index)` gives the bias at that index within an expert's.
  template <class Bias>
  XE_FN f32 result(const SplitDepth& split, Local<f32> parts, int output, Bias bias_of) const {
    const auto total = [&](int half) {
      const f32 sum = split.total<f32>(parts, Frame::kPartCount, half);
      return bias ? sum + bias_of(half * n + output) : sum;
    };
    return split.gated ? gate(total(0), total(1), activation) : total(0);
  }

  XE_FN f32 bias_at(const SplitDepth& split, int expert, int index) const {
    return to_float(bias[(expert << split.gated) * n + index]);
  }

  XE_FN void one_row(const SplitDepth& split, int row, int block, Local<u8> local) const {
    const Frame frame(split, block, half_tiles, 0, 1);
    const u32 slabs = ceil_div(k, kSlabDepth), first_pair = row * pairs_per_row;
    Tiles sums = {};
    // The pairs' slabs are dealt out as if they were one long row.
    u32 slab = split.index();
    for (u32 pair = first_pair; pair < first_pair + pairs_per_row; ++pair, slab -= slabs) {
      if (slab >= slabs) continue;
      if (choices[pair] < 0) {  // another rank's
        while (slab < slabs) slab += split.count();
        continue;
      }
      const Matrix matrix = matrix_of(choices[pair]);
      const In<T> inputs = x + i64(pair / pairs_per_x) * k;
      const f32 weight = weights ? weights[pair] : 1.f;
      for (; slab < slabs; slab += split.count()) {
        typename Matrix::Weights loaded;
        matrix.load(loaded, frame.weight_tile, slabs, slab);
        matrix.multiply(sums, loaded, frame, inputs, k, slab, weight);
      }
    }
    frame.gather(sums, local, n, [&](int, int output, Local<f32> parts) {
      f32 value = result(split, parts, output, [&](int index) {
        f32 sum = 0.f;
        for (u32 pair = first_pair; pair < first_pair + pairs_per_row; ++pair) {
          if (choices[pair] >= 0)
            sum += (weights ? weights[pair] : 1.f) * bias_at(split, choices[pair], index);
        }
        return sum;
      });
      const i64 at = i64(row) * n + output;
      if (addend) value += addend_scale * to_float(addend[at]);
      out[at] = from_float<T>(value);
    });
  }

  XE_FN void grouped(const SplitDepth& split, int expert, int part, int block,
                     Local<u8> local) const {
    const int slabs = ceil_div(k, kSlabDepth), end = first_rows[expert + 1];
    for (int first = first_rows[expert] + part * C::kRows; first < end;
         first += row_splits * C::kRows) {
      const Frame frame(split, block, half_tiles, first, min(first + C::kRows, end));
      const Matrix matrix = matrix_of(expert);
      Tiles sums = {};
      for (int slab = split.index(); slab < slabs; slab += split.count()) {
        typename Matrix::Weights loaded;
        matrix.load(loaded, frame.weight_tile, slabs, slab);
        matrix.multiply(sums, loaded, frame, x, k, slab);
      }
      frame.gather(sums, local, n, [&](int row, int output, Local<f32> parts) {
        const auto bias_of = [&](int index) { return bias_at(split, expert, index); };
        out[i64(row) * n + output] = from_float<T>(result(split, parts, output, bias_of));
      });
      barrier();
    }
  }

  XE_FN void run(Local<u8> local) const {
    const SplitDepth split(activation);
    const u32 blocks = ceil_div(n, Frame::kOutputs), id = group_id();
    if constexpr (C::kRows == 1) {
      one_row(split, id / blocks, id % blocks, local);
    } else {
      // The parts of an expert's rows vary fastest, so that they find its weights in the cache.
      const u32 unit = id / row_splits;
      grouped(split, unit / blocks, id - unit * row_splits, unit % blocks, local);
    }
  }
};

}  // namespace arc
