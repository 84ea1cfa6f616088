// The dot products among the queries and keys of one chunk.
#pragma once

#include "gdn/sequence.hpp"
#include "xe/uniform.hpp"

namespace arc {

// A chunk's vectors are [kChunk, kVectorPitch]: each token's query, and then its key.
inline constexpr int kVectorPitch = 2 * kHead;

// Computes dots [kProducts, kChunk, kChunk], which is Q K^T and, with two products, then K K^T.
// Longer vectors are in several `parts`, one after the other. The sub-groups share out the tiles.
template <int kProducts, class T>
XE_FN void compute_dots(Local<f32> dots, In<T> vectors, int parts = 1) {
  // An even number, so a fused pair stays together.
  constexpr int units = 2 * kProducts * kChunk / kTileColumns;
  for (int unit = subgroup_id(); group_uniform(unit & ~1) < units; unit += subgroup_count()) {
    const u32 tile = u32(unit) / kProducts;
    const int which = u32(unit) % kProducts, row = 8 * (tile & 1);
    const int column = (tile >> 1) * kTileColumns;
    Accumulator<8> acc = {};
    for (int part = 0; part < parts; ++part) {
      const In<T> qk = vectors + part * kChunk * kVectorPitch;
      for (int k_offset = 0; k_offset < kHead; k_offset += 32) {
        FragmentA<T, 8> a[2];
        load_fragment_a(a, qk + row * kVectorPitch, kVectorPitch, 8, which * kHead + k_offset);
        XE_UNROLL for (int step = 0; step < 2; ++step) {
          PackedB pairs;
          XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
            const auto key = reinterpret_cast<In<u32>>(qk + (column + column_of(c)) * kVectorPitch +
                                                       kHead + k_offset);
            XE_UNROLL for (int r = 0; r < kLaneRows; ++r) {
              pairs.pair[c][r] = key[chunk_pair_of(step, r)];
            }
          }
          multiply_add(acc, a[step], to_fragment_b<T>(pairs));
        }
      }
    }
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
      XE_UNROLL for (int r = 0; r < kLaneRows; ++r) {
        dots[(which * kChunk + row + row_of(r)) * kChunk + column + column_of(c)] = acc.value[c][r];
      }
    }
  }
}

}  // namespace arc
