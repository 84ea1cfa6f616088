// Kernels whose speed on a B70 others have published. They follow those authors' descriptions.
#pragma once

#include "xe/xe.hpp"

namespace probes {
using namespace xe;

// Nothing but dpas, into eight independent sums.
struct Products {
  Out<f32> out;  // [work-items]
  i32 rounds;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    FragmentA<bf16, 8> a;
    FragmentB<bf16> b;
    Accumulator<8> sums[8];
    XE_UNROLL for (int i = 0; i < 8; ++i) {
      a.element[i] = lane() + i;
      b.pair[i] = lane() * i;
      XE_UNROLL for (f32& value : sums[i].value[0]) value = i;
    }
    for (int round = 0; round < rounds; ++round) {
      XE_UNROLL for (int i = 0; i < 32; ++i) multiply_add(sums[i % 8], a, b);
    }
    f32 total = 0;
    XE_UNROLL for (int i = 0; i < 64; ++i) total += sums[i / 8].value[0][i % 8];
    out[group_id() * thread_count() + thread_id()] = total;
  }
};

// A GEMV of int4 weights with no XMX. A lane keeps one output's sum, and `splits` sub-groups share
// K. A tile is 16 outputs by 64 of K: 512 bytes of codes, and then 16 scales in fp16.
struct PlainGemv {
  Out<f32> out;   // [splits, outputs]
  In<u32> tiles;  // [outputs / 16, steps, kTileWords]
  In<u32> x;      // [steps * 32] pairs of bf16
  i32 steps;
  i32 splits;

  static constexpr int kLocalBytes = 0, kTileWords = 136;

  XE_FN void run(Local<u8>) const {
    const int index = group_id() * subgroup_count() + subgroup_id();
    const int own = steps / splits, first = index % splits * own;
    f32 total = 0;
    for (int step = first; step < first + own; ++step) {
      const In<u32> tile = tiles + (index / splits * steps + step) * kTileWords;
      const auto codes = __spirv_SubgroupBlockReadINTEL<Vector<u32, 8>>(tile);
      const u16 scale = __spirv_SubgroupBlockReadINTEL<u16>(reinterpret_cast<In<u16>>(tile + 128));
      f32 sum = 0;
      XE_UNROLL for (int word = 0; word < 8; ++word) {
        const Words pairs = load_words(x + 32 * step + 4 * word);
        XE_UNROLL for (int i = 0; i < 8; ++i) {
          const u32 pair = pairs.word[i / 2];
          sum +=
              f32(int(codes[word] >> 4 * i & 15) - 8) * to_float(bf16(i % 2 ? pair >> 16 : pair));
        }
      }
      total += sum * to_float(f16(scale));
    }
    out[index * kSubgroupSize + lane()] = total;
  }
};

// One load and one store.
struct Tiny {
  Out<f32> out;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const { out[thread_id()] += 1; }
};

}  // namespace probes
