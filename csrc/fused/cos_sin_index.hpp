// Which row of the cosine and sine tables rotates a pair of dimensions.
#pragma once

#include "xe/xe.hpp"

namespace arc {
using namespace xe;

// Of a kernel's `positions`, which are [tokens], or [axes, tokens] with `axis_of_pair`, or null
// when the tables have a row per token.
template <class Kernel>
XE_FN i64 cos_sin_index(const Kernel& k, int token, int pair) {
  const i64 axis_start = k.axis_of_pair ? k.axis_of_pair[pair] * k.axis_stride : 0;
  return (k.positions ? k.positions[axis_start + token] : token) * k.table_stride + pair;
}

}  // namespace arc
