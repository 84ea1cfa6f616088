// The gated RMSNorm of a Mamba-2 layer's output: RMSNorm(y * SiLU(gate)) * weight over each group,
// or with the gate applied after the norm.
#pragma once

#include "xe/prefetch.hpp"

namespace arc {
using namespace xe;

// One group of one token, which a whole work-group norms in place. Each thread takes eight values
// at a time, and its first eight stay in registers between the two passes.
template <class Kernel>
struct GatedGroup {
  using T = typename Kernel::T;

  struct Run {
    f32 gated[8], squares;
    Words weights;
  };

  const Kernel& k;
  Out<T> values;
  In<T> gates;
  int first, size;
  Run kept = {};

  XE_FN GatedGroup(const Kernel& k, int token, int group, int size)
      : k(k),
        values(k.out + token * k.out_stride + group * size),
        gates(k.projected + token * k.projected_stride + group * size),
        first(group * size),
        size(size) {
    if (8 * thread_id() < size) kept = load(8 * thread_id());
  }

  // Asks for the gates and the weights of a token's `count` values from `first` on.
  static XE_FN void prefetch(const Kernel& k, int token, int first, int count) {
    const int i = first + thread_id() * (kLineBytes / sizeof(T));
    if (i >= first + count) return;
    // A prefetch's address must be a multiple of 4, and a gate's may only be one of 2.
    const In<T> gate = k.projected + token * k.projected_stride + i;
    prefetch_line(gate - reinterpret_cast<u64>(gate) % 4 / sizeof(T));
    if (k.norm_weight) prefetch_line(k.norm_weight + i);
  }

  XE_FN Run load(u32 i) const {
    Run run = {};
    f32 y[8], z[8];
    if (k.norm_weight) run.weights = load_words(k.norm_weight + first + i);
    load_floats(y, values + i);
    // A projection ends with a value for each head, so its rows may not be aligned.
    if (reinterpret_cast<u64>(gates) % 16 == 0) {
      load_floats(z, gates + i);
    } else {
      // Without the limit, the compiler would take these loads for the aligned one.
      XE_UNROLL for (int j = 0; j < 8; ++j) z[j] = to_float(gates[min<u32>(i + j, size - 1)]);
    }
    XE_UNROLL for (int j = 0; j < 8; ++j) {
      run.gated[j] = y[j] * (z[j] * sigmoid(z[j]));
      const f32 normed = k.gate_last ? y[j] : run.gated[j];
      run.squares += normed * normed;
    }
    return run;
  }

  XE_FN f32 sum_of_squares(Local<u8> scratch) const {
    f32 sum = kept.squares;
    for (int i = 8 * (thread_id() + thread_count()); i < size; i += 8 * thread_count()) {
      sum += load(i).squares;
    }
    return group_sum(sum, scratch);
  }

  // Without a weight, the layer has the gate and no norm.
  XE_FN void store(f32 mean_square) {
    const f32 factor = xe::rsqrt(mean_square + k.epsilon);
    for (int i = 8 * thread_id(); i < size; i += 8 * thread_count()) {
      if (i != 8 * thread_id()) kept = load(i);
      XE_UNROLL for (int j = 0; j < 8 && k.norm_weight; j += 2) {
        kept.gated[j] *= factor * low_of<T>(kept.weights.word[j / 2]);
        kept.gated[j + 1] *= factor * high_of<T>(kept.weights.word[j / 2]);
      }
      store_floats(values + i, kept.gated);
    }
  }
};

// Each work-group takes one group of one token. A group that is spread over several ranks takes two
// launches, and its sums of squares are added up between them.
template <class C>
struct GatedNorm {
  using T = typename C::T;

  Out<T> out;            // [tokens, groups, size], with rows that are 16-byte aligned
  Out<f32> squares_out;  // [tokens, groups]: if given, these sums are all that is stored
  In<f32> squares;       // [tokens, groups], the sums of all ranks; or null
  In<T> projected;       // [tokens, ...], which starts with the output gates
  In<T> norm_weight;     // [groups, size] or null
  i64 out_stride;
  i64 projected_stride;
  i32 groups;
  i32 size;       // a multiple of 8
  i32 gate_last;  // whether the gate is applied after the norm
  f32 by_count;   // 1 / the values of a group on all ranks
  f32 epsilon;

  static constexpr int kLocalBytes = kReduceBytes;

  XE_FN void run(Local<u8> local) const {
    const int token = u32(group_id()) / groups;
    GatedGroup<GatedNorm> group(*this, token, group_id() - token * groups, size);
    const f32 sum = squares ? squares[group_id()] : group.sum_of_squares(local);
    if (!squares_out) group.store(sum * by_count);
    else if (thread_id() == 0) squares_out[group_id()] = sum;
  }
};

}  // namespace arc
