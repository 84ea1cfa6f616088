// Microbenchmarks. Each kernel repeats one kind of instruction `steps` times, and stores a result
// that depends on every step, so that the compiler can drop none and a check can count them.
#pragma once

#include "xe/xe.hpp"

namespace arc {
using namespace xe;

// Follows a chain of indices, so that each load waits for the one before it. With C::kLocalWords,
// the chain has that many words and is first copied to SLM.
template <class C>
struct ChaseLoads {
  Out<i32> position;  // [1]: where the walk starts, and then where it ended
  In<i32> chain;      // each word that is visited holds the index of the next
  i32 steps;          // a multiple of kUnrolled

  static constexpr int kLocalBytes = 4 * C::kLocalWords, kUnrolled = 8;

  template <class Words>
  XE_FN void walk(Words words) const {
    u32 at = position[0];
    for (int step = 0; step < steps; step += kUnrolled) {
      XE_UNROLL for (int i = 0; i < kUnrolled; ++i) at = words[at];
    }
    global_barrier();
    if (thread_id() == 0) position[0] = at;
  }

  XE_FN void run(Local<u8> memory) const {
    if constexpr (C::kLocalWords > 0) {
      const auto copy = reinterpret_cast<Local<i32>>(memory);
      for (int i = thread_id(); i < C::kLocalWords; i += thread_count()) copy[i] = chain[i];
      barrier();
      walk(copy);
    } else {
      walk(chain);
    }
  }
};

// Each sub-group adds up runs of C::kBlocks blocks, whose loads are in flight together. It starts
// at the run with its own index, and moves on by `stride` runs at each step.
template <class C>
struct StreamLoads {
  Out<u32> sums;  // [work-items]
  In<u32> data;   // [runs, kBlocks * kBlockWords]
  u32 runs;       // a power of two
  u32 stride;
  i32 steps;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    u32 at = group_id() * subgroup_count() + subgroup_id(), sum = 0;
    for (int step = 0; step < steps; ++step, at += stride) {
      const In<u32> from = data + u64((at & (runs - 1)) * (C::kBlocks * kBlockWords));
      Words blocks[C::kBlocks];
      XE_UNROLL for (int b = 0; b < C::kBlocks; ++b) blocks[b] = load_block(from + b * kBlockWords);
      XE_UNROLL for (int i = 0; i < 4 * C::kBlocks; ++i) sum += blocks[i / 4].word[i % 4];
    }
    sums[group_id() * thread_count() + thread_id()] = sum;
  }
};

// A step is C::kRepeats multiply-adds on each of C::kChains independent values.
template <class C>
struct VectorMultiplyAdds {
  Out<f32> sums;  // [work-items]
  f32 factor;
  i32 steps;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    f32 values[C::kChains], sum = 0;
    XE_UNROLL for (int i = 0; i < C::kChains; ++i) values[i] = lane() + i;
    for (int step = 0; step < steps; ++step) {
      XE_UNROLL for (int i = 0; i < C::kRepeats * C::kChains; ++i) {
        values[i % C::kChains] = xe::fma(values[i % C::kChains], factor, factor);
      }
    }
    XE_UNROLL for (f32 value : values) sum += value;
    sums[group_id() * thread_count() + thread_id()] = sum;
  }
};

// A step multiplies C::kRows rows of x by a tile of ones, C::kRepeats times into each of C::kChains
// independent accumulators. Accumulator i starts at i, which keeps the compiler from merging them.
template <class C>
struct TileMultiplyAdds {
  Out<f32> sums;  // [sub-groups]: of every value of every accumulator
  In<f16> x;      // [kRows, 32]
  i32 steps;

  static constexpr int kLocalBytes = 0;

  XE_FN void run(Local<u8>) const {
    using Tile = Accumulator<C::kRows>;
    FragmentA<f16, C::kRows> a[2];
    load_fragment_a(a, x, 32, C::kRows, 0);
    // The compiler would rebuild a constant fragment before each use.
    const u32 ones = steps < 0 ? 0 : 0x3c003c00;
    PackedB pairs;
    Tile tiles[C::kChains];
    XE_UNROLL for (int c = 0; c < kLaneColumns; ++c) {
      XE_UNROLL for (u32& pair : pairs.pair[c]) pair = ones;
      XE_UNROLL for (int i = 0; i < C::kChains; ++i) {
        XE_UNROLL for (f32& value : tiles[i].value[c]) value = i;
      }
    }
    const FragmentB<f16> b = to_fragment_b<f16>(pairs);
    for (int step = 0; step < steps; ++step) {
      XE_UNROLL for (int i = 0; i < C::kRepeats * C::kChains; ++i) {
        multiply_add(tiles[i % C::kChains], a[i / C::kChains % 2], b);
      }
    }
    f32 sum = 0;
    XE_UNROLL for (int i = 0; i < C::kChains * kLaneColumns; ++i) {
      XE_UNROLL for (int r = 0; r < Tile::kCount; ++r) {
        if (row_of(r) < C::kRows) sum += tiles[i / kLaneColumns].value[i % kLaneColumns][r];
      }
    }
    sum = subgroup_sum(sum);
    if (lane() == 0) sums[group_id() * subgroup_count() + subgroup_id()] = sum;
  }
};

}  // namespace arc
