// A residual add and RMSNorm that take no launch, because the GEMVs on both sides share the work.
//
// RMSNorm(h) = (h * weight) / rms(h), and rms(h) is one number for each row, so it may be divided
// out after the next GEMV instead of before it. The GEMV before the norm, the producer, adds the
// residual and stores h, h * weight and partial sums of h^2. A GEMV after it, a consumer,
// multiplies h * weight and scales its sums.
//
// h * weight could overflow fp16. So the producer divides it by `norm_gain`, a power of two that no
// weight exceeds, and the consumer multiplies by the same.
#pragma once

#include "xe/xe.hpp"

namespace arc {
using namespace xe;

// The producer's epilogue, for a work-group that has kOutputs output channels. Without a residual
// it only stores the result. `Kernel` has these arguments:
//
//   out          [rows, n]: h
//   residual     [rows, n], or null
//   norm_weight  [n], which is used as norm_weight * weight_scale + weight_shift
//   scaled_out   [rows, n]
//   squares_out  [rows, squares_pitch]: the sum of h^2 over each run of kRun channels
template <class Kernel, int kOutputs>
struct NormProducer {
  using T = typename Kernel::T;
  static constexpr u32 kRun = xe::min(kOutputs, kSubgroupSize);
  const Kernel& k;

  struct Operands {
    T residual, weight;
  };

  // It does not wait for the values, so a kernel may call it before its main loop.
  XE_FN Operands load(int row, int output) const {
    if (!k.residual || output >= k.n) return {};
    return {k.residual[u32(row * k.n + output)], k.norm_weight[u32(output)]};
  }

  // A whole sub-group calls this, with consecutive channels in each run of kRun lanes.
  XE_FN void store(bool live, int row, int output, f32 value, Operands operands) const {
    const i64 at = i64(row) * k.n + output;
    if (k.residual) {
      value += to_float(operands.residual);
      const f32 squares = sum_of_lanes<kRun>(live ? value * value : 0.f);
      const f32 weight = to_float(operands.weight) * k.weight_scale + k.weight_shift;
      if (live) k.scaled_out[at] = from_float<T>(value * weight);
      if (live && output % kRun == 0) {
        k.squares_out[row * k.squares_pitch + output / kRun] = squares;
      }
    }
    if (live) k.out[at] = from_float<T>(value);
  }
};

// What a consumer multiplies a row's sums by, given the sum of h^2 over the row's k channels.
template <class Kernel>
XE_FN f32 norm_factor(const Kernel& k, f32 squares) {
  return k.norm_gain * xe::rsqrt(squares * fast_reciprocal(k.k) + k.epsilon);
}

// Adds up the producer's partial sums, k.squares [rows, k.square_count rounded up to 4], for `rows`
// rows from `first_row`, and leaves their factors in SLM for use after the next barrier. Teams of
// kTeam lanes take a row each. The last sub-groups go first, since they have the fewest K tiles.
template <int kTeam, class Kernel>
XE_FN void stage_norm_factors(const Kernel& k, Local<f32> factors, int first_row, int rows) {
  constexpr u32 kTeams = kSubgroupSize / kTeam;
  const int pitch = (k.square_count + 3) & ~3;
  for (int first = (subgroup_count() - 1 - subgroup_id()) * kTeams; first < rows;
       first += subgroup_count() * kTeams) {
    const int row = min<int>(first + u32(lane()) / kTeam, rows - 1);
    const In<f32> parts = k.squares + u32((first_row + row) * pitch);
    f32 sum = 0.f;
    // Four loads are in flight together. Those past the end repeat the last, and are masked.
    _Pragma("unroll 1") for (int start = 0; start < pitch; start += 16 * kTeam) {
      const int own = start + 4 * (u32(lane()) % kTeam);
      Words words[4];
      XE_UNROLL for (int i = 0; i < 4; ++i) {
        words[i] = load_words(parts + u32(min(own + 4 * kTeam * i, pitch - 4)));
      }
      XE_UNROLL for (int i = 0; i < 16; ++i) {
        const bool live = own + 4 * kTeam * (i / 4) + i % 4 < k.square_count;
        sum += live ? bit_cast<f32>(words[i / 4].word[i % 4]) : 0.f;
      }
    }
    const f32 factor = norm_factor(k, sum_of_lanes<kTeam>(sum));
    if (u32(lane()) % kTeam == 0 && first + u32(lane()) / kTeam < rows) factors[row] = factor;
  }
}

}  // namespace arc
