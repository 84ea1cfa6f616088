// The look-up in RoPE's cosine and sine tables, which the RoPE kernels share.
#pragma once

#include "xe/xe.hpp"

namespace arc {
using namespace xe;

// Returns the row of the tables with the angle that rotates a token's pair of dimensions. The
// kernel's `positions` are [tokens]. For M-RoPE they are [axes, tokens], and `axis_of_pair` says
// which axis each pair follows. They are null when the tables have one row per token.
template <class Kernel>
XE_FN i64 cos_sin_row(const Kernel& k, int token, int pair) {
  const i64 axis_start = k.axis_of_pair ? k.axis_of_pair[pair] * k.axis_stride : 0;
  return k.positions ? k.positions[axis_start + token] : token;
}

template <class Kernel>
XE_FN i64 cos_sin_index(const Kernel& k, int token, int pair) {
  return cos_sin_row(k, token, pair) * k.table_stride + pair;
}

}  // namespace arc
